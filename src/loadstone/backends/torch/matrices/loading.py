"""Brings tensors from a checkpoint to a device, a bounded piece at a time."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from loadstone.backends.torch.matrices.formats import format_of, levels_of
from loadstone.backends.torch.matrices.layout import FLOAT_TYPES, Layout, layout_of
from loadstone.backends.torch.matrices.matrix import Matrix, chunks
from loadstone.backends.torch.matrices.repacking import repack
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.messages import printable, refusal


def joinable(tensors: Sequence[Tensor]) -> bool:
    """Whether they can be one matrix, with their rows one after another."""
    if len({(tensor.encoding, tensor.shape[-1]) for tensor in tensors}) > 1:
        return False
    return len({None if (order := tensor.column_order()) is None else order.tobytes() for tensor in tensors}) == 1


def matrix_bytes(tensor: Tensor, dtype: torch.dtype) -> int:
    """From its header alone."""
    layout, columns = _layout(tensor), tensor.shape[-1]
    row_bytes = layout.row_bytes if layout else columns * dtype.itemsize
    return int(tensor.rows * row_bytes + 4 * columns * tensor.may_be_reordered)


def load_matrix(tensors: Sequence[Tensor], place: torch.device, dtype: torch.dtype) -> Matrix:
    if not joinable(tensors):
        raise ValueError(f"{tensors[0].name} cannot be joined to the matrices that follow it")
    order = tensors[0].column_order()
    return load_rows(tensors, None if order is None else torch.tensor(order, device=place), place, dtype)


def load_rows(tensors: Sequence[Tensor], order: torch.Tensor | None, place: torch.device, dtype: torch.dtype) -> Matrix:
    """The tensors have one encoding and width."""
    layout, rows, columns = _layout(tensors[0]), sum(tensor.rows for tensor in tensors), tensors[0].shape[-1]
    width, kind = (layout.row_bytes, torch.uint8) if layout else (columns, dtype)
    data = torch.empty((rows, width), dtype=kind, device=place)
    matrix = Matrix(data, dtype, layout, _levels(tensors[0].encoding, data.device), order)
    for tensor, share in zip(tensors, data.split([tensor.rows for tensor in tensors]), strict=True):
        for chunk in chunks(tensor.rows, 2 * columns) if columns and not data.is_meta else ():
            _fill(matrix, share[chunk], tensor, chunk)
    return matrix


def _fill(matrix: Matrix, rows: torch.Tensor, tensor: Tensor, chunk: slice) -> None:
    stored = torch.tensor(np.ascontiguousarray(tensor.stored_rows(chunk.start, chunk.stop)), device=rows.device)
    if matrix.layout:
        repack(stored, tensor.encoding, matrix.layout, rows)
    else:
        rows.copy_(stored.view(FLOAT_TYPES[tensor.encoding]))
    if matrix.dtype == torch.float16 and tensor.encoding != "F16" and matrix.values(rows, matrix.dtype).isinf().any():
        raise refusal(
            printable(tensor.name),
            f"{printable(tensor.name)} has values beyond 65,504, which float16 cannot hold.",
            "Pass --dtype bfloat16, or --dtype float32 if the device lacks that.",
        )


def _layout(tensor: Tensor) -> Layout | None:
    format = format_of(tensor.encoding)
    return layout_of(format, tensor.shape[-1]) if format else None


@cache
def _levels(encoding: str, place: torch.device) -> torch.Tensor | None:
    if (levels := levels_of(encoding)) is None:
        return None
    return torch.tensor(levels.view({1: np.uint8, 4: np.int32, 8: np.int64}[levels.shape[1]]).ravel(), device=place)
