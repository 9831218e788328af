"""Attention over the cache's pages, in float32, a bounded number of rows and keys at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor

from loadstone.backends.torch.cache import LayerCache
from loadstone.backends.torch.plain.pages import in_model_basis, in_stored_basis, recall, remember, slots_of
from loadstone.backends.torch.reach import Reach

__all__ = ["attend", "remember"]

_FLOATS_AT_ONCE = 1 << 23
"""Of keys, of values and of scores."""
_ROWS_AT_ONCE = 256


def attend(
    queries: Tensor,
    cache: LayerCache,
    reach: Reach,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    biases: Tensor | None,
    dtype: torch.dtype,
    sinks: Tensor | None = None,
) -> Tensor:
    """Scores are scaled, then capped, then biased. A window counts the row's own token.

    `biases` has a row for each head, by key position less query position, from -n to n. Greater distances share its
    ends. `dtype` is the device's: the result is bfloat16 if that is, and otherwise float32. `sinks` has each
    head's score for one more key, whose value is zero.
    """
    group = cache.group
    heads = in_stored_basis(queries, group)
    heads = heads.unflatten(1, (group.kv_heads, heads.shape[1] // group.kv_heads))
    out = torch.empty_like(heads)
    for rows, span in _batches(reach, window, group.of_encoder):
        out[rows] = _attend(heads[rows], rows, span, cache, reach, scale, window, soft_cap, biases, sinks)
    return in_model_basis(out.flatten(1, 2), group).to(torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)


def _batches(reach: Reach, window: int | None, all_end_alike: bool) -> Iterator[tuple[Tensor, int]]:
    """Consecutive rows of each of some sequences, and the most keys that those of one sequence see between them."""
    for first in range(0, len(reach.lone_rows), _ROWS_AT_ONCE):
        yield reach.lone_rows[first : first + _ROWS_AT_ONCE, None], min(reach.longest, window or reach.longest)
    for run in reach.runs:
        for done in range(0, run.count, _ROWS_AT_ONCE):
            count = min(_ROWS_AT_ONCE, run.count - done)
            end = run.end if all_end_alike else run.position + done + count
            rows = torch.arange(run.first_row + done, run.first_row + done + count, device=reach.ends.device)
            yield rows[None], min(end, (window or end) + count - 1)


def _attend(
    queries: Tensor,
    rows: Tensor,
    span: int,
    cache: LayerCache,
    reach: Reach,
    scale: float,
    window: int | None,
    soft_cap: float | None,
    biases: Tensor | None,
    sinks: Tensor | None,
) -> Tensor:
    """The queries, and the results, are by sequence, row, key head, and query head of that."""
    sequences, count, kv_heads, sharers, size = queries.shape
    queries = queries.transpose(1, 2).flatten(2, 3)
    ends, positions, table_starts = reach.ends[rows], reach.positions[rows], reach.table_starts[rows[:, 0]]
    firsts = (ends - window).clamp(min=0) if window else torch.zeros_like(ends)
    # Finite, so that a row may see nothing of the first keys.
    highest = queries.new_full((*queries.shape[:3], 1), torch.finfo(torch.float32).min)
    total, mixed = torch.zeros_like(highest), torch.zeros_like(queries)
    at_once = max(1, _FLOATS_AT_ONCE // (sequences * kv_heads * max(size, count * sharers)))
    for done in range(0, span, at_once):
        places = firsts[:, :1] + torch.arange(done, min(span, done + at_once), device=rows.device)
        # The last key stands in for those beyond it, whose slots and pages may be anything.
        keys, values = recall(cache, slots_of(cache, reach, table_starts, places.minimum(ends[:, -1:] - 1)))
        scores = (queries @ keys.mT).mul_(scale)
        if soft_cap:
            scores.div_(soft_cap).tanh_().mul_(soft_cap)
        by_row, places = scores.unflatten(2, (count, sharers)), places[:, None]
        if biases is not None:
            by_row += _biases_at(biases.unflatten(0, (kv_heads, sharers)), places - positions[..., None])
        unseen = (places < firsts[..., None]) | (places >= ends[..., None])
        by_row.masked_fill_(unseen[:, None, :, None], -torch.inf)

        before, highest = highest, highest.maximum(scores.amax(3, keepdim=True))
        weights, fading = scores.sub_(highest).exp_(), (before - highest).exp_()
        total = weights.sum(3, keepdim=True).addcmul_(total, fading)
        mixed = (weights @ values).addcmul_(mixed, fading)
    if sinks is not None:
        total += (sinks.view(kv_heads, sharers, 1).repeat(1, count, 1) - highest).exp_()
    return (mixed / total).unflatten(2, (count, sharers)).transpose(1, 2)


def _biases_at(biases: Tensor, distances: Tensor) -> Tensor:
    furthest = biases.shape[2] // 2
    return biases[:, :, distances.clamp(-furthest, furthest) + furthest].permute(2, 0, 3, 1, 4)
