"""Copies to and from a GPU that do not wait for it. On other devices they are ordinary copies."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from loadstone.backends.torch.device import Device

Arrays = dict[str, NDArray[Any]]


def upload(arrays: Mapping[str, NDArray[Any]], device: Device) -> dict[str, Tensor]:
    """In one copy. Each is int32 or float32. torch reuses no pinned memory before the copy from it has run."""
    sizes = [array.size for array in arrays.values()]
    staged = torch.empty(sum(sizes), dtype=torch.int32, pin_memory=device.is_gpu)
    np.concatenate([array.reshape(-1).view(np.int32) for array in arrays.values()], out=staged.numpy())
    parts = staged.to(device.place, non_blocking=device.is_gpu).split(sizes)
    return {
        name: (part.view(torch.float32) if array.dtype == np.float32 else part).view(array.shape)
        for (name, array), part in zip(arrays.items(), parts, strict=True)
    }


class Download:
    def __init__(self, tensors: Mapping[str, Tensor], device: Device) -> None:
        self._copies = {name: tensor.to("cpu", non_blocking=device.is_gpu) for name, tensor in tensors.items()}
        self._arrival = torch.cuda.current_stream(device.place).record_event() if device.is_gpu else None

    def wait(self) -> Arrays:
        """Only for these, and not for work that was enqueued after them."""
        if self._arrival is not None:
            self._arrival.synchronize()
        return {name: copy.numpy() for name, copy in self._copies.items()}
