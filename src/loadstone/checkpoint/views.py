"""Tensors that are made of others when they are read."""

import math
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint.tensor import StoredTensor, Tensor

PIECE_BYTES = 4 << 20

Strides = tuple[tuple[int, int], ...]
"""Indices as nested loops, outermost first: how often each goes round, and how far each round moves."""


@dataclass(frozen=True)
class OtherRows(Tensor):
    """Rows of `source`, whose columns stay as they are."""

    source: Tensor

    def column_order(self) -> NDArray[np.int32] | None:
        return self.source.column_order()

    @property
    def may_be_reordered(self) -> bool:
        return self.source.may_be_reordered


@dataclass(frozen=True)
class _Rows(OtherRows):
    first: int

    @property
    def lies_in_file(self) -> bool:
        return self.source.lies_in_file

    def in_file(self) -> StoredTensor:
        whole = self.source.in_file()
        offset = whole.offset + self.first * self.row_bytes
        return StoredTensor(self.name, self.shape, self.encoding, self.nbytes, whole.path, offset)

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.source.stored_rows(self.first + start, self.first + stop)

    def float_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.source.float_rows(self.first + start, self.first + stop)


class Recoded(Tensor):
    """Its rows take work to make, so those that lie between the wanted ones are spared it."""

    @abstractmethod
    def recoded_rows(self, start: int, stop: int, chosen: NDArray[np.int64] | slice) -> NDArray[np.uint8]:
        """`stored_rows(start, stop)[chosen]`"""

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.recoded_rows(start, stop, slice(None))


@dataclass(frozen=True)
class _Picked(OtherRows):
    first: int
    strides: Strides

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        lowest, end, chosen = self._span(start, stop)
        if isinstance(self.source, Recoded):
            return self.source.recoded_rows(lowest, end, chosen)
        return self.source.stored_rows(lowest, end)[chosen]

    def float_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        lowest, end, chosen = self._span(start, stop)
        return self.source.float_rows(lowest, end)[chosen]

    def _span(self, start: int, stop: int) -> tuple[int, int, NDArray[np.int64]]:
        rows = self.first + indices(self.strides)[start:stop]
        lowest, end = (int(rows.min()), int(rows.max()) + 1) if len(rows) else (0, 0)
        return lowest, end, rows - lowest


@dataclass(frozen=True)
class _Reordered(Tensor):
    source: Tensor
    strides: Strides

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.source.stored_rows(start, stop)

    def column_order(self) -> NDArray[np.int32]:
        return np.argsort(indices(self.strides)).astype(np.int32)

    @property
    def may_be_reordered(self) -> bool:
        return True

    def float_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.source.float_rows(start, stop).take(indices(self.strides), axis=1)


