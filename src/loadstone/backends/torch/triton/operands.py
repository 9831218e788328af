"""What goes into a product besides its matrix, and what is done to its sums."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.matrices import Matrix

ADDEND_FLAGS = ["has_bias", "has_residual"]
RESIDENT_WARPS = 2048
"""About what the largest cards run at once, at 128 registers to a thread."""
_BLOCK = 1024


class Addends(NamedTuple):
    bias: Tensor | None = None
    residual: Tensor | None = None

    def arguments(self, spare: Tensor) -> tuple[Any, ...]:
        """A float32 tensor stands in for one that is absent, so that one compiled kernel serves every case."""
        bias = (spare, 0) if self.bias is None else (self.bias, 1)
        return *bias, *((spare, 0, 0) if self.residual is None else (self.residual, self.residual.stride(0), 1))


NO_ADDENDS = Addends()


class Choices(NamedTuple):
    """For a matrix that stacks experts. The result has a row for each slot, written only if its expert is there."""

    experts: Tensor
    """Each slot's, or -1."""
    places: Tensor
    """Each expert's in the matrix, or -1."""
    spread: int
    """How many slots share a row of the input."""


def reordered(x: Tensor, matrix: Matrix, choices: Choices | None) -> tuple[Tensor, int]:
    """With its columns as the matrix stores them, and how many rows of the result share each row."""
    if matrix.order is None:
        return x, choices.spread if choices else 1
    return _copied(x, matrix, choices, x.dtype)[0], 1


def narrowed(x: Tensor, matrix: Matrix, choices: Choices | None = None) -> tuple[Tensor, Tensor | None, int]:
    """As `reordered`, and in the matrix's type. For float16, also the power of two by which each row was divided."""
    if matrix.order is not None:
        return *_copied(x, matrix, choices, matrix.dtype), 1
    inputs, factors = (x, None) if x.dtype == matrix.dtype else _copied(x, matrix, None, matrix.dtype)
    return inputs, factors, choices.spread if choices else 1


def finish(parts: Tensor, factors: Tensor | None, addends: Addends, out: Tensor) -> None:
    """out = the sum of the parts, in order, * factors + addends. All are contiguous, and a lone part may be `out`."""
    count, rows = out.shape
    blocks = -(-rows // _BLOCK)
    _finish[(count * blocks,)](parts, len(parts), count, rows, factors, out, *addends.arguments(out), _BLOCK)


def _copied(x: Tensor, matrix: Matrix, choices: Choices | None, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    experts, places, spread = choices or (None, None, 1)
    out = x.new_empty((len(x) * spread, x.shape[1]), dtype=dtype)
    factors = x.new_empty(len(out), dtype=torch.float32) if dtype == torch.float16 else None
    block = min(4096, triton.next_power_of_2(x.shape[1]))
    _copy[(len(out),)](x, x.stride(0), spread, matrix.order, experts, places, out, factors, x.shape[1], block)
    return out, factors


@triton.jit
def add(sums, slots, outputs, rows, bias, has_bias, residual, residual_stride, has_residual):
    if has_bias:
        sums += tl.load(bias + outputs, outputs < rows)
    if has_residual:
        sums += tl.load(residual + slots * residual_stride + outputs, outputs < rows).to(tl.float32)
    return sums


@triton.jit(do_not_specialize=["part_count", "count", *ADDEND_FLAGS])
def _finish(
    parts, part_count, count, rows, factors, out, bias, has_bias, residual, residual_stride, has_residual,
    BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(rows, BLOCK)
    token, outputs = (tl.program_id(0) // blocks).to(tl.int64), tl.program_id(0) % blocks * BLOCK + tl.arange(0, BLOCK)
    sums, live = tl.zeros((BLOCK,), tl.float32), outputs < rows
    for part in range(part_count):
        sums += tl.load(parts + (part * count + token) * rows + outputs, live)
    if factors is not None:
        sums *= tl.load(factors + token)
    sums = add(sums, token, outputs, rows, bias, has_bias, residual, residual_stride, has_residual)
    tl.store(out + token * rows + outputs, sums, live)


@triton.jit(do_not_specialize=["spread", "experts"])
def _copy(x, x_stride, spread, order, experts, places, out, factors, COLUMNS: tl.constexpr, BLOCK: tl.constexpr):
    slot = tl.program_id(0).to(tl.int64)
    x += slot // spread * x_stride
    if experts is not None:
        expert = tl.load(experts + slot)
        order += tl.maximum(tl.load(places + expert, expert >= 0, 0), 0).to(tl.int64) * COLUMNS
    inverse = 1.0
    if factors is not None:
        exponents = tl.full((BLOCK,), 27 << 23, tl.int32)
        for first in range(0, COLUMNS, BLOCK):
            columns = first + tl.arange(0, BLOCK)
            bits = tl.load(x + columns, columns < COLUMNS, 0.0).to(tl.float32).to(tl.int32, bitcast=True)
            exponents = tl.maximum(exponents, bits & 0x7F800000)
        exponent = tl.max(exponents) - (14 << 23)  # The largest value lands between 2^14 and 2^15.
        tl.store(factors + slot, exponent.to(tl.float32, bitcast=True))
        inverse = ((254 << 23) - exponent).to(tl.float32, bitcast=True)
    for first in range(0, COLUMNS, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        live, sources = columns < COLUMNS, columns
        if order is not None:
            sources = tl.load(order + columns, live, 0)
        values = tl.load(x + sources, live, 0.0).to(tl.float32) * inverse
        tl.store(out + slot * COLUMNS + columns, values.to(out.dtype.element_ty), live)
