"""Weights in memory: matrices repacked into panels of their stored width, vectors as 32-bit floats."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native import _kernels
from loadstone.backends.native.machine import Machine
from loadstone.backends.native.memory import reserve
from loadstone.checkpoint import StoredTensor
from loadstone.model.spec import Weight
from loadstone.progress import Progress, no_progress

_BLOCKS = {name: (columns, size) for name, columns, size in _kernels.ENCODINGS}
ENCODINGS = tuple(_BLOCKS)

# How much of the file is mapped at a time, and so how much of the model is ever in memory twice.
_CHUNK_BYTES = 16 << 20


def weight_bytes(tensors: Mapping[Weight, StoredTensor]) -> int:
    return sum(_panel_bytes(t) if len(t.shape) == 2 else 4 * t.shape[0] for t in tensors.values())


def _panel_bytes(tensor: StoredTensor) -> int:
    panels = -(-tensor.rows // _kernels.PANEL_ROWS)
    return panels * _kernels.PANEL_ROWS * tensor.row_bytes


class Weights:
    def __init__(
        self, tensors: Mapping[Weight, StoredTensor], machine: Machine, progress: Progress = no_progress
    ) -> None:
        self.matrices: dict[Weight, _kernels.Matrix] = {}
        self.vectors: dict[Weight, NDArray[np.float32]] = {}
        # One reservation, since only whole 2 MB runs get huge pages.
        self._panels = free = reserve(sum(_panel_bytes(t) for t in tensors.values() if len(t.shape) == 2))

        done, total = 0, sum(tensor.nbytes for tensor in tensors.values())
        for weight, tensor in tensors.items():
            _require_layout(weight, tensor)
            if len(weight.shape) == 1:
                self.vectors[weight] = tensor.to_float32()
            else:
                panels, free = np.split(free, [_panel_bytes(tensor)])
                self.matrices[weight] = _repack(tensor, panels, machine)
            done += tensor.nbytes
            progress("Loading", done, total)


def _require_layout(weight: Weight, tensor: StoredTensor) -> None:
    columns, size = _BLOCKS[tensor.encoding]
    blocks, rest = divmod(weight.shape[-1], columns)
    if tensor.shape != weight.shape or len(weight.shape) > 2 or rest or tensor.nbytes != tensor.rows * blocks * size:
        raise ValueError(f"{tensor} does not hold a {tensor.encoding} tensor of shape {weight.shape}")


def _repack(tensor: StoredTensor, panels: NDArray[np.uint8], machine: Machine) -> _kernels.Matrix:
    rows, columns = tensor.shape
    matrix = _kernels.Matrix(panels, ENCODINGS.index(tensor.encoding), rows, columns)
    chunk = _kernels.PANEL_ROWS * max(machine.threads, _CHUNK_BYTES // (_kernels.PANEL_ROWS * tensor.row_bytes))
    for first in range(0, rows, chunk):
        machine.native.fill(matrix, first, tensor.stored_rows(first, min(rows, first + chunk)))
    return matrix
