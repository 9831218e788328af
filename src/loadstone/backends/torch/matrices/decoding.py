"""Packed rows become floats, in plain torch. Each pass over all the weights counts, so bytes are handled in fours."""

import torch
from torch import Tensor

from loadstone.backends.torch.matrices.layout import FLOAT_TYPES, Layout
from loadstone.backends.torch.matrices.planes import unpack


def decode(rows: Tensor, layout: Layout, levels: Tensor | None, dtype: torch.dtype) -> Tensor:
    """Each value is computed in float32 and rounded once."""
    format = layout.format
    groups = layout.padded_columns // format.group
    by_group = _levels(rows, layout, levels).unflatten(1, (groups, format.group))
    values = torch.empty(by_group.shape, dtype=dtype, device=rows.device)
    scales = _per_group(rows, layout, layout.scales, layout.factors, format.factor_offset, format.factor_unit)
    zeros = unpack(rows, layout.zeros, groups, 8)[:, :, None].float() if format.has_zeros else format.zero
    if format.float8:
        torch.mul(by_group, scales * 256 if format.float8 == "F8_E4M3" else scales, out=values)
    elif format.has_minimums:
        torch.addcmul(_per_group(rows, layout, layout.minimums, layout.minimum_factors), by_group, scales, out=values)
    elif format.scale_type == "F32":  # Only a shorter scale times a level is exact.
        torch.mul(by_group - zeros, scales, out=values)
    else:
        torch.addcmul(scales * -zeros, by_group, scales, out=values)
    return values.flatten(1)[:, : layout.columns]


def _levels(rows: Tensor, layout: Layout, levels: Tensor | None) -> Tensor:
    format, codes = layout.format, _codes(rows, layout)
    if format.float8:  # As the upper bits of a float16, which makes an E4M3 256 times too small.
        wide = codes.view(torch.int8).to(torch.int16)
        return (wide.mul_(128).bitwise_and_(~0x4000) if format.float8 == "F8_E4M3" else wide.mul_(256)).view(torch.half)
    if levels is None:
        return codes
    found = levels.index_select(0, codes.int().flatten()).view(len(rows), layout.padded_columns // levels.itemsize)
    found = found.view(torch.uint8)
    if not format.has_signs:
        return found
    minuses = unpack(rows, layout.signs, layout.padded_columns, 1)
    return found.sub_(minuses.mul_(found), alpha=2).add_(format.zero)


def _codes(rows: Tensor, layout: Layout) -> Tensor:
    format = layout.format
    count, codes, shift = layout.padded_columns // (format.grid_columns or 1), None, 0
    for start, width in zip(layout.planes, format.planes, strict=True):
        plane = unpack(rows, start, count, width)
        if codes is None:
            codes = plane.int() if format.bits > 8 else plane
        else:
            codes.add_(plane, alpha=1 << shift)
        shift += width
    return codes


def _per_group(
    rows: Tensor, layout: Layout, start: int, factors_start: int, offset: float = 0, unit: float = 1
) -> Tensor:
    """A block's scale or minimum, times the factors of its groups."""
    format = layout.format
    kind, blocks = FLOAT_TYPES[format.scale_type], layout.padded_columns // format.block
    of_blocks = rows[:, start : start + blocks * kind.itemsize].view(kind).float()[:, :, None]
    if not format.factor_bits:
        return of_blocks
    factors = unpack(rows, factors_start, layout.padded_columns // format.group, format.factor_bits)
    factors = factors.unflatten(1, (blocks, format.block // format.group))
    scaled = (factors + offset if offset else factors) * (of_blocks if unit == 1 else of_blocks * unit)
    return scaled.flatten(1)[:, :, None]
