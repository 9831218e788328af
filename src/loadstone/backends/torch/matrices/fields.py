"""Reads the fields of stored blocks, which are the rows of a matrix of bytes."""

import torch
from torch import Tensor


def cut(blocks: Tensor, *sizes: int) -> tuple[Tensor, ...]:
    return tuple(blocks.split(sizes, 1))


def viewed(stored: Tensor, dtype: torch.dtype = torch.float16) -> Tensor:
    """By way of a copy, since a field need not be aligned."""
    return stored.clone(memory_format=torch.contiguous_format).view(dtype)


def spread(stored: Tensor, bits: int, abreast: int = 1) -> Tensor:
    """The lowest `bits` of `abreast` bytes, then their next, and so on to the following bytes."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=stored.device)
    return (stored.unflatten(1, (-1, 1, abreast)) >> shifts[:, None] & (1 << bits) - 1).flatten(1)


def bit_fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The lowest `count` fields of each word."""
    shifts = torch.arange(0, bits * count, bits, dtype=words.dtype, device=words.device)
    return (words[:, :, None] >> shifts & (1 << bits) - 1).flatten(1).to(torch.uint8)
