"""Products with matrices. Packed ones are unpacked a chunk of rows at a time."""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor

from loadstone.backends.torch.device import is_out_of_memory
from loadstone.backends.torch.matrices.matrix import Matrix, chunks


def multiply(x: Tensor, matrix: Matrix, bias: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
    """x @ matrix.T + bias + residual, as float32."""
    inputs, factors = narrowed(x if matrix.order is None else x.index_select(1, matrix.order), matrix.dtype)
    result = multiply_in_chunks(inputs, matrix, lambda chunk: matrix.values(matrix.data[chunk], matrix.dtype))
    if factors is not None:
        result *= factors
    for term in (bias, residual):
        if term is not None:
            result += term
    return result


def look_up(matrix: Matrix, rows: Tensor) -> Tensor:
    """Rows of the matrix as float32, and zeros for those that it does not have."""
    result = torch.zeros((len(rows), matrix.columns), dtype=torch.float32, device=rows.device)
    for chunk in chunks(len(rows), matrix.columns) if matrix.rows else ():
        held = rows[chunk].clamp(0, matrix.rows - 1)
        values = matrix.values(matrix.data.index_select(0, held), torch.float32)
        columns = slice(None) if matrix.order is None else matrix.order
        result[chunk, columns] = values.masked_fill_((held != rows[chunk])[:, None], 0)
    return result


def narrowed(x: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """The rows in `dtype`, and for float16 the power of two by which each was divided to fit."""
    if dtype != torch.float16 or not x.numel():
        return x.to(dtype), None
    largest = torch.linalg.vector_norm(x, torch.inf, 1, keepdim=True).float()
    factors = (largest.view(torch.int32) & 0x7F800000).view(torch.float32).clamp_(min=2.0**-100).mul_(2.0**-14)
    return (x / factors).half(), factors


def multiply_in_chunks(x: Tensor, matrix: Matrix, unpack: Callable[[slice], Tensor]) -> Tensor:
    """`x` is in the matrix's type and stored order, as are the rows that `unpack` gives."""
    result = torch.empty((len(x), matrix.rows), dtype=torch.float32, device=x.device)
    if not matrix.layout and widens(x.device, matrix.dtype):
        return product(x, matrix.data, result)
    for chunk in chunks(matrix.rows, matrix.columns) if len(x) else ():
        product(x, unpack(chunk) if matrix.layout else matrix.data[chunk], result[:, chunk])
    return result


def product(x: Tensor, weights: Tensor, out: Tensor) -> Tensor:
    """x @ weights.T into float32, for two matrices or two stacks of them."""
    if not x.numel() or not weights.numel():
        return out.zero_()
    multiplication = torch.mm if x.ndim == 2 else torch.bmm
    if x.dtype != torch.float32 and widens(x.device, x.dtype):
        return multiplication(x, weights.mT, out_dtype=torch.float32, out=out)
    if out.is_contiguous():
        return multiplication(x.float(), weights.float().mT, out=out)
    return out.copy_(multiplication(x.float(), weights.float().mT))


@cache
def widens(place: torch.device, dtype: torch.dtype) -> bool:
    """Whether torch gives this type's products as float32. It does with cuBLAS, and with some of ROCm's libraries."""
    if dtype == torch.float32:
        return True
    ones = torch.ones((2, 8, 8), dtype=dtype, device=place)
    sums = torch.empty_like(ones, dtype=torch.float32)
    try:
        torch.mm(*ones, out_dtype=torch.float32, out=sums[0])
        torch.bmm(ones, ones, out_dtype=torch.float32, out=sums)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return False
    return True
