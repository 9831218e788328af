"""Which 16-bit type a checkpoint runs in, where the user has left that open and the card has both."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from loadstone.backends.torch.device import Device
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import unadapted


def suited_to(tensors: Iterable[Tensor], device: Device, asked: str) -> Device:
    """bfloat16 would round most weights of an F16 or F32 checkpoint to eight bits."""
    matrices = {unadapted(tensor) for tensor in tensors if len(tensor.shape) == 2}
    finer = sum(matrix.nbytes for matrix in matrices if matrix.encoding in ("F16", "F32"))
    if asked == "auto" and device.dtype == torch.bfloat16 and 2 * finer > sum(matrix.nbytes for matrix in matrices):
        return replace(device, dtype=torch.float16)
    return device
