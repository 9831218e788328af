"""Samplers that discourage what the history already holds. Each takes time in proportion to its length."""

import math

import numpy as np

from loadstone.sampling.draw import Draw, TokenIds
from loadstone.sampling.pool import LARGEST, Pool

_LONGEST_TAIL = 128


def penalties(pool: Pool, draw: Draw) -> None:
    params = draw.sampler.params
    if (ratio := params.repetition_penalty) != 1:
        recent = _last(draw.history, params.repetition_penalty_range)
        pool.change(recent, lambda seen: np.where(seen > 0, seen / ratio, seen * ratio))
    if params.presence_penalty or params.frequency_penalty:
        tokens, counts = np.unique(draw.history[draw.prompt_length :], return_counts=True)
        pool.change(tokens, lambda seen: seen - (params.frequency_penalty * counts + params.presence_penalty))


def repeatable(draw: Draw) -> tuple[TokenIds, ...]:
    """The tokens that the repetition penalty falls on, with few duplicates, since a device is sent them each step."""
    history, known = draw.history, draw.sampler.distinct_tokens
    if reach := draw.sampler.params.repetition_penalty_range:
        return (_last(history, reach),)
    length, distinct = known.get(draw.choice) or (0, history[:0])
    if len(history) - length > _LONGEST_TAIL and draw.guess is None:
        length, distinct = known[draw.choice] = len(history), np.union1d(distinct, history[length:])
    return (distinct, history[length:]) if length <= len(history) else (history,)


def no_repeat_ngram(pool: Pool, draw: Draw) -> None:
    history, lead = draw.history, draw.sampler.params.no_repeat_ngram_size - 1
    repeats = np.ones(len(history[lead:]), np.bool_)
    for back in range(1, lead + 1):
        if not repeats.any():
            return
        repeats &= history[lead - back : -back] == history[-back]
    if repeats.any():
        before = pool.heated().copy()
        pool.change(history[lead:][repeats], lambda seen: np.full_like(seen, -np.inf))
        if pool.logits.max() == -np.inf:  # A grammar may leave no choice but to repeat.
            pool.replace(before)


def dry(pool: Pool, draw: Draw) -> None:
    params = draw.sampler.params
    if lengths := _repeat_lengths(draw):
        excess = np.array(list(lengths.values())) - params.dry_allowed_length
        logarithm = math.log(params.dry_multiplier) + excess * math.log(params.dry_base)
        loss = np.exp(logarithm.clip(max=math.log(LARGEST)))
        pool.change(np.array(list(lengths)), lambda seen: seen - loss)


def _repeat_lengths(draw: Draw) -> dict[int, int]:
    """For each token that once followed the last two tokens or more, how many. The search has Aphrodite's bounds."""
    params, breakers = draw.sampler.params, draw.sampler.dry_breakers
    history = _last(draw.history, params.dry_range)
    backwards = history[::-1]
    tail = backwards[: params.dry_max_ngram + 1]
    unbroken = next((count for count, token in enumerate(tail.tolist()) if token in breakers), len(tail))
    if min(unbroken, len(tail) - 1) <= params.dry_allowed_length:
        return {}
    lengths: dict[int, int] = {}
    for start in np.flatnonzero(backwards == tail[0])[1 : params.dry_max_occurrences + 1]:
        earlier = backwards[start : start + unbroken]
        same = earlier == tail[: len(earlier)]
        length = len(same) if same.all() else int(same.argmin())
        if length >= 2:
            follower = int(backwards[start - 1])
            lengths[follower] = max(length, lengths.get(follower, 0))
            if length >= params.dry_early_exit_match_len:
                break
    return lengths


def _last(history: TokenIds, count: int) -> TokenIds:
    """0 means all."""
    return history[-count:] if count < len(history) else history
