"""Products of tiles of tokens with tiles of a matrix, which are unpacked on their way to the tensor cores."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.matrices import Matrix
from loadstone.backends.torch.triton import unpacking
from loadstone.backends.torch.triton.operands import ADDEND_NAMES, NO_ADDENDS, Addends, Choices, add, finish, narrowed

_ENOUGH_WARPS = 2048
"""To keep the largest cards busy. A product with fewer is cut along its columns, and the parts are added in order."""
_MOST_PARTS = 8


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


def multiply(x: Tensor, matrix: Matrix, out: Tensor, addends: Addends) -> None:
    inputs, factors, _ = narrowed(x, matrix)
    (count, rows), tile = out.shape, _tile(matrix, len(out))
    token_tiles, steps = -(-count // tile.tokens), -(-matrix.columns // tile.columns)
    warps = token_tiles * -(-rows // tile.rows) * tile.warps
    part_steps = -(-steps // max(1, min(_MOST_PARTS, _ENOUGH_WARPS // warps, steps // 3)))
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
    return _Tile(16, 64, columns, 4) if tokens <= 16 else _Tile(64, 128, columns, 8)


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
    count, rows = out.shape
    _multiply[(token_tiles * -(-rows // tile.rows), layers)](
        *(x, x.stride(0), factors, matrix.data, matrix.levels, rows, out, out.stride(0), count, token_tiles, steps),
        *grouping,
        *addends.arguments(out),
        *(matrix.layout, matrix.columns, tile.tokens, tile.rows, tile.columns),
        num_warps=tile.warps,
        num_stages=3,
    )


@triton.jit(do_not_specialize=["rows", "out", "out_stride", "count", "token_tiles", "steps", "spread", *ADDEND_NAMES])
def _multiply(
    x, x_stride, factors, data, grid, rows, out, out_stride, count, token_tiles, steps,
    spread, places, slots_of, counts, bias, has_bias, residual, residual_stride, has_residual,
    LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, TOKENS: tl.constexpr, ROWS: tl.constexpr, STEP: tl.constexpr,
):  # fmt: skip
    """The grid's second axis is the part of the columns, or else the expert."""
    token_tile, layer = tl.program_id(0) % token_tiles, tl.program_id(1)
    outputs = tl.program_id(0) // token_tiles * ROWS + tl.arange(0, ROWS)[:, None]
    own_rows = tl.minimum(outputs, rows - 1).to(tl.int64)
    if places is None:
        out += layer.to(tl.int64) * count * out_stride
        first_step = layer * steps
    else:
        place = tl.load(places + layer)
        own_rows += place.to(tl.int64) * rows
        slots_of += layer.to(tl.int64) * count
        count, first_step = tl.load(counts + layer, place >= 0, 0), 0
    last_step = tl.minimum(first_step + steps, (COLUMNS + STEP - 1) // STEP)
    for first in range(token_tile * TOKENS, count, token_tiles * TOKENS):
        tokens = first + tl.arange(0, TOKENS)[None, :]
        slots = tl.minimum(tokens, count - 1)
        if places is not None:
            slots = tl.load(slots_of + slots)
        slots, sources = slots.to(tl.int64), (slots // spread).to(tl.int64)
        sums = tl.zeros((ROWS, TOKENS), tl.float32)
        for step in range(first_step, last_step):
            columns = step * STEP + tl.arange(0, STEP)[:, None]
            inputs = tl.load(x + sources * x_stride + columns, columns < COLUMNS, 0.0)
            weights = _weights(data, own_rows, step, grid, LAYOUT, COLUMNS, STEP, inputs.dtype)
            sums = tl.dot(weights, inputs, sums, input_precision="ieee")
        if factors is not None:
            sums *= tl.load(factors + sources)
        live = (outputs < rows) & (tokens < count)
        sums = add(sums, slots, outputs, live, bias, has_bias, residual, residual_stride, has_residual)
        tl.store(out + slots * out_stride + outputs, sums, live)


@triton.jit
def _weights(
    data, rows, step, grid, LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, STEP: tl.constexpr, KIND: tl.constexpr
):
    if LAYOUT is None:
        columns = step * STEP + tl.arange(0, STEP)[None, :]
        weights = tl.load(data + rows * COLUMNS + columns, columns < COLUMNS, 0.0)
    else:  # Past the end, the last run meets zeros.
        runs = tl.minimum(step * (STEP // 32) + tl.arange(0, STEP // 32)[None, :], LAYOUT.padded_columns // 32 - 1)
        values = unpacking.values(data + rows * LAYOUT.row_bytes, runs, grid, LAYOUT, KIND == tl.float32)
        weights = values.to(KIND).reshape(rows.shape[0], STEP)
    return weights
