"""Log-probabilities and ranks, as sampling/sample.py gives them: of equal logits, the lower id comes first."""

import math

import torch
from torch import Tensor

from loadstone.sampling.draw import Rating

MOST_ALTERNATIVES = 128
LOGITS_AT_ONCE = 1 << 23


def rate(logits: Tensor, rows: Tensor, tokens: Tensor, alternatives: int) -> Tensor:
    """For each of those rows, the numbers that `ratings_in` reads. float32 holds ids and ranks exactly."""
    at_once, count = max(1, LOGITS_AT_ONCE // logits.shape[1]), min(alternatives, logits.shape[1])
    parts = zip(rows.split(at_once), tokens.clamp(min=0).long()[:, None].split(at_once), strict=True)
    return torch.cat([_rate(logits.index_select(0, some), chosen, count) for some, chosen in parts])


def _rate(logits: Tensor, tokens: Tensor, count: int) -> Tensor:
    ids = torch.arange(logits.shape[1], dtype=torch.float32, device=logits.device)
    best, own = logits.amax(1, keepdim=True), logits.gather(1, tokens)
    total = (logits - best).exp_().sum(1, keepdim=True)
    ahead = torch.where(ids < tokens, logits >= own, logits > own).sum(1, keepdim=True, dtype=torch.float32)
    columns = [best, total, own, ahead]
    if count:  # topk takes any of those that tie for the last place, so the first of them are found separately.
        values, top = logits.topk(count)
        tied = torch.where(logits == values[:, -1:], ids, math.inf).topk(count, largest=False).values
        columns += [values, top.float(), tied]
    return torch.cat(columns, 1)


def ratings_in(numbers: list[float], token: int, alternatives: int) -> tuple[Rating, ...]:
    best, total, own, ahead, *rest = numbers
    normaliser, count = best + math.log(total), len(rest) // 3
    values, ids, tied = rest[:count], rest[count : 2 * count], rest[2 * count :]
    top = sorted((-value, each) for value, each in zip(values, ids, strict=True) if value > values[-1])
    top += [(-values[-1], each) for each in tied[: count - len(top)]]
    others = (Rating(int(each), -low - normaliser, rank) for rank, (low, each) in enumerate(top[:alternatives], 1))
    return Rating(token, own - normaliser, int(ahead) + 1), *(other for other in others if other.token_id != token)
