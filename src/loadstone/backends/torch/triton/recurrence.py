"""The gated delta rule in float32. All rows are convolved at once, and then each piece's tokens meet its state."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.reach import Reach
from loadstone.backends.torch.recurrent import LayerStates, Rule
from loadstone.backends.torch.triton.pages import INDICES, PAGE

_COLUMNS = tl.constexpr(16)
"""Of a state, which are independent of its others. One warp holds them in registers, so no token waits at a barrier."""


class _Shape(NamedTuple):
    heads: int
    sharers: int
    size: int
    value_size: int
    taps: int
    channels: int
    head_floats: int
    padded_sharers: int
    padded_size: int
    padded_values: int


def recur(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    decays: Tensor,
    rule: Rule,
    cache: LayerStates,
    reach: Reach,
) -> Tensor:
    parts, (taps, _, channels), rows = cache.parts, rule.filters.shape, len(values)
    heads, sharers, size, value_size = parts.states.shape[1:]
    padded = map(triton.next_power_of_2, (sharers, size, sharers * value_size))
    shape = _Shape(heads, sharers, size, value_size, taps, channels, cache.floats.shape[2], *padded)
    heard, terms, out = (
        values.new_empty((rows, heads * width), dtype=torch.float32)
        for width in (channels, 2 * sharers, sharers * value_size)
    )
    shared = heard, terms, reach.positions, reach.table_starts, reach.pages, parts.logarithms, parts.keys
    given = (each for x in (queries, keys, values, strengths, decays) for each in (x, x.stride(0)))
    _enter[(rows, heads)](*shared, parts.inputs, reach.first_rows, *given, *rule, shape, num_warps=2)
    for pieces in filter(len, (reach.run_rows, reach.lone_pieces)):
        grid = len(pieces) * heads * sharers * (value_size // _COLUMNS.value)
        _scan[(grid,)](*shared, parts.states, parts.deltas, pieces, out, shape, num_warps=1)
    return out


@triton.jit(do_not_specialize=["first_rows", *INDICES])
def _enter(
    heard, terms, positions, table_starts, pages, logarithms, stored_keys, inputs, first_rows,
    queries, query_stride, keys, key_stride, values, value_stride, strengths, strength_stride, decays, decay_stride,
    filters, decay_biases, decay_rates, SHAPE: tl.constexpr,
):  # fmt: skip
    """All that does not depend on the state, for one token and key head."""
    SIZE: tl.constexpr = SHAPE.size
    VALUES: tl.constexpr = SHAPE.sharers * SHAPE.value_size
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    position, table = tl.load(positions + row), pages + tl.load(table_starts + row)
    behind, slot = row - tl.load(first_rows + row), position % PAGE
    index_before = tl.maximum(position - behind - 1, 0) // PAGE
    page, page_before = _head_at(table, position // PAGE, head, SHAPE), _head_at(table, index_before, head, SHAPE)
    earlier = inputs + page_before + (position - index_before * PAGE) * SHAPE.channels
    where = filters + head * SHAPE.channels, earlier, inputs + page, page >= 0, position, behind
    heard += (row * SHAPE.heads + head) * SHAPE.channels

    columns = tl.arange(0, SHAPE.padded_size)
    query = _convolved(queries + row * query_stride + head * SIZE, query_stride, columns, where, 0, SIZE, SHAPE)
    tl.store(heard + columns, query * tl.rsqrt((tl.sum(query * query) + 1e-6) * SIZE), columns < SIZE)
    key = _convolved(keys + row * key_stride + head * SIZE, key_stride, columns, where, SIZE, SIZE, SHAPE)
    key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
    tl.store(heard + SIZE + columns, key, columns < SIZE)
    tl.store(stored_keys + page + columns * PAGE + slot, key, (columns < SIZE) & (page >= 0))
    wide = tl.arange(0, SHAPE.padded_values)
    value = _convolved(values + row * value_stride + head * VALUES, value_stride, wide, where, 2 * SIZE, VALUES, SHAPE)
    tl.store(heard + 2 * SIZE + wide, value, wide < VALUES)

    sharers = tl.arange(0, SHAPE.padded_sharers)
    own, exist = head * SHAPE.sharers + sharers, sharers < SHAPE.sharers
    decay = tl.load(decays + row * decay_stride + own, exist, 0).to(tl.float32) + tl.load(decay_biases + own, exist, 0)
    logarithm = -tl.load(decay_rates + own, exist, 0) * _softplus(decay)
    tl.store(logarithms + page + sharers * PAGE + slot, logarithm, exist & (page >= 0))
    terms += 2 * (row * (SHAPE.heads * SHAPE.sharers) + own)
    tl.store(terms, tl.exp(logarithm), exist)
    tl.store(terms + 1, tl.sigmoid(tl.load(strengths + row * strength_stride + own, exist, 0).to(tl.float32)), exist)


@triton.jit
def _convolved(x, stride, columns, where, FIRST: tl.constexpr, COUNT: tl.constexpr, SHAPE: tl.constexpr):
    """Some of a head's channels. It stores the input too, and before a page's first those that it looks back on."""
    TAPS: tl.constexpr = SHAPE.taps
    filters, earlier, page, is_kept, position, behind = where
    channels, inside, slot = FIRST + columns, columns < COUNT, position % PAGE
    total = tl.zeros(columns.shape, tl.float32)
    for tap in tl.static_range(TAPS):
        back = TAPS - 1 - tap
        value = tl.load(x - back * stride + columns, inside & (behind >= back), 0).to(tl.float32)
        value += tl.load(earlier + tap * SHAPE.channels + channels, inside & (behind < back) & (position >= back), 0)
        tl.store(page + (slot + tap) * SHAPE.channels + channels, value, inside & is_kept & (slot * back == 0))
        total += value * tl.load(filters + tap * (SHAPE.heads * SHAPE.channels) + channels, inside, 0)
    return total / (1 + tl.exp(-total))


@triton.jit
def _softplus(x):
    small = tl.exp(-tl.abs(x))  # Adding it to one would round most of it away.
    return tl.maximum(x, 0.0) + tl.where(small < 0.02, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))


@triton.jit(do_not_specialize=["pieces", *INDICES])
def _scan(
    heard, terms, positions, table_starts, pages, logarithms, keys, states, deltas, pieces, out, SHAPE: tl.constexpr
):
    """One piece's tokens in turn, for some columns of one value head's state."""
    SIZE: tl.constexpr = SHAPE.size
    WIDTH: tl.constexpr = SHAPE.value_size
    HEADS: tl.constexpr = SHAPE.heads * SHAPE.sharers
    BLOCKS: tl.constexpr = WIDTH // _COLUMNS
    piece, own = tl.program_id(0) // (HEADS * BLOCKS), tl.program_id(0) // BLOCKS % HEADS
    head, sharer = own // SHAPE.sharers, own % SHAPE.sharers
    row, count = tl.load(pieces + 2 * piece).to(tl.int64), tl.load(pieces + 2 * piece + 1)
    if count == 0:
        return
    start, table = tl.load(positions + row), pages + tl.load(table_starts + row)
    columns = tl.program_id(0) % BLOCKS * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    lines = tl.arange(0, SHAPE.padded_size)[:, None]
    inside = lines < SIZE
    states += (sharer * SIZE + lines) * WIDTH + columns
    deltas += sharer * PAGE * WIDTH + columns

    index = tl.maximum(start - 1, 0) // PAGE
    page = _head_at(table, index, head, SHAPE)
    state = tl.load(states + page, inside & (start > 0), 0)
    for slot in tl.range(0, start - index * PAGE, loop_unroll_factor=4):
        added = tl.load(keys + page + lines * PAGE + slot, inside, 0) * tl.load(deltas + page + slot * WIDTH)
        state = state * tl.exp(tl.load(logarithms + page + sharer * PAGE + slot)) + added

    heard += (row * SHAPE.heads + head) * SHAPE.channels
    terms += 2 * (row * HEADS + own)
    out += (row * HEADS + own) * WIDTH + columns
    value_columns = 2 * SIZE + sharer * WIDTH + columns
    query, key, value, decay, strength = _token(heard, terms, lines, value_columns, SIZE)
    for done in range(count):
        position = start + done
        if count > done + 1:
            heard += SHAPE.heads * SHAPE.channels
            terms += 2 * HEADS
        following = _token(heard, terms, lines, value_columns, SIZE)  # It arrives while this one is worked on.
        if position % PAGE == 0:
            page = _head_at(table, position // PAGE, head, SHAPE)
            tl.store(states + page, state, inside & (page >= 0))
        state *= decay
        delta = strength * (value - tl.sum(state * key, 0, keep_dims=True))
        state += key * delta
        tl.store(deltas + page + position % PAGE * WIDTH, delta, page >= 0)
        tl.store(out, tl.sum(state * query, 0, keep_dims=True))
        out += HEADS * WIDTH
        query, key, value, decay, strength = following


@triton.jit
def _token(heard, terms, lines, value_columns, SIZE: tl.constexpr):
    query, key = tl.load(heard + lines, lines < SIZE, 0), tl.load(heard + SIZE + lines, lines < SIZE, 0)
    return query, key, tl.load(heard + value_columns), tl.load(terms), tl.load(terms + 1)


@triton.jit
def _head_at(table, index, head, SHAPE: tl.constexpr):
    """Where a head's share of a page starts, which is negative for NO_PAGE."""
    return (tl.load(table + index).to(tl.int64) * SHAPE.heads + head) * SHAPE.head_floats
