"""Changes to logits that come before every sampler, whatever their order: bans and biases."""

import math
from collections.abc import Iterator

import numpy as np

from loadstone.sampling.draw import Draw, TokenIds
from loadstone.sampling.pool import LARGEST, Logits


def adjusted(logits: Logits, draw: Draw) -> Logits:
    """A changed copy; or `logits` itself, when every setting is off."""
    sampler, params = draw.sampler, draw.sampler.params
    made, decay = len(draw.history) - draw.prompt_length, params.exponential_decay_length_penalty
    if not (sampler.changes_logits or draw.permitted is not None or made < params.min_tokens):
        return logits
    if sampler.allowed_ids is None:
        out = logits.copy()
    else:
        out = np.full_like(logits, -np.inf)
        out[sampler.allowed_ids] = logits[sampler.allowed_ids]
    if draw.permitted is not None:
        out[np.unpackbits(draw.permitted.view(np.uint8), count=len(out), bitorder="little") == 0] = -np.inf
    for tokens in banned_now(draw):
        out[tokens] = -np.inf
    if sampler.bias:
        out[sampler.bias[0]] += sampler.bias[1]
    if decay and made > decay[0]:
        ends = [token for token in sampler.end_ids if out[token] > -np.inf]
        growth = math.expm1(min((made - decay[0]) * math.log(decay[1]), math.log(LARGEST)))
        out[ends] = (out[ends] + np.abs(out[ends], dtype=np.float64) * growth).clip(max=LARGEST)
    return out


def banned_now(draw: Draw) -> Iterator[TokenIds]:
    sampler = draw.sampler
    if sampler.banned_ids is not None:
        yield sampler.banned_ids
    if sampler.banned_sequences:
        made = draw.history[draw.prompt_length :].astype(np.int64, copy=False).tobytes()
        yield np.array([last for lead, last in sampler.banned_sequences if made.endswith(lead)], np.int64)
    if len(draw.history) - draw.prompt_length < sampler.params.min_tokens:
        yield sampler.stop_ids
