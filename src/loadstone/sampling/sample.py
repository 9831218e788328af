"""Answers what is asked of one row of logits."""

import hashlib
import math

import numpy as np

from loadstone.errors import DeadEndError, GenerationError
from loadstone.sampling.adjust import Logits, adjusted
from loadstone.sampling.draw import Answer, Ask, Draw, Drawn, Failed, Rating, Score
from loadstone.sampling.truncate import candidates

GREEDY_BELOW = 1e-5

_NOT_FINITE = Failed(
    GenerationError,
    "The model's output holds NaN or infinity, so no token can be trusted. Its weights are probably damaged, "
    "or its keys and values overflow 16 bits. Download or convert the model again.",
)
_ALL_BANNED = Failed(
    DeadEndError,
    "No token is left to choose: allowed_token_ids, bad_words, logit_bias and min_tokens rule out all. Loosen one.",
)


def answer(logits: Logits, ask: Ask) -> Answer:
    best = int(logits.argmax())  # This finds a NaN, if there is one.
    if not math.isfinite(logits[best]):
        return _NOT_FINITE
    if isinstance(ask, Score):
        return Drawn(ask.token_id, _ratings(logits, ask.token_id, ask.alternatives))

    params, changed = ask.sampler.params, adjusted(logits, ask)
    token = best if changed is logits else int(changed.argmax())
    if changed[token] == -np.inf:
        return _ALL_BANNED
    if params.temperature >= GREEDY_BELOW:
        token = _sample(changed - changed[token], ask)
    return Drawn(token, None if params.logprobs is None else _ratings(logits, token, params.logprobs))


def _sample(below_best: Logits, draw: Draw) -> int:
    kept, weights = candidates(below_best, draw.sampler.params)
    bounds = np.cumsum(weights, dtype=np.float64)
    index = int(np.searchsorted(bounds, _chance(draw) * bounds[-1], side="right"))
    return index if kept is None else int(kept[index])


def _chance(draw: Draw) -> float:
    """Uniform in [0, 1), from the seed and the position alone, so batching and preemption cannot change it."""
    digest = hashlib.blake2b(b"%d %d %d" % (draw.sampler.seed, draw.choice, len(draw.history)), digest_size=6).digest()
    return int.from_bytes(digest) / 2**48


def _ratings(logits: Logits, token: int, alternatives: int) -> tuple[Rating, ...]:
    """From the model's own logits, before any penalty or temperature. -1 alternatives means all."""
    highest = float(logits.max())
    normaliser = highest + math.log(np.exp(logits - highest).sum(dtype=np.float64))
    count = len(logits) if alternatives < 0 else min(alternatives, len(logits))
    top: list[int] = []
    if count:
        contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
        top = contenders[np.argsort(-logits[contenders], kind="stable")[:count]].tolist()
    ahead = np.count_nonzero(logits > logits[token]) + np.count_nonzero(logits[:token] == logits[token])
    ranks = {token: int(ahead) + 1} | {other: rank for rank, other in enumerate(top, 1)}
    return tuple(Rating(each, float(logits[each]) - normaliser, rank) for each, rank in ranks.items())