@dataclass(frozen=True)
class _Transposed(Tensor):
    source: Tensor

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        value = f"V{self.nbytes // math.prod(self.shape)}"
        rows = np.empty((stop - start, self.shape[1]), value)
        step = max(1, PIECE_BYTES // self.source.row_bytes)
        for first in range(0, self.shape[1], step):
            piece = self.source.stored_rows(first, min(self.shape[1], first + step))
            rows[:, first : first + step] = piece.view(value)[:, start:stop].T
        return rows.view(np.uint8)


@dataclass(frozen=True)
class _Computed(Tensor):
    values: Callable[[], NDArray[np.float32]]

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.ascontiguousarray(self.values().reshape(self.rows, -1)[start:stop], np.float32).view(np.uint8)


@dataclass(frozen=True)
class Adapted(Tensor):
    """The matrix `base + up @ down`. The terms run apart, so the base keeps its type and the update is not rounded."""

    base: Tensor
    up: Tensor
    down: Tensor

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self.float_rows(start, stop).view(np.uint8)

    def float_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self.base.float_rows(start, stop) + self.up.float_rows(start, stop) @ self.down.to_float32()


@dataclass(frozen=True)
class Rescaled(Tensor):
    """DoRA: each row keeps its direction, and takes a learnt length."""

    directions: Tensor
    lengths: Tensor

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        rows = self.directions.float_rows(start, stop)
        rows *= (self.lengths.to_float32()[start:stop] / np.linalg.norm(rows, axis=1))[:, None]
        return rows.view(np.uint8)

    @property
    def scales(self) -> Tensor:
        """What each row of `directions` is multiplied by."""

        def values() -> NDArray[np.float32]:
            step = max(1, PIECE_BYTES // self.row_bytes)
            pieces = (self.directions.float_rows(at, min(self.rows, at + step)) for at in range(0, self.rows, step))
            norms: NDArray[np.float32] = np.concatenate([np.linalg.norm(rows, axis=1) for rows in pieces])
            return self.lengths.to_float32() / norms

        return computed(self.lengths.name, self.lengths.shape, values)


def rescaled(matrix: Tensor, lengths: Tensor) -> Tensor:
    return Rescaled(matrix.name, matrix.shape, "F32", 4 * math.prod(matrix.shape), matrix, lengths)


def adapted(base: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return Adapted(base.name, base.shape, "F32", 4 * math.prod(base.shape), base, up, down)


def unadapted(tensor: Tensor) -> Tensor:
    return tensor.base if isinstance(tensor, Adapted) else tensor


def computed(name: str, shape: tuple[int, ...], values: Callable[[], NDArray[np.float32]]) -> Tensor:
    """For small tensors: every read computes the whole."""
    return _Computed(name, shape, "F32", 4 * math.prod(shape), values)


def _of_each_term(tensor: Tensor, rows_of: Callable[[Tensor], Tensor]) -> Tensor:
    """An adapter's terms stay apart when rows are taken."""
    if isinstance(tensor, Adapted):
        return adapted(_of_each_term(tensor.base, rows_of), _of_each_term(tensor.up, rows_of), tensor.down)
    if isinstance(tensor, Rescaled):
        return rescaled(_of_each_term(tensor.directions, rows_of), rows_of(tensor.lengths))
    return rows_of(tensor)


def part(tensor: Tensor, first: int, count: int) -> Tensor:
    """Some rows of a matrix or of a stack of them, or some values of a vector."""

    def rows_of(term: Tensor) -> Tensor:
        if len(term.shape) == 1:
            return computed(term.name, (count,), lambda: term.to_float32()[first : first + count])
        return _Rows(term.name, (count, term.shape[-1]), term.encoding, count * term.row_bytes, term, first)

    return _of_each_term(tensor, rows_of)


def indices(strides: Strides) -> NDArray[np.int64]:
    found = np.zeros(1, np.int64)
    for count, stride in strides:
        found = np.add.outer(found, stride * np.arange(count)).ravel()
    return found


def picked(tensor: Tensor, first: int, strides: Strides) -> Tensor:
    """As `part`, of rows that lie apart."""
    count = math.prod(count for count, _ in strides)

    def rows_of(term: Tensor) -> Tensor:
        if len(term.shape) == 1:
            return computed(term.name, (count,), lambda: term.to_float32()[first + indices(strides)])
        return _Picked(term.name, (count, term.shape[-1]), term.encoding, count * term.row_bytes, term, first, strides)

    return _of_each_term(tensor, rows_of)


def reordered(matrix: Tensor, strides: Strides) -> Tensor:
    """Its columns in that order. They stay where they are stored, and a product reorders its input."""
    return _Reordered(matrix.name, matrix.shape, matrix.encoding, matrix.nbytes, matrix, strides)


def transposed(matrix: Tensor) -> Tensor:
    """Only for encodings that store each value by itself."""
    if isinstance(matrix, Adapted):
        return adapted(transposed(matrix.base), transposed(matrix.down), transposed(matrix.up))
    if isinstance(matrix, _Transposed):
        return matrix.source
    return _Transposed(matrix.name, matrix.shape[::-1], matrix.encoding, matrix.nbytes, matrix)
