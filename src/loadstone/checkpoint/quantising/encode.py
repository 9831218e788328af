"""Floats into the bytes of a tensor type."""

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.messages import printable
from loadstone.checkpoint.tensor import Tensor


class OutOfRange(Exception):
    def __init__(self, tensor: Tensor, value: float, encoding: str) -> None:
        super().__init__(tensor.name)
        self._name, self._value, self._encoding = printable(tensor.name), value, encoding

    def explained(self, if_too_large: str) -> tuple[str, str]:
        """The cause and the fix."""
        if np.isfinite(self._value):
            return (
                f"{self._name} has a value of size {self._value:.3g}, which {self._encoding} cannot hold.",
                if_too_large,
            )
        return (
            f"The values for {self._name} include NaN or infinity, so the model is damaged.",
            "`loadstone check --deep` lists every such tensor. Download the model again, or use an earlier save.",
        )


def encoded_rows(tensor: Tensor, start: int, stop: int, encoding: str) -> NDArray[np.uint8]:
    with np.errstate(all="ignore"):  # Damaged values are reported below.
        values = tensor.float_rows(start, stop)
    largest = float(np.maximum(values.max(), -values.min()))
    if not largest <= largest_value(encoding):
        raise OutOfRange(tensor, largest, encoding)
    return encode(values, encoding)


def largest_value(encoding: str) -> float:
    """Quantised types have 16-bit scales, so they are held to float16's range."""
    return {"F32": float(np.finfo(np.float32).max), "BF16": float.fromhex("0x1.fep127")}.get(encoding, 65504.0)


def encode(rows: NDArray[np.float32], encoding: str) -> NDArray[np.uint8]:
    """The stored rows of a matrix whose values are within `largest_value`."""
    rows = np.ascontiguousarray(rows, np.float32)
    if encoding == "F32":
        return rows.view(np.uint8)
    if encoding == "F16":
        return rows.astype("<f2").view(np.uint8)
    if encoding == "BF16":  # The upper half of a float32, rounded to even.
        bits = rows.view(np.uint32)
        return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").view(np.uint8)
    from loadstone.checkpoint.quantising._quantise import quantise  # Most runs need none of it.

    block = BLOCKS[encoding]
    stored = np.empty((len(rows), rows.shape[1] // block.values * block.nbytes), np.uint8)
    quantise(encoding, rows, stored)
    return stored
