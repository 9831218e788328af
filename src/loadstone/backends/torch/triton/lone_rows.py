"""Attention for lone rows. A tile has one row's heads that share a key head, and meets one split of its context."""

import triton
import triton.language as tl

from loadstone.backends.torch.triton.pages import INDICES
from loadstone.backends.torch.triton.softmax import LOWEST, sweep, with_sinks

MOST_SPLITS = tl.constexpr(64)
SUMMARY = tl.constexpr(4)
"""The floats after a split's sums: its highest score, the sum of its weights, and two that keep the next aligned."""
_SHORTEST_SPLIT, _LONG_SPLIT = tl.constexpr(64), tl.constexpr(1024)
_SPLITS_AT_ONCE = tl.constexpr(16)


@triton.jit
def _split(end: tl.tensor, window: tl.tensor, wanted: tl.tensor, splits: tl.tensor) -> tl.tuple:
    """Where the first split of a row's context starts, how long each is, and how many of the grid's are used.

    `wanted` splits keep the GPU busy if all rows are alike. A long row takes more, lest it be left to finish alone.
    """
    origin = tl.maximum(end - window, 0) // _SHORTEST_SPLIT * _SHORTEST_SPLIT
    length = tl.maximum(tl.minimum(tl.cdiv(end - origin, wanted), _LONG_SPLIT), tl.cdiv(end - origin, splits))
    length = tl.cdiv(length, _SHORTEST_SPLIT) * _SHORTEST_SPLIT
    return origin, length, tl.cdiv(end - origin, length)


@triton.jit(do_not_specialize=["wanted", "window", "furthest", *INDICES])
def attend_splits(
    partials: tl.tensor, lone_rows: tl.tensor, wanted: tl.tensor, queries: tl.tensor, stride: tl.tensor,
    positions: tl.tensor, ends: tl.tensor, table_starts: tl.tensor, pages: tl.tensor, keys: tl.tensor,
    values: tl.tensor, key_scales: tl.tensor, value_scales: tl.tensor, anchors: tl.tensor, window: tl.tensor,
    scale: tl.tensor, soft_cap: tl.tensor, biases: tl.tensor, furthest: tl.tensor, KV_HEADS: tl.constexpr,
    SHARERS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr, COLUMNS: tl.constexpr, EXACT: tl.constexpr,
    QUERIES: tl.constexpr, KEYS: tl.constexpr,
) -> None:  # fmt: skip
    tl.static_assert(_SHORTEST_SPLIT % KEYS == 0)
    tiles: tl.constexpr = (SHARERS + QUERIES - 1) // QUERIES
    program, split, splits = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    lone, kv_head = program // (tiles * KV_HEADS), program // tiles % KV_HEADS
    row = tl.load(lone_rows + lone).to(tl.int64)
    end, position, table_start = tl.load(ends + row), tl.load(positions + row), tl.load(table_starts + row)
    origin, length, used = _split(end, window, wanted, splits)
    if split < used:
        sharers = program % tiles * QUERIES + tl.arange(0, QUERIES)
        heads, alike = kv_head * SHARERS + tl.minimum(sharers, SHARERS - 1), tl.zeros([QUERIES], tl.int32)
        begin = origin + split * length
        mixed, highest, total = sweep(
            queries + row * stride + heads * SIZE, heads, alike + position, alike + end, window,
            tl.maximum(begin, end - window), tl.minimum(begin + length, end), pages + table_start, kv_head,
            (keys, values, key_scales, value_scales, anchors), (scale, soft_cap, biases, furthest),
            KV_HEADS, SIZE, PADDED, COLUMNS, KEYS, EXACT, True,
        )  # fmt: skip
        own = partials + ((lone.to(tl.int64) * (KV_HEADS * SHARERS) + heads) * splits + split) * (PADDED + SUMMARY)
        columns, exist = tl.arange(0, COLUMNS)[None, :], sharers < SHARERS
        tl.store(own[:, None] + columns, mixed, exist[:, None] & (columns < PADDED))
        tl.store(own + PADDED, highest, exist)
        tl.store(own + PADDED + 1, total, exist)


@triton.jit(do_not_specialize=["wanted", "splits", "window", *INDICES])
def merge_splits(
    out: tl.tensor, sinks: tl.tensor, partials: tl.tensor, lone_rows: tl.tensor, ends: tl.tensor, window: tl.tensor,
    wanted: tl.tensor, splits: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr, PADDED: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    program = tl.program_id(0)
    row = tl.load(lone_rows + program // HEADS).to(tl.int64)
    _, _, used = _split(tl.load(ends + row), window, wanted, splits)
    partials += program.to(tl.int64) * splits * (PADDED + SUMMARY)
    every, columns = tl.arange(0, MOST_SPLITS), tl.arange(0, COLUMNS)
    summaries = partials + every * (PADDED + SUMMARY) + PADDED
    highs = tl.load(summaries, every < used, LOWEST)
    highest = tl.max(highs)
    total = tl.sum(tl.load(summaries + 1, every < used, 0) * tl.exp2(highs - highest))
    total = with_sinks(total, highest, sinks, program % HEADS)
    mixed = tl.zeros([_SPLITS_AT_ONCE, COLUMNS], tl.float32)
    for first in range(0, used, _SPLITS_AT_ONCE):
        some = first + tl.arange(0, _SPLITS_AT_ONCE)[:, None]
        starts = partials + some * (PADDED + SUMMARY)
        sums = tl.load(starts + columns[None, :], (some < used) & (columns < PADDED)[None, :], 0)
        mixed += sums * tl.exp2(tl.load(starts + PADDED, some < used, LOWEST) - highest)
    tl.store(out + (row * HEADS + program % HEADS) * SIZE + columns, tl.sum(mixed, 0) / total, columns < SIZE)
