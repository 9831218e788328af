"""Attention for runs. A tile has some tokens' queries, for all the heads that share a key head."""

import triton
import triton.language as tl

from loadstone.backends.torch.triton.pages import INDICES
from loadstone.backends.torch.triton.softmax import sweep, with_sinks

_RUNS_AT_ONCE = tl.constexpr(128)


@triton.jit(do_not_specialize=["runs", "window", "furthest", *INDICES])
def attend_runs(
    out: tl.tensor, sinks: tl.tensor, run_rows: tl.tensor, runs: tl.tensor, queries: tl.tensor, stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, table_starts: tl.tensor, pages: tl.tensor, keys: tl.tensor,
    values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, anchors: tl.tensor, window: tl.tensor,
    scale: tl.tensor, soft_cap: tl.tensor, biases: tl.tensor, furthest: tl.tensor, KV_HEADS: tl.constexpr,
    SHARERS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr, EXACT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # Late tokens see the most, so they start first.
    program = tl.num_programs(0) - 1 - tl.program_id(0)
    kv_head = program % KV_HEADS
    run, tile = _find(run_rows, runs, program // KV_HEADS, SHARERS, QUERIES)
    first_row, count = tl.load(run_rows + 2 * run), tl.load(run_rows + 2 * run + 1)

    wanted = tile * QUERIES + tl.arange(0, QUERIES)
    taken = tl.minimum(wanted, count * SHARERS - 1)
    rows, heads = (first_row + taken // SHARERS).to(tl.int64), kv_head * SHARERS + taken % SHARERS
    own_ends = tl.load(ends + rows)
    mixed, highest, total = sweep(
        queries + rows * stride + heads * SIZE, heads, tl.load(positions + rows), own_ends, window,
        tl.maximum(tl.min(own_ends) - window, 0), tl.max(own_ends), pages + tl.load(table_starts + first_row), kv_head,
        (keys, values, key_scales, value_scales, anchors), (scale, soft_cap, biases, furthest),
        KV_HEADS, SIZE, PADDED, COLUMNS, KEYS, EXACT, EXACT,
    )  # fmt: skip
    total, columns = with_sinks(total, highest, sinks, heads), tl.arange(0, COLUMNS)[None, :]
    out += ((rows * (KV_HEADS * SHARERS) + heads) * SIZE)[:, None] + columns
    tl.store(out, mixed * (1 / total)[:, None], (wanted == taken)[:, None] & (columns < SIZE))


@triton.jit
def _find(
    run_rows: tl.tensor, runs: tl.tensor, tile: tl.tensor, SHARERS: tl.constexpr, QUERIES: tl.constexpr
) -> tl.tuple:
    """Which run a tile belongs to when those of all are counted together, and which of that run's it is."""
    run, before, counted = 0, 0, 0
    for first in range(0, runs, _RUNS_AT_ONCE):
        some = first + tl.arange(0, _RUNS_AT_ONCE)
        tiles = tl.cdiv(tl.load(run_rows + 2 * some + 1, some < runs, 0) * SHARERS, QUERIES)
        passed = counted + tl.cumsum(tiles) <= tile
        run += tl.sum(passed.to(tl.int32))
        before += tl.sum(tl.where(passed, tiles, 0))
        counted += tl.sum(tiles)
    return run, tile - before
