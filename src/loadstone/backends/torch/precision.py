"""Which 16-bit type a checkpoint runs in, where the user has left that open and the card has both."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from loadstone.backends.precision import prefers_float16
from loadstone.backends.torch.device import Device
from loadstone.checkpoint import Tensor


def suited_to(tensors: Iterable[Tensor], device: Device, asked: str) -> Device:
    if device.dtype == torch.bfloat16 and prefers_float16(tensors, asked):
        return replace(device, dtype=torch.float16)
    return device
