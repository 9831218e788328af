"""Masks, bans, biases and penalties, as sampling/adjust.py and repeats.py apply them, but to many rows at once."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loadstone.backends.torch.sampling.transfers import Arrays
from loadstone.sampling.adjust import banned_now
from loadstone.sampling.draw import Ask, Draw, TokenIds
from loadstone.sampling.repeats import repeatable

_Lists = list[tuple[int, TokenIds]]
"""Tokens, each list with its row."""


def edits_of(asks: Sequence[Ask], width: int) -> Arrays:
    """Empty if there are none. A token's place is counted through all rows."""
    masks, biases, factors = {}, [], np.zeros((len(asks), 3), np.float32)
    lists: dict[str, _Lists] = {"biased": [], "repeated": [], "made": []}
    for row, draw in enumerate(asks):
        if not isinstance(draw, Draw):
            continue
        sampler, params = draw.sampler, draw.sampler.params
        if draw.permitted is not None or sampler.allowed_ids is not None:
            masks[row] = _mask(draw, -(-width // 32))
        if sampler.changes_logits or params.min_tokens:
            bans = [(tokens, np.full(len(tokens), -np.inf, np.float32)) for tokens in banned_now(draw)]
            for tokens, values in [*bans, sampler.bias] if sampler.bias else bans:
                lists["biased"].append((row, tokens))
                biases.append(values)
        if "penalties" in sampler.chain:
            factors[row] = params.repetition_penalty, params.frequency_penalty, params.presence_penalty
            if params.repetition_penalty != 1:
                lists["repeated"] += [(row, tokens) for tokens in repeatable(draw)]
            if params.frequency_penalty or params.presence_penalty:
                lists["made"].append((row, draw.history[draw.prompt_length :]))
    edits: Arrays = {name: places for name, each in lists.items() if each and len(places := _places(each, width))}
    if "biased" in edits:
        edits["biases"] = np.concatenate(biases)
    if "repeated" in edits or "made" in edits:
        edits["factors"] = factors
    if masks:
        edits |= {"masked": np.array(list(masks), np.int32), "masks": np.stack(list(masks.values())).view(np.int32)}
    return edits


def edited(logits: Tensor, edits: Mapping[str, Tensor]) -> Tensor:
    """A copy. Where a place is named twice, both write the same value, so their order does not matter."""
    out = logits.clone(memory_format=torch.contiguous_format)
    flat, width = out.view(-1), out.shape[1]
    if (rows := edits.get("masked")) is not None:
        out.masked_fill_(_barred(edits["masks"], rows, out), -math.inf)
    if (places := edits.get("biased")) is not None:
        flat.index_add_(0, places, edits["biases"])
    if (places := edits.get("repeated")) is not None:
        seen, ratio = flat[places], edits["factors"][:, 0][places // width]
        flat[places] = torch.where(seen > 0, seen / ratio, seen * ratio)
    if (places := edits.get("made")) is not None:
        counts = torch.zeros_like(flat, dtype=torch.int32).index_add_(0, places, torch.ones_like(places))
        _, frequency, presence = edits["factors"][places // width].unbind(1)
        flat[places] -= frequency * counts[places] + presence
    return out


def _barred(masks: Tensor, rows: Tensor, logits: Tensor) -> Tensor:
    bits = masks.view(torch.uint8)[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=masks.device)
    barred = torch.zeros_like(logits, dtype=torch.bool)
    barred[rows] = bits.bitwise_and_(1).flatten(1)[:, : logits.shape[1]] == 0
    return barred


def _places(lists: _Lists, width: int) -> NDArray[np.int32]:
    rows, tokens = zip(*lists, strict=True)
    places = np.repeat(np.array(rows, np.int32) * np.int32(width), list(map(len, tokens)))
    places += np.concatenate(tokens, dtype=np.int32)
    return places


def _mask(draw: Draw, words: int) -> NDArray[np.uint32]:
    mask = np.full(words, 0xFFFFFFFF, np.uint32) if draw.permitted is None else draw.permitted[:words]
    if draw.sampler.allowed_ids is None:
        return mask
    is_allowed = np.zeros(32 * words, np.bool_)
    is_allowed[draw.sampler.allowed_ids] = True
    return mask & np.packbits(is_allowed, bitorder="little").view(np.uint32)
