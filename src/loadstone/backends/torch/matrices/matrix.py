"""A matrix on its device."""

from dataclasses import dataclass

import torch
from torch import Tensor

from loadstone.backends.torch.matrices.decoding import decode
from loadstone.backends.torch.matrices.layout import Layout

CHUNK_VALUES = 1 << 25
"""The most weights that are unpacked at a time."""


@dataclass(frozen=True, eq=False)
class Matrix:
    data: Tensor
    """A row for each row: floats, or bytes if there is a layout."""
    dtype: torch.dtype
    """In which it is multiplied."""
    layout: Layout | None = None
    levels: Tensor | None = None
    """The format's table or grid, with all of a code's levels in one number. Matrices share it."""
    order: Tensor | None = None
    """For each column of `data`, the one that it stands for. In a stack of experts, a row of these for each."""

    @property
    def rows(self) -> int:
        return int(self.data.shape[0])

    @property
    def columns(self) -> int:
        return self.layout.columns if self.layout else int(self.data.shape[1])

    @property
    def nbytes(self) -> int:
        return int(self.data.nbytes + (0 if self.order is None else self.order.nbytes))

    def values(self, rows: Tensor, dtype: torch.dtype) -> Tensor:
        """Of some rows of `data`, with the columns as they are stored."""
        return decode(rows, self.layout, self.levels, dtype) if self.layout else rows.to(dtype)


def chunks(rows: int, values_per_row: int) -> list[slice]:
    """They start at multiples of 64 rows if they can, since cuBLAS is slower on results that are not aligned."""
    most = max(1, CHUNK_VALUES // max(1, values_per_row))
    step = most // 64 * 64 or most
    return [slice(first, min(rows, first + step)) for first in range(0, rows, step)]
