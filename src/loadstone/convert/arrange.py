"""The reverse of binding: puts a model's weights together into the tensors of one layout. Nothing is read yet."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint import Layout, Tensor
from loadstone.checkpoint.views import computed, indices
from loadstone.convert.reworking import scaled, with_columns_stored, with_matrices_transposed
from loadstone.model.spec import Source, Weight

_Number = TypeVar("_Number", bound=np.generic)
_Parts = tuple[tuple[Source, Tensor], ...]


def arranged(values: Mapping[Weight, Tensor], layout: Layout) -> dict[str, Tensor]:
    """Each tensor of that layout, by name. `values` must have every part of a fused or stacked one."""
    parts: dict[str, list[Weight]] = {}
    for weight in values:
        parts.setdefault(weight.source(layout).name, []).append(weight)
    return {name: _whole(name, weights, values, layout) for name, weights in parts.items()}


def _whole(name: str, weights: list[Weight], values: Mapping[Weight, Tensor], layout: Layout) -> Tensor:
    parts = tuple((weight.source(layout), values[weight]) for weight in weights)
    source, own_shape = parts[0][0], weights[0].shape
    shape = source.whole or own_shape
    if 1 in (len(shape), len(own_shape)) and source != Source(name):
        return computed(name, shape, lambda: _small(parts, math.prod(shape)))
    parts = tuple((place, with_columns_stored(tensor, place.column_strides)) for place, tensor in parts)
    if len({tensor.encoding for _, tensor in parts}) > 1:
        parts = tuple((place, scaled(tensor, 1)) for place, tensor in parts)
    first = parts[0][1]
    whole = _Joined(name, shape, first.encoding, math.prod(shape[:-1]) * first.row_bytes, parts)
    return with_matrices_transposed(whole) if source.transposed else whole


def _places(source: Source, count: int) -> NDArray[np.int64]:
    return source.first_row + indices(source.row_strides or ((count, 1),))


def _small(parts: _Parts, size: int) -> NDArray[np.float32]:
    """Where the weights or their tensor are vectors, places are counted in values."""
    stored = np.zeros(size, np.float32)
    for source, tensor in parts:
        values = (tensor.to_float32().ravel() - source.plus) / source.times
        with np.errstate(divide="ignore"):  # A rate of 0 comes back from minus infinity.
            stored[_places(source, len(values))] = np.log(values) if source.is_logarithm else values
    return stored


@dataclass(frozen=True)
class _Joined(Tensor):
    """The rows of each part, where its source puts them."""

    parts: _Parts

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return self._filled(np.zeros((stop - start, self.row_bytes), np.uint8), start, lambda part: part.stored_rows)

    def float_rows(self, start: int, stop: int) -> NDArray[np.float32]:
        return self._filled(np.zeros((stop - start, self.shape[-1]), np.float32), start, lambda part: part.float_rows)

    def _filled(
        self, rows: NDArray[_Number], start: int, reader: Callable[[Tensor], Callable[[int, int], NDArray[_Number]]]
    ) -> NDArray[_Number]:
        for source, part in self.parts:
            reach = sum((count - 1) * stride for count, stride in source.row_strides or ((part.rows, 1),))
            if not start - reach <= source.first_row < start + len(rows):
                continue
            places = _places(source, part.rows) - start
            if len(own := np.flatnonzero((places >= 0) & (places < len(rows)))):
                rows[places[own]] = reader(part)(int(own[0]), int(own[-1]) + 1)[own - own[0]]
        return rows
