"""Tensors with other orders or sizes of their values, which are worked out when they are read."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.encodings import FLOATS
from loadstone.checkpoint.views import OtherRows, Strides, computed, indices, part, transposed


def with_pairs_moved(tensor: Tensor, head_size: int, pairs: int, adjacent: bool) -> Tensor:
    """A query or key projection or its bias, with each rotary pair made neighbours, or parted into two halves."""
    order = np.arange(head_size)
    order[: 2 * pairs] = np.arange(2 * pairs).reshape((2, pairs) if adjacent else (pairs, 2)).T.ravel()
    if len(tensor.shape) == 1:
        return computed(tensor.name, tensor.shape, lambda: tensor.to_float32().reshape(-1, head_size)[:, order])
    return _RowsMoved(tensor.name, tensor.shape, tensor.encoding, tensor.nbytes, tensor, tuple(order.tolist()))


@dataclass(frozen=True)
class _RowsMoved(OtherRows):
    order: tuple[int, ...]
    """Of the rows within each head."""

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        first, last, rows = self._heads_around(start, stop)
        return self.source.stored_rows(first, last)[rows]

    def float_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        first, last, rows = self._heads_around(start, stop)
        return self.source.float_rows(first, last)[rows]

    def _heads_around(self, start: int, stop: int) -> tuple[int, int, NDArray[np.int64]]:
        size = len(self.order)
        first = start - start % size
        heads, within = np.divmod(np.arange(start - first, stop - first), size)
        return first, stop + -stop % size, heads * size + np.array(self.order)[within]


def scaled(tensor: Tensor, factor: float) -> Tensor:
    return _Scaled(tensor.name, tensor.shape, "F32", 4 * math.prod(tensor.shape), tensor, factor)


@dataclass(frozen=True)
class _Scaled(Tensor):
    source: Tensor
    factor: float

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.source.float_rows(start, stop) * np.float32(self.factor)).view(np.uint8)


def with_columns_stored(matrix: Tensor, strides: Strides) -> Tensor:
    """Its columns go to these places, or without any to their own. Quantised blocks must be decoded for that."""
    if not strides and matrix.column_order() is None:
        return matrix
    plain = matrix if matrix.encoding in FLOATS else scaled(matrix, 1)
    return _ColumnsMoved(plain.name, plain.shape, plain.encoding, plain.nbytes, plain, strides)


@dataclass(frozen=True)
class _ColumnsMoved(Tensor):
    source: Tensor
    strides: Strides

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        places, order = indices(self.strides or ((self.shape[1], 1),)), self.source.column_order()
        values = self.source.stored_rows(start, stop).view(f"V{self.row_bytes // self.shape[1]}")
        return values.take(np.argsort(places if order is None else places[order]), axis=1).view(np.uint8)


@dataclass(frozen=True)
class TransposedStack(Tensor):
    """Any of its rows needs a whole matrix of the source, so it is best read matrix by matrix."""

    source: Tensor

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        _, rows, columns = self.shape
        first, last = start // rows, -(-stop // rows)
        matrices = (transposed(part(self.source, index * columns, columns)) for index in range(first, last))
        whole = np.concatenate([matrix.stored_rows(0, rows) for matrix in matrices])
        return whole[start - first * rows : stop - first * rows]


def with_matrices_transposed(tensor: Tensor) -> Tensor:
    plain = tensor if tensor.encoding in FLOATS else scaled(tensor, 1)
    if len(plain.shape) == 2:
        return transposed(plain)
    count, rows, columns = plain.shape
    return TransposedStack(plain.name, (count, columns, rows), plain.encoding, plain.nbytes, plain)
