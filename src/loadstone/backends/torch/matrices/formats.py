"""What each quantised encoding becomes: value = scale * factor * (level - zero) + minimum * its factor."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native.codebooks import codebook
from loadstone.checkpoint.encodings import GROUPED_TYPES

SIGNED_ZERO = 64
"""Above every size in a grid that has signs."""


@dataclass(frozen=True)
class Format:
    bits: int
    """Of a code, which is its level unless there is a table or a grid."""
    group: int
    """Columns to a factor and a zero."""
    block: int
    """Columns to a scale and a minimum."""
    zero: int = 0
    has_zeros: bool = False
    has_minimums: bool = False
    scale_type: str = "F16"
    factor_bits: int = 0
    factor_offset: float = 0.0
    factor_unit: float = 1.0
    """A factor is (what is stored + offset) * unit. A minimum's is as it is stored."""
    table: tuple[int, ...] = ()
    """The 16 levels, as the bytes of four words."""
    grid_columns: int = 0
    """How many levels a code looks up in the grid."""
    has_signs: bool = False
    float8: str = ""

    @property
    def planes(self) -> tuple[int, ...]:
        """The widths into which codes are cut, from their low bits up."""
        return tuple(width for width in (8, 4, 2, 1) if self.bits & width)

    @property
    def has_small_levels(self) -> bool:
        """Whether all are below 128."""
        return not any(word & 0x80808080 for word in self.table) and (self.bits < 8 or self.grid_columns > 0)


def _with_grid(bits: int, columns: int, group: int, unit: float) -> Format:
    odd_factors = Format(bits, group, 256, factor_bits=4, factor_offset=0.5, factor_unit=unit)
    return replace(odd_factors, zero=SIGNED_ZERO, grid_columns=columns, has_signs=True)


_FORMATS = {
    "Q4_0": Format(4, 32, 32, zero=8),
    "Q5_0": Format(5, 32, 32, zero=16),
    "Q8_0": Format(8, 32, 32, zero=128),
    "Q4_1": Format(4, 32, 32, has_minimums=True),
    "Q5_1": Format(5, 32, 32, has_minimums=True),
    "Q2_K": Format(2, 16, 256, has_minimums=True, factor_bits=4),
    "Q3_K": Format(3, 16, 256, zero=4, factor_bits=8, factor_offset=-32.0),
    "Q4_K": Format(4, 32, 256, has_minimums=True, factor_bits=8),
    "Q5_K": Format(5, 32, 256, has_minimums=True, factor_bits=8),
    "Q6_K": Format(6, 16, 256, zero=32, factor_bits=8, factor_offset=-128.0),
    "TQ1_0": Format(7, 256, 256, zero=1, grid_columns=4),
    "TQ2_0": Format(2, 256, 256, zero=1),
    "IQ1_S": replace(_with_grid(12, 8, 32, 0.25), zero=9, has_signs=False),
    "IQ1_M": replace(_with_grid(12, 8, 16, 0.25), zero=9, has_signs=False),
    "IQ2_XXS": _with_grid(8, 8, 32, 0.25),
    "IQ2_XS": _with_grid(9, 8, 16, 0.25),
    "IQ2_S": _with_grid(10, 8, 16, 0.25),
    "IQ3_XXS": _with_grid(8, 4, 32, 0.5),
    "IQ3_S": _with_grid(9, 4, 32, 2.0),
}
_WITH_TABLES = {
    "IQ4_NL": Format(4, 32, 32),
    "IQ4_XS": Format(4, 32, 256, factor_bits=8, factor_offset=-32.0),
    "MXFP4": Format(4, 32, 32, scale_type="BF16"),
    "NVFP4": Format(4, 16, 16),
}


@cache
def format_of(encoding: str) -> Format | None:
    """None if it is not quantised."""
    if encoding in _WITH_TABLES:
        levels = codebook(encoding).astype(int)
        table = tuple((levels - levels.min()).astype(np.uint8).view(np.int32).tolist())
        return replace(_WITH_TABLES[encoding], zero=-int(levels.min()), table=table)
    if encoding not in GROUPED_TYPES:
        return _FORMATS.get(encoding)
    (code, _, scale_type), group = encoding.rsplit("_", 2), GROUPED_TYPES[encoding].values
    if code.startswith("INT"):
        return Format(int(code.removeprefix("INT")), group, group, has_zeros=True, scale_type=scale_type)
    return Format(8, group, group, scale_type=scale_type, float8=code)


def levels_of(encoding: str) -> NDArray[np.uint8] | None:
    """Its table or its grid, with a row for each code."""
    format = format_of(encoding)
    if format and format.table:
        return np.array(format.table, np.int32).view(np.uint8).reshape(-1, 1)
    if not format or not format.grid_columns:
        return None
    if encoding == "TQ1_0":
        return (np.arange(81)[:, None] // 3 ** np.arange(4) % 3).astype(np.uint8)
    grid = codebook(encoding).reshape(-1, format.grid_columns)
    return (grid if format.has_signs else grid + format.zero).astype(np.uint8)
