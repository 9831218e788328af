"""Keys and values on their way into the cache's pages, and the transform that 8-bit ones are stored under."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.cache import LayerCache
from loadstone.backends.torch.page_formats import hadamard_size, padded_size
from loadstone.backends.torch.reach import Reach
from loadstone.backends.torch.triton.rows import own_stretches, start_of, tile_for
from loadstone.model.spec import CacheGroup
from loadstone.model.step import PAGE_TOKENS

PAGE = tl.constexpr(PAGE_TOKENS)
INDICES = ["positions", "ends", "table_starts", "pages", "lone_rows", "run_rows"]
"""A Reach's tensors. A kernel must not be compiled again when they lie otherwise."""


def remember(keys: Tensor, values: Tensor, cache: LayerCache, reach: Reach) -> None:
    group = cache.group
    if count := len(keys) * group.kv_heads:
        columns, at_once = tile_for(padded_size(group))
        _remember[(-(-count // at_once),)](
            keys, values, *cache.parts, reach.positions, reach.table_starts, reach.pages, count, keys.stride(0),
            values.stride(0), group.kv_heads, group.head_size, padded_size(group), hadamard_size(group), at_once,
            columns,
        )  # fmt: skip


def transformed(x: Tensor, size: int, new_size: int, group: CacheGroup, dtype: torch.dtype) -> Tensor:
    """Rows of heads, into the basis of 8-bit pages or out of it. One size is the head's, and the other is padded."""
    heads = x.shape[1] // size
    out = torch.empty((len(x), heads * new_size), dtype=dtype, device=x.device)
    count, (columns, at_once) = len(x) * heads, tile_for(padded_size(group))
    _transform[(-(-count // at_once),)](
        x, out, count, x.stride(0), heads, size, new_size, hadamard_size(group), at_once, columns
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _transform(
    x: tl.tensor, out: tl.tensor, count: tl.tensor, stride: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    NEW_SIZE: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    heads, exist = own_stretches(count, AT_ONCE)
    columns = tl.arange(0, COLUMNS)[None, :]
    values = tl.load(x + start_of(heads, stride, HEADS, SIZE) + columns, exist & (columns < SIZE), 0)
    values = _hadamard(values.to(tl.float32), BLOCK)
    tl.store(out + heads.to(tl.int64) * NEW_SIZE + columns, values, exist & (columns < NEW_SIZE))


@triton.jit(do_not_specialize=["count", *INDICES])
def _remember(
    new_keys: tl.tensor, new_values: tl.tensor, keys: tl.tensor, values: tl.tensor, key_scales: tl.tensor,
    value_scales: tl.tensor, anchors: tl.tensor, positions: tl.tensor, table_starts: tl.tensor, pages: tl.tensor,
    count: tl.tensor, key_stride: tl.tensor, value_stride: tl.tensor, HEADS: tl.constexpr, SIZE: tl.constexpr,
    PADDED: tl.constexpr, BLOCK: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    heads, exist = own_stretches(count, AT_ONCE)
    rows, columns = heads // HEADS, tl.arange(0, COLUMNS)[None, :]
    given, stored = exist & (columns < SIZE), exist & (columns < PADDED)
    new_keys += start_of(heads, key_stride, HEADS, SIZE) + columns
    key = tl.load(new_keys, given, 0).to(tl.float32)
    value = tl.load(new_values + start_of(heads, value_stride, HEADS, SIZE) + columns, given, 0).to(tl.float32)
    position, table_start = tl.load(positions + rows, exist, 0), tl.load(table_starts + rows, exist, 0)
    page = tl.load(pages + table_start + position // PAGE, exist, 0).to(tl.int64) * HEADS + heads % HEADS
    behind = position % PAGE
    slots = page * PAGE + behind
    if anchors is None:
        key, value = key.to(tl.float16), value.to(tl.float16)
        spoiled = tl.sum((key.to(tl.float32) + value.to(tl.float32)) * 0, 1, keep_dims=True) != 0
        key, value = tl.where(spoiled, float("nan"), key), tl.where(spoiled, 0, value)
    else:
        # Another program may be storing the anchor at this moment, so each makes its own from the page's first key.
        opened = exist & (rows >= behind)
        opened &= tl.load(table_starts + rows - behind, opened, -1) == table_start
        opened &= tl.load(positions + rows - behind, opened, -1) == position - behind
        opener = tl.load(new_keys - behind.to(tl.int64) * key_stride, opened & given, 0).to(tl.float32)
        anchors += page * PADDED + columns
        anchor = _hadamard(opener * (1 / BLOCK), BLOCK).to(tl.float16)
        anchor = tl.where(opened, anchor, tl.load(anchors, stored & ~opened, 0))
        tl.store(anchors, anchor, stored & (behind == 0))
        key = _as_codes(_hadamard(key * (1 / BLOCK), BLOCK) - anchor.to(tl.float32), key_scales + slots, exist)
        value = _as_codes(_hadamard(value * (1 / BLOCK), BLOCK), value_scales + slots, exist)
    tl.store(keys + slots * PADDED + columns, key, stored)
    tl.store(values + slots * PADDED + columns, value, stored)


@triton.jit
def _hadamard(x: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    blocks = x.reshape(x.numel // BLOCK, BLOCK)
    for stage in tl.static_range(9):
        if 1 << stage < BLOCK:
            evens, odds = tl.split(blocks.reshape(x.numel // BLOCK, BLOCK // 2, 2))
            blocks = tl.join(evens + odds, evens - odds).permute(0, 2, 1).reshape(x.numel // BLOCK, BLOCK)
    return blocks.reshape(x.shape)


@triton.jit
def _as_codes(x: tl.tensor, scales: tl.tensor, exist: tl.tensor) -> tl.tensor:
    """Stores their scales, which are NaN for all that is not finite."""
    largest = tl.maximum(tl.max(tl.abs(x), 1, keep_dims=True), 1e-30)
    tl.store(scales, largest / 127 + tl.sum(x * 0, 1, keep_dims=True), exist)
    # Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
    return (x * (127 / largest) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
