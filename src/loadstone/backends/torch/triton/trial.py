"""The smallest kernel that shows Triton's compilers, its launcher and the driver working together."""

import torch
import triton
import triton.language as tl

_SIZE = 32


@triton.jit
def _count(out, size: tl.constexpr):
    offsets = tl.arange(0, size)
    tl.store(out + offsets, offsets + 1)


def run_trial(place: torch.device) -> None:
    out = torch.zeros(_SIZE, dtype=torch.int32, device=place)
    _count[(1,)](out, _SIZE)
    if out.tolist() != list(range(1, _SIZE + 1)):
        raise RuntimeError("its result is wrong")
