"""Changes to logits that come before temperature: bans, biases and penalties."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from loadstone.sampling.draw import Draw

Logits = NDArray[np.float32]


def adjusted(logits: Logits, draw: Draw) -> Logits:
    """A changed copy; or `logits` itself, when every setting is off."""
    sampler, params = draw.sampler, draw.sampler.params
    made = draw.history[draw.prompt_length :]
    too_early = len(made) < params.min_tokens
    counted = params.presence_penalty or params.frequency_penalty
    restricted = too_early or sampler.banned_sequences or sampler.allowed_ids is not None or draw.permitted is not None
    if not (restricted or counted or sampler.bias or params.repetition_penalty != 1):
        return logits

    if sampler.allowed_ids is None:
        out = logits.copy()
    else:
        out = np.full_like(logits, -np.inf)
        out[sampler.allowed_ids] = logits[sampler.allowed_ids]
    if draw.permitted is not None:
        out[np.unpackbits(draw.permitted.view(np.uint8), count=len(out), bitorder="little") == 0] = -np.inf
    out[list(_completing_a_ban(draw))] = -np.inf
    if too_early:
        out[sampler.stop_ids] = -np.inf
    if sampler.bias:
        out[sampler.bias[0]] += sampler.bias[1]
    if params.repetition_penalty != 1:
        seen = out[draw.history]
        out[draw.history] = np.where(seen > 0, seen / params.repetition_penalty, seen * params.repetition_penalty)
    if counted:
        tokens, counts = np.unique(made, return_counts=True)
        out[tokens] -= params.frequency_penalty * counts + params.presence_penalty
    return out


def _completing_a_ban(draw: Draw) -> Iterator[int]:
    made = draw.history[draw.prompt_length :]
    for *lead, last in draw.sampler.banned_sequences:
        if not lead or made[-len(lead) :].tolist() == lead:
            yield last
