"""Products that take each token by itself, in float32 without tensor cores. Memory is their limit."""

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
    reordered,
)

_ROWS_PER_THREAD = 4


def multiply(
    x: Tensor, matrix: Matrix, out: Tensor, addends: Addends = NO_ADDENDS, choices: Choices | None = None
) -> None:
    x, spread = reordered(x, matrix, choices)
    rows, lanes = out.shape[1], 8 if matrix.layout else 32
    tiles = -(-rows // (_ROWS_PER_THREAD * 32 // lanes))
    warps = min(_warps(len(out) * tiles) if matrix.layout else 4, triton.next_power_of_2(-(-matrix.columns // 256)))
    experts, places = (choices.experts, choices.places) if choices else (None, None)
    _multiply[(len(out) * tiles,)](
        *(x, x.stride(0), spread, matrix.data, matrix.levels, rows, out, out.stride(0), len(out), experts, places),
        *addends.arguments(out),
        *(matrix.layout, matrix.columns, _ROWS_PER_THREAD, lanes, warps),
        num_warps=warps,
    )


def _warps(programs: int) -> int:
    """As many as the card runs at once, since each has a fixed cost."""
    return next((warps for warps in (8, 4) if programs * warps <= RESIDENT_WARPS), 2)


@triton.jit(do_not_specialize=["spread", "count", *ADDEND_FLAGS])
def _multiply(
    x, x_stride, spread, data, grid, rows, out, out_stride, count, experts, places,
    bias, has_bias, residual, residual_stride, has_residual,
    LAYOUT: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr, WARPS: tl.constexpr,
):  # fmt: skip
    """`LANES` threads of each warp share a row, and the others take other rows. Each thread has `DEPTH` rows."""
    ABREAST: tl.constexpr = 32 // LANES
    slot, first_row = tl.program_id(0) % count, tl.program_id(0) // count * (DEPTH * ABREAST)
    place = 0
    if experts is not None:
        expert = tl.load(experts + slot)
        place = tl.load(places + expert, expert >= 0, -1)
        if place < 0:
            return
    THREADS: tl.constexpr = 32 * WARPS
    turns = tl.arange(0, DEPTH * THREADS)[None, :]
    own_rows = first_row + turns // THREADS * ABREAST + turns // LANES % ABREAST
    own_rows = tl.minimum(own_rows, rows - 1).to(tl.int64) + tl.cast(place, tl.int64) * rows
    x += (slot // spread).to(tl.int64) * x_stride
    if LAYOUT is None:
        sums = _of_floats(x, data + own_rows * COLUMNS, COLUMNS, DEPTH, LANES, WARPS)
    else:
        sums = _of_packed(x, data + own_rows * LAYOUT.row_bytes, grid, LAYOUT, DEPTH, LANES, WARPS)
    sums = tl.sum(tl.sum(sums.reshape(DEPTH, WARPS, ABREAST, LANES), 3), 1)
    outputs = first_row + tl.arange(0, DEPTH)[:, None] * ABREAST + tl.arange(0, ABREAST)[None, :]
    slot, live = slot.to(tl.int64), outputs < rows
    sums = add(sums, slot, outputs, rows, bias, has_bias, residual, residual_stride, has_residual)
    tl.store(out + slot * out_stride + outputs, sums, live)


@triton.jit
def _of_floats(x, rows, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr, WARPS: tl.constexpr):
    RUN: tl.constexpr = 128 // rows.dtype.element_ty.primitive_bitwidth
    weight_runs, input_runs = _first_runs(DEPTH, LANES, WARPS), _first_runs(1, LANES, WARPS)
    sums = tl.zeros((DEPTH, 32 * WARPS), tl.float32)
    for first in range(0, COLUMNS, WARPS * LANES * RUN):
        columns = first + weight_runs[:, :, None] * RUN + tl.arange(0, RUN)[None, None, :]
        weights = tl.load(rows[:, :, None] + columns, columns < COLUMNS, 0.0).to(tl.float32)
        sums += tl.sum(weights.reshape(DEPTH, 32 * WARPS, RUN) * _inputs(x, first + input_runs * RUN, RUN, COLUMNS), 2)
    return sums


@triton.jit
def _of_packed(x, rows, grid, LAYOUT: tl.constexpr, DEPTH: tl.constexpr, LANES: tl.constexpr, WARPS: tl.constexpr):
    """Levels meet the inputs as they are. Scales, zeros and minimums are applied to each group's sum."""
    RUNS: tl.constexpr = LAYOUT.padded_columns // 32
    weight_runs, input_runs = _first_runs(DEPTH, LANES, WARPS), _first_runs(1, LANES, WARPS)
    sums = tl.zeros((DEPTH, 32 * WARPS), tl.float32)
    runs = tl.minimum(weight_runs, RUNS - 1)  # Past the end, the last run meets zeros.
    next_words, next_terms = unpacking.fetch(rows, runs, grid, LAYOUT), unpacking.terms(rows, runs, LAYOUT)
    for first in range(0, RUNS, WARPS * LANES):
        levels = unpacking.levels(next_words, LAYOUT)
        levels = levels.reshape(DEPTH, 32 * WARPS, levels.shape[2], levels.shape[3])
        scales, zeros, minimums = [each.reshape(DEPTH, 32 * WARPS, levels.shape[2]) for each in next_terms]
        runs = tl.minimum(first + WARPS * LANES + weight_runs, RUNS - 1)
        next_words, next_terms = unpacking.fetch(rows, runs, grid, LAYOUT), unpacking.terms(rows, runs, LAYOUT)
        inputs = _inputs(x, (first + input_runs) * 32, 32, LAYOUT.columns)
        inputs = inputs.reshape(1, levels.shape[1], levels.shape[2], levels.shape[3])
        totals = tl.sum(inputs, 3)
        sums += tl.sum(scales * (tl.sum(levels * inputs, 3) - zeros * totals) + minimums * totals, 2)
    return sums


@triton.jit
def _first_runs(DEPTH: tl.constexpr, LANES: tl.constexpr, WARPS: tl.constexpr):
    """Each thread's, once for each of its rows."""
    turns = tl.arange(0, DEPTH * 32 * WARPS)[None, :]
    return turns // 32 % WARPS * LANES + turns % LANES


@triton.jit
def _inputs(x, starts, COUNT: tl.constexpr, COLUMNS: tl.constexpr):
    """[1, threads, COUNT] as float32, in loads of 16 bytes."""
    if COUNT * x.dtype.element_ty.primitive_bitwidth > 128:
        first, second = _inputs(x, starts, COUNT // 2, COLUMNS), _inputs(x, starts + COUNT // 2, COUNT // 2, COLUMNS)
        inputs = unpacking.concatenated(first, second)
    else:
        columns = starts[:, :, None] + tl.arange(0, COUNT)[None, None, :]
        inputs = tl.load(x + columns, columns < COLUMNS, 0.0).to(tl.float32)
    return inputs
