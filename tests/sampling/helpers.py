"""Draws without a model, and the distribution from which their token would come."""

import numpy as np

from loadstone import SamplingParams
from loadstone.sampling.adjust import adjusted
from loadstone.sampling.chain import STAGES
from loadstone.sampling.draw import Draw
from loadstone.sampling.pool import Pool
from loadstone.sampling.prepare import sampler_for

END = 7


def draw(history=(0,), prompt_length=1, permitted=None, memory=None, **settings):
    params = SamplingParams(**{"dry_sequence_breakers": [], **settings})
    sampler = sampler_for(params, settings.get("seed", 0), [END], None, 1 << 20)
    if permitted is not None:
        permitted = np.packbits(np.isin(np.arange(256), permitted), bitorder="little").view(np.uint32)
    return Draw(sampler, 0, np.array(history), prompt_length, permitted, memory)


def logits_of(seed, count=200, spread=3.0):
    return np.random.default_rng(seed).normal(0, spread, count).astype(np.float32)


def logits_after(logits, asked):
    pool = Pool(adjusted(logits, asked))
    for name in asked.sampler.chain:
        STAGES[name].run(pool, asked)
    out = np.full(len(logits), -np.inf)
    out[slice(None) if pool.ids is None else pool.ids] = pool.heated()
    return out


def softmax(logits):
    weights = np.exp(np.float64(logits) - np.max(logits))
    return weights / weights.sum()


def probabilities(logits, asked):
    return softmax(logits_after(logits, asked))
