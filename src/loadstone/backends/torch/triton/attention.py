"""Attention over the cache's pages: which kernels a step's rows go to, and in what tiles."""

from functools import cache as cached
from typing import NamedTuple

import torch
from torch import Tensor

from loadstone.backends.torch.cache import LayerCache
from loadstone.backends.torch.page_formats import padded_size
from loadstone.backends.torch.reach import Reach
from loadstone.backends.torch.triton.lone_rows import MOST_SPLITS, SUMMARY, attend_splits, merge_splits
from loadstone.backends.torch.triton.pages import remember, transformed
from loadstone.backends.torch.triton.runs import attend_runs

__all__ = ["attend", "remember"]

_NO_WINDOW = 1 << 30


class _Tiles(NamedTuple):
    queries: int
    keys: int
    warps: int
    stages: int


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
    """Unless `dtype` is float32, queries and weights are rounded to float16 for the tensor cores."""
    group, out_dtype = cache.group, torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
    if not len(queries):
        return queries.new_empty(queries.shape, dtype=out_dtype)
    size, padded, coded = group.head_size, padded_size(group), group.dtype == "int8"
    heads = queries.shape[1] // size
    if coded:
        queries, size = transformed(queries, size, padded, group, torch.float32), padded
    out = queries.new_empty(queries.shape, dtype=torch.float32 if coded else out_dtype)

    sharers, columns, exact = heads // group.kv_heads, 1 << (padded - 1).bit_length(), dtype == torch.float32
    window, furthest = min(window or _NO_WINDOW, _NO_WINDOW), 0 if biases is None else biases.shape[1] // 2
    scoring = float(scale), float(soft_cap) if soft_cap else None, None if biases is None else biases.contiguous()
    shared = (
        queries, queries.stride(0), reach.positions, reach.ends, reach.table_starts, reach.pages, *cache.parts,
        window, *scoring, furthest, group.kv_heads, sharers, size, padded, columns, exact,
    )  # fmt: skip
    fetches_more = coded or biases is not None
    if reach.runs:
        tiles = _tiles(columns, exact, False, fetches_more)
        programs = group.kv_heads * sum(-(-run.count * sharers // tiles.queries) for run in reach.runs)
        attend_runs[(programs,)](
            out, sinks, reach.run_rows, len(reach.runs), *shared, *tiles[:2],
            num_warps=tiles.warps, num_stages=tiles.stages,
        )  # fmt: skip
    if rows := len(reach.lone_rows):
        tiles = _tiles(columns, exact, True, fetches_more)
        programs = rows * group.kv_heads * -(-sharers // tiles.queries)
        wanted, splits = _splits(programs, out.device)
        partials = out.new_empty((rows, heads, splits, padded + SUMMARY.value), dtype=torch.float32)
        attend_splits[(programs, splits)](
            partials, reach.lone_rows, wanted, *shared, *tiles[:2], num_warps=tiles.warps, num_stages=tiles.stages
        )
        merge_splits[(rows * heads,)](
            out, sinks, partials, reach.lone_rows, reach.ends, window, wanted, splits, heads, size, padded, columns
        )
    return transformed(out, padded, group.head_size, group, out_dtype) if coded else out


def _tiles(columns: int, exact: bool, lone: bool, fetches_more: bool) -> _Tiles:
    """The most that fits in shared memory. With five stages, keys are fetched two tiles ahead, and pages four."""
    if exact or columns > 256:
        return _Tiles(16, 16 if columns > 128 else 32, 4, 1)
    if lone:
        return _Tiles(16, 32, 4, 5)
    if columns > 128:
        return _Tiles(64, 16 if fetches_more else 32, 4, 3)
    return _Tiles(128, 32, 8, 3 if fetches_more else 5)


def _splits(programs: int, place: torch.device) -> tuple[int, int]:
    """How many splits of each context fill the GPU, and how many the grid has, so that a long one can take more."""
    room = 4 * _processors(place)
    wanted = min(-(-room // programs), MOST_SPLITS.value)
    return wanted, max(wanted, min(4, 16 * room // programs))


@cached
def _processors(place: torch.device) -> int:
    return int(torch.cuda.get_device_properties(place).multi_processor_count) if place.type == "cuda" else 1
