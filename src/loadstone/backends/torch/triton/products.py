"""Products with matrices: token by token, in tiles, or by cuBLAS, as suits their number."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.matrices import Matrix
from loadstone.backends.torch.plain.products import multiply_in_chunks
from loadstone.backends.torch.triton import lone_products, tiled_products, unpacking
from loadstone.backends.torch.triton.operands import Addends, finish, narrowed

MOST_LONE_TOKENS = 2
_MOST_TILED_TOKENS = 256
"""Each tile of tokens unpacks the matrix again. Beyond this, writing it out once should cost less."""
_ROWS, _RUNS = 8, 16


def multiply(x: Tensor, matrix: Matrix, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    tokens, addends = len(x), Addends(bias, residual)
    if tokens > (_MOST_TILED_TOKENS if matrix.layout else MOST_LONE_TOKENS) and matrix.rows:
        inputs, factors, _ = narrowed(x, matrix)
        out = multiply_in_chunks(inputs, matrix, lambda chunk: _unpacked(matrix, matrix.data[chunk]))
        if any(each is not None for each in (factors, *addends)):
            finish(out[None], factors, addends, out)
        return out
    out = x.new_empty((tokens, matrix.rows), dtype=torch.float32)
    if out.numel():
        (lone_products if tokens <= MOST_LONE_TOKENS else tiled_products).multiply(x, matrix, out, addends)
    return out


def look_up(matrix: Matrix, rows: Tensor) -> Tensor:
    out = rows.new_empty((len(rows), matrix.columns), dtype=torch.float32)
    if not out.numel() or not matrix.rows:
        return out.zero_()
    return _fill(out, matrix, matrix.data, rows.contiguous(), matrix.order)


def _unpacked(matrix: Matrix, data: Tensor) -> Tensor:
    return _fill(data.new_empty((len(data), matrix.columns), dtype=matrix.dtype), matrix, data, None, None)


def _fill(out: Tensor, matrix: Matrix, data: Tensor, chosen: Tensor | None, order: Tensor | None) -> Tensor:
    grid = -(-len(out) // _ROWS), -(-matrix.columns // (32 * _RUNS))
    arguments = data, matrix.levels, len(data), chosen, order, out, len(out)
    _unpack[grid](*arguments, matrix.layout, matrix.columns, _ROWS, _RUNS)
    return out


@triton.jit(do_not_specialize=["rows", "chosen", "count"])
def _unpack(
    data, grid, rows, chosen, order, out, count,
    LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, RUNS: tl.constexpr,
):  # fmt: skip
    targets = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * RUNS * 32 + tl.arange(0, RUNS * 32)[None, :]
    wanted = targets
    if chosen is not None:
        wanted = tl.load(chosen + targets, targets < count, 0)
    sources = tl.minimum(tl.maximum(wanted, 0), rows - 1).to(tl.int64)
    if LAYOUT is None:
        values = tl.load(data + sources * COLUMNS + columns, columns < COLUMNS, 0.0).to(tl.float32)
    else:
        runs = tl.minimum(tl.program_id(1) * RUNS + tl.arange(0, RUNS)[None, :], LAYOUT.padded_columns // 32 - 1)
        starts = data + sources * LAYOUT.row_bytes
        words, terms = unpacking.fetch(starts, runs, grid, LAYOUT), unpacking.terms(starts, runs, LAYOUT)
        values = unpacking.values(words, terms, LAYOUT, True)
    if chosen is not None:
        values = tl.where(sources == wanted, values, 0.0)
    live = (targets < count) & (columns < COLUMNS)
    if order is not None:
        columns = tl.load(order + columns, columns < COLUMNS, 0)
    tl.store(out + targets.to(tl.int64) * COLUMNS + columns, values.to(out.dtype.element_ty), live)
