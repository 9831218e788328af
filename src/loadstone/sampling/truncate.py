"""Samplers that drop tokens by their probability. Tokens that tie with the last one kept are kept too."""

import math

import numpy as np

from loadstone.sampling.draw import Draw
from loadstone.sampling.pool import Pool

_NO_CURVATURE_BELOW = 1e-9
_BANDS_PER_NAT, _FARTHEST_NATS = 32, 128


def top_k(pool: Pool, draw: Draw) -> None:
    if (count := draw.sampler.params.top_k) < len(pool.logits):
        below_best = pool.logits - pool.logits.max()
        pool.keep(below_best >= np.partition(below_best, -count)[-count])


def top_p(pool: Pool, draw: Draw) -> None:
    share, weights, total = draw.sampler.params.top_p, pool.weights, pool.total()
    # Tokens lighter than this cannot together reach the share that is dropped, so they need no sorting.
    negligible = 0.5 * (1 - share) * total / len(weights)
    heaviest = np.sort(weights[weights >= negligible])[::-1]
    last = int(np.searchsorted(np.cumsum(heaviest, dtype=np.float64), share * total))
    pool.keep_from(float(heaviest[min(last, len(heaviest) - 1)]))


def min_p(pool: Pool, draw: Draw) -> None:
    pool.keep_from(draw.sampler.params.min_p)


def top_a(pool: Pool, draw: Draw) -> None:
    pool.keep_from(draw.sampler.params.top_a / pool.total())


def epsilon_cutoff(pool: Pool, draw: Draw) -> None:
    pool.keep_from(draw.sampler.params.epsilon_cutoff * pool.total())


def eta_cutoff(pool: Pool, draw: Draw) -> None:
    eta = draw.sampler.params.eta_cutoff
    pool.keep_from(min(eta, math.sqrt(eta) * math.exp(-pool.entropy())) * pool.total())


def top_nsigma(pool: Pool, draw: Draw) -> None:
    pool.drop_impossible()
    if len(pool.logits) > 1:  # The temperature scales both sides alike.
        deviation = pool.logits.std(dtype=np.float64, ddof=1)
        pool.keep(pool.logits >= float(pool.logits.max()) - draw.sampler.params.nsigma * deviation)


def tail_free(pool: Pool, draw: Draw) -> None:
    weights = pool.weights
    heaviest = np.sort(weights[weights >= _NO_CURVATURE_BELOW])[::-1]
    # The curve goes on over the tokens that have been dropped.
    zeros = np.zeros(min(2, pool.vocab_size - len(heaviest)))
    curvature = np.cumsum(np.abs(np.diff(np.concatenate([heaviest, zeros]), 2)))
    if len(curvature) and curvature[-1]:
        last = int(np.searchsorted(curvature, draw.sampler.params.tfs * curvature[-1], side="right"))
        pool.keep_from(float(heaviest[min(last, len(heaviest) - 1)]))


def typical_p(pool: Pool, draw: Draw) -> None:
    entropy = pool.entropy()
    weights, total = pool.weights, pool.total()
    distance = np.abs(pool.below_best() + np.float32(entropy - math.log(total)))
    # Only the band of distances in which the share is reached needs sorting.
    bands = (distance.clip(max=_FARTHEST_NATS) * _BANDS_PER_NAT).astype(np.intp)
    up_to_band = np.cumsum(np.bincount(bands, weights))
    wanted = draw.sampler.params.typical_p * up_to_band[-1]
    band = max(int(np.searchsorted(up_to_band, wanted)), int(bands.min()))
    inside = np.flatnonzero(bands == band)
    inside = inside[np.argsort(distance[inside])]
    reached = np.cumsum(weights[inside], dtype=np.float64) + (up_to_band[band - 1] if band else 0)
    last = inside[min(int(np.searchsorted(reached, wanted)), len(inside) - 1)]
    pool.keep(distance <= distance[last])


def exclude_top_choices(pool: Pool, draw: Draw) -> None:
    params = draw.sampler.params
    if draw.chance(b"xtc") < params.xtc_probability:
        pool.drop_impossible()
        likely = pool.weights >= min(params.xtc_threshold, 1) * pool.total()
        if likely.any():
            pool.keep(pool.logits <= pool.logits[likely].min())
