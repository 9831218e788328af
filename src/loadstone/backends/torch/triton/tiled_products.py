"""Products of tiles of tokens with tiles of a matrix, which are unpacked on their way to the tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.matrices import Matrix
from loadstone.backends.torch.triton import unpacking
from loadstone.backends.torch.triton.operands import (
    ADDEND_FLAGS,
    NO_ADDENDS,
    RESIDENT_WARPS,
    Addends,
    Choices,
    add,
    finish,
    narrowed,
)

_MOST_PARTS = 8
"""A product that would leave the card idle is cut along its columns, and the parts are added in order."""


class Groups(NamedTuple):
    """The slots that chose each expert."""

    slots: Tensor
    """A row for each expert, of which only the start is written."""
    counts: Tensor
    usual_count: int


class _Tile(NamedTuple):
    tokens: int
    rows: int
    columns: int
    warps: int
    stages: int = 3


def multiply(x: Tensor, matrix: Matrix, out: Tensor, addends: Addends) -> None:
    inputs, factors, _ = narrowed(x, matrix)
    (count, rows), tile = out.shape, _tile(matrix, len(out))
    token_tiles, steps = -(-count // tile.tokens), -(-matrix.columns // tile.columns)
    warps = token_tiles * -(-rows // tile.rows) * tile.warps
    part_steps = -(-steps // max(1, min(_MOST_PARTS, RESIDENT_WARPS // warps, steps // 3)))
    parts = out[None] if part_steps == steps else out.new_empty((-(-steps // part_steps), count, rows))
    at_once, grouping = addends if len(parts) == 1 else NO_ADDENDS, (1, None, None, None)
    _launch(inputs, factors, matrix, parts[0], at_once, tile, token_tiles, len(parts), part_steps, grouping)
    if len(parts) > 1:
        finish(parts, None, addends, out)


def multiply_groups(x: Tensor, matrix: Matrix, out: Tensor, choices: Choices, groups: Groups) -> None:
    inputs, factors, spread = narrowed(x, matrix, choices)
    tile = _tile(matrix, groups.usual_count)
    token_tiles, steps = -(-2 * groups.usual_count // tile.tokens), -(-matrix.columns // tile.columns)
    grouping = spread, choices.places, groups.slots, groups.counts
    _launch(inputs, factors, matrix, out, NO_ADDENDS, tile, token_tiles, len(groups.counts), steps, grouping)


def _tile(matrix: Matrix, tokens: int) -> _Tile:
    if matrix.dtype == torch.float32:  # Tensor cores would round it.
        return _Tile(16, 64, 64, 4)
    columns = 128 if matrix.layout else 64
    if tokens <= 16:
        return _Tile(16, 64, columns, 4)
    is_bulky = matrix.layout and matrix.layout.format.bits > 6  # Three stages would overflow shared memory.
    return _Tile(64, 128, columns, 8, 2 if is_bulky else 3)


def _launch(
    x: Tensor,
    factors: Tensor | None,
    matrix: Matrix,
    out: Tensor,
    addends: Addends,
    tile: _Tile,
    token_tiles: int,
    layers: int,
    steps: int,
    grouping: tuple[int, Tensor | None, Tensor | None, Tensor | None],
) -> None:
    (count, rows), slots_of = out.shape, grouping[2]
    _multiply[(token_tiles * -(-rows // tile.rows), layers)](
        *(x, x.stride(0), factors, matrix.data, matrix.levels, rows, out, out.stride(0)),
        *(count if slots_of is None else slots_of.shape[1], token_tiles, steps),
        *grouping,
        *addends.arguments(out),
        *(matrix.layout, matrix.columns, tile.tokens, tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=128,
    )


@triton.jit(do_not_specialize=["count", "token_tiles", "steps", "spread", *ADDEND_FLAGS])
def _multiply(
    x, x_stride, factors, data, grid, rows, out, out_stride, count, token_tiles, steps,
    spread, places, slots_of, counts, bias, has_bias, residual, residual_stride, has_residual,
    LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The grid's second axis is the part of the columns, or else the expert."""
    token_tile, layer = tl.program_id(0) % token_tiles, tl.program_id(1)
    first_row = tl.program_id(0) // token_tiles * ROWS
    outputs = first_row + tl.arange(0, ROWS)[:, None]
    own_rows = outputs if LAYOUT is None else first_row + tl.arange(0, ROWS * STEP // 32)[None, :] // (STEP // 32)
    own_rows = tl.minimum(own_rows, rows - 1).to(tl.int64)
    if places is None:
        out += layer.to(tl.int64) * count * out_stride
        first_step = layer * steps
    else:
        place = tl.load(places + layer)
        own_rows += tl.maximum(place, 0).to(tl.int64) * rows
        slots_of += layer.to(tl.int64) * count
        count, first_step = tl.load(counts + layer, place >= 0, 0), 0
    last_step = tl.minimum(first_step + steps, (COLUMNS + STEP - 1) // STEP)
    # Addresses that were worked out ahead of this loop would hold their registers all through it.
    for first in tl.range(token_tile * TOKENS, count, token_tiles * TOKENS, disable_licm=True):
        tokens = first + tl.arange(0, TOKENS)[None, :]
        slots = tl.minimum(tokens, count - 1)
        if places is not None:
            slots = tl.load(slots_of + slots)
        slots, sources = slots.to(tl.int64), (slots // spread).to(tl.int64)
        if LAYOUT is None:
            sums = _of_floats(x + sources * x_stride, data + own_rows * COLUMNS, first_step, last_step, COLUMNS, STEP)
        else:
            starts = data + own_rows * LAYOUT.row_bytes
            sums = _of_packed(x + sources * x_stride, starts, grid, first_step, last_step, LAYOUT, STEP)
        if factors is not None:
            sums *= tl.load(factors + sources)
        sums = add(sums, slots, outputs, rows, bias, has_bias, residual, residual_stride, has_residual)
        tl.store(out + slots * out_stride + outputs, sums, (outputs < rows) & (tokens < count))


@triton.jit
def _of_floats(tokens, rows, first_step, last_step, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    sums = tl.zeros((rows.shape[0], tokens.shape[1]), tl.float32)
    for step in range(first_step, last_step):
        columns = step * STEP + tl.arange(0, STEP)[None, :]
        weights = tl.load(rows + columns, columns < COLUMNS, 0.0)
        sums = tl.dot(weights, _inputs(tokens, step, COLUMNS, STEP), sums, input_precision="ieee")
    return sums


@triton.jit
def _of_packed(tokens, rows, grid, first_step, last_step, LAYOUT: tl.constexpr, STEP: tl.constexpr):
    """Triton fetches the codes ahead by itself, but nothing as short as a scale."""
    KIND: tl.constexpr = tokens.dtype.element_ty
    EXACT: tl.constexpr = KIND.is_fp32()
    ROWS: tl.constexpr = rows.shape[1] * 32 // STEP
    sums = tl.zeros((ROWS, tokens.shape[1]), tl.float32)
    terms = unpacking.terms(rows, _runs(first_step, LAYOUT, ROWS, STEP), LAYOUT)
    for step in range(first_step, last_step):
        words = unpacking.fetch(rows, _runs(step, LAYOUT, ROWS, STEP), grid, LAYOUT)
        weights = unpacking.values(words, terms, LAYOUT, EXACT).to(KIND).reshape(ROWS, STEP)
        terms = unpacking.terms(rows, _runs(step + 1, LAYOUT, ROWS, STEP), LAYOUT)
        sums = tl.dot(weights, _inputs(tokens, step, LAYOUT.columns, STEP), sums, input_precision="ieee")
    return sums


@triton.jit
def _runs(step, LAYOUT: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr):
    """Of each row in turn. Past the end, the last run meets zeros."""
    runs = step * (STEP // 32) + tl.arange(0, ROWS * STEP // 32)[None, :] % (STEP // 32)
    return tl.minimum(runs, LAYOUT.padded_columns // 32 - 1)


@triton.jit
def _inputs(tokens, step, COLUMNS: tl.constexpr, STEP: tl.constexpr):
    columns = step * STEP + tl.arange(0, STEP)[:, None]
    return tl.load(tokens + columns, columns < COLUMNS, 0.0)
