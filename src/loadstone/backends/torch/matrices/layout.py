"""Where each part of a packed row lies."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import torch

from loadstone.backends.torch.matrices.formats import Format
from loadstone.checkpoint.encodings import SCALE_TYPES

RUN = 32
"""Columns that fill whole words of every plane. Rows are padded to whole runs."""

FLOAT_TYPES = {"F16": torch.float16, "BF16": torch.bfloat16, "F32": torch.float32}


class Parts(NamedTuple):
    """Some rows, taken apart. Each is a matrix with an entry for each column, group or block, as `Format` says."""

    codes: torch.Tensor
    scales: torch.Tensor
    factors: torch.Tensor | None = None
    minimums: torch.Tensor | None = None
    minimum_factors: torch.Tensor | None = None
    zeros: torch.Tensor | None = None
    signs: torch.Tensor | None = None


@dataclass(frozen=True)
class Layout:
    """Offsets are in bytes. A part that the format lacks takes none."""

    format: Format
    columns: int
    padded_columns: int
    planes: tuple[int, ...]
    signs: int
    scales: int
    minimums: int
    factors: int
    minimum_factors: int
    zeros: int
    row_bytes: int


@cache
def layout_of(format: Format, columns: int) -> Layout:
    padded, end = columns + -columns % RUN, 0

    def place(count: int, bits: int, alignment: int = 4) -> int:
        nonlocal end
        start = end + -end % alignment if bits else end
        end = start + count * bits // 8
        return start

    groups, blocks, scale_bits = padded // format.group, padded // format.block, 8 * SCALE_TYPES[format.scale_type]
    planes = tuple(place(padded // (format.grid_columns or 1), width) for width in format.planes)
    signs = place(padded, format.has_signs)
    scales, minimums = place(blocks, scale_bits), place(blocks, scale_bits * format.has_minimums)
    factors = place(groups, format.factor_bits)
    minimum_factors = place(groups, format.factor_bits * format.has_minimums)
    zeros = place(groups, 8 * format.has_zeros)
    # A GPU loads up to 16 bytes at once, and fetches sectors of 32.
    row_bytes = end + -end % (32 if end > 1024 else 16)
    return Layout(format, columns, padded, planes, signs, scales, minimums, factors, minimum_factors, zeros, row_bytes)
