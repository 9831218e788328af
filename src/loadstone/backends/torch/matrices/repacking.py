"""Stored rows become packed ones, on the device and without loss."""

import torch
from torch import Tensor

from loadstone.backends.torch.matrices import blocks, grid_blocks, planes
from loadstone.backends.torch.matrices.fields import bit_fields, cut, spread, viewed
from loadstone.backends.torch.matrices.layout import FLOAT_TYPES, Layout, Parts
from loadstone.checkpoint.encodings import BLOCKS, GROUPED_SECTIONS

_READERS = blocks.READERS | grid_blocks.READERS


def repack(stored: Tensor, encoding: str, layout: Layout, rows: Tensor) -> None:
    """Both are matrices of bytes."""
    if encoding in GROUPED_SECTIONS:
        parts = _grouped(stored, encoding, layout)
    else:
        by_block = _READERS[encoding](stored.view(-1, BLOCKS[encoding].nbytes))
        parts = Parts(*(None if part is None else part.reshape(len(stored), -1) for part in by_block))

    def put(start: int, part: Tensor | None, bits: int = 8) -> None:
        if part is not None:
            packed = planes.pack(part.view(torch.uint8), bits)
            rows[:, start : start + packed.shape[1]] = packed

    rows.zero_()
    format, codes = layout.format, parts.codes
    if layout.padded_columns > layout.columns:
        codes = torch.nn.functional.pad(codes, (0, layout.padded_columns - layout.columns))
    for start, width in zip(layout.planes, format.planes, strict=True):
        put(start, (codes & (1 << width) - 1).to(torch.uint8), width)
        codes = codes >> width
    put(layout.signs, parts.signs, 1)
    put(layout.scales, parts.scales)
    put(layout.minimums, parts.minimums)
    put(layout.factors, parts.factors, format.factor_bits)
    put(layout.minimum_factors, parts.minimum_factors, format.factor_bits)
    put(layout.zeros, parts.zeros)


def _grouped(stored: Tensor, encoding: str, layout: Layout) -> Parts:
    format = layout.format
    stream, scales, zeros = cut(stored, *(layout.columns // format.group * size for size in GROUPED_SECTIONS[encoding]))
    scales = viewed(scales, FLOAT_TYPES[format.scale_type])
    if format.float8 == "F8_E4M3":  # The decoders take its NaN for a number, so the group's scale carries it.
        scales = scales.masked_fill((stream & 127 == 127).unflatten(1, (-1, format.group)).any(2), torch.nan)
    if format.bits == 3:
        low, middle, high = stream.int().unflatten(1, (-1, 3)).unbind(2)
        codes = bit_fields(low | middle << 8 | high << 16, 3, 8)
    else:
        codes = spread(stream, format.bits)
    return Parts(codes, scales, zeros=zeros if format.has_zeros else None)
