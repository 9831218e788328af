"""Chooses a token from each row of logits."""

from typing import NamedTuple

import torch
from torch import Tensor

LOGITS_AT_ONCE = 1 << 22


class Recipes(NamedTuple):
    table: Tensor
    """float32. For each row, its `Cuts` and then its chance."""
    draws: bool
    """Whether any row has a rate."""
    depth: int
    """The largest of the rows', and no more than there are tokens."""


def choose(logits: Tensor, recipes: Recipes) -> Tensor:
    """int32, and -1 for a row that holds NaN or whose best logit is infinite."""
    best, tokens = logits.max(1)
    if recipes.draws:
        rows = max(1, LOGITS_AT_ONCE // logits.shape[1])
        parts = zip(logits.split(rows), best.split(rows), recipes.table.split(rows), strict=True)
        drawn = torch.cat([_drawn(top[:, None] - part, table, recipes.depth) for part, top, table in parts])
        tokens = torch.where(recipes.table[:, -2] > 0, drawn, tokens)
    return tokens.masked_fill(~best.isfinite(), -1).int()


def _drawn(gaps: Tensor, table: Tensor, depth: int) -> Tensor:
    cut, first_count, share, last_count, last_gap, share_rate, rate, chance = table.split(1, 1)
    unit = 2.0 ** (62 - gaps.shape[1].bit_length())

    def weights(gaps: Tensor, cut: Tensor, rate: Tensor) -> Tensor:
        """Whole numbers, since CUDA's running sums of floats differ from run to run, and MPS has no float64."""
        return torch.where(gaps <= cut, (gaps * -rate).exp2_().mul_(unit), 0).long()

    if depth:
        ordered = gaps.topk(depth, largest=False).values

        def narrowed(cut: Tensor, count: Tensor) -> Tensor:
            return torch.where(count > 0, cut.minimum(ordered.gather(1, count.clamp(1, depth).long() - 1)), cut)

        cut = narrowed(cut, first_count)
        target = (weights(gaps, cut, share_rate).sum(1, keepdim=True) * share).long()
        too_few = (weights(ordered, cut, share_rate).cumsum(1) < target).sum(1, keepdim=True)
        cut = narrowed(narrowed(cut, (too_few + 1) * (share > 0)), last_count)
    bounds = weights(gaps, cut.minimum(last_gap), rate).cumsum(1)
    total = bounds[:, -1:]
    return (bounds <= (total * chance).long().minimum(total - 1)).sum(1)
