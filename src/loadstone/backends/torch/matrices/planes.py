"""Numbers of 1, 2, 4 or 8 bits in 32-bit words.

A word holds consecutive numbers, dealt to its four bytes in turn. So one shift and one mask give four neighbours.
"""

import torch
from torch import Tensor


def pack(numbers: Tensor, bits: int) -> Tensor:
    """Rows of bytes in, and out."""
    if bits == 8:
        return numbers
    fields = numbers.reshape(len(numbers), -1, 8 // bits, 4)
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=numbers.device)
    return (fields << shifts[:, None]).sum(2, dtype=torch.uint8).flatten(1)


def unpack(rows: Tensor, start: int, count: int, bits: int) -> Tensor:
    """A byte for each of `count` numbers, whose plane begins at byte `start` of the rows."""
    plane = rows[:, start : start + count * bits // 8]
    if bits == 8:
        return plane
    shifts = torch.arange(0, 8, bits, dtype=torch.int32, device=rows.device)
    fours = plane.view(torch.int32)[:, :, None] >> shifts
    return fours.bitwise_and_(0x01010101 * ((1 << bits) - 1)).flatten(1).view(torch.uint8)
