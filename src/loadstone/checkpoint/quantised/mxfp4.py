"""gpt-oss's experts: 4-bit floats in blocks of 32, each with a power of two. They are read as GGUF's MXFP4."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.messages import printable
from loadstone.checkpoint.quantised.options import Options
from loadstone.checkpoint.quantised.scheme import Misfit, Parts, Scheme, expect
from loadstone.checkpoint.tensor import Tensor

_BLOCK = BLOCKS["MXFP4"]
_CODE_BYTES = _BLOCK.values // 2
_LOW_HALVES = np.uint64(0x0F0F0F0F0F0F0F0F)


@dataclass(frozen=True)
class _Blocks(Tensor):
    codes: Tensor
    scales: Tensor

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        """A stored byte has two neighbours' codes. GGUF's has one from each half of the block."""
        count = self.scales.shape[-1]
        first, second = self.codes.stored_rows(start * count, stop * count).view("<u8").T
        blocks = np.empty((len(first), _BLOCK.nbytes), np.uint8)
        blocks[:, 0] = self.scales.stored_rows(start, stop).ravel()
        for place, shift in enumerate((0, 4), 1):
            paired = (first >> shift & _LOW_HALVES) | (second >> shift & _LOW_HALVES) << 4
            blocks[:, place::2] = paired.view(np.uint8).reshape(-1, _CODE_BYTES // 2)
        return blocks.reshape(stop - start, self.row_bytes)


def mxfp4(options: Options) -> Scheme:
    options.pass_over("modules_to_not_convert", "dequantize")

    def matrix(parts: Parts, part: str, codes: Tensor) -> Tensor | None:
        if not part.endswith("_blocks"):
            return None
        name = part.removesuffix("_blocks")
        if len(codes.shape) != 4 or codes.shape[-1] != _CODE_BYTES or 0 in codes.shape:
            raise Misfit(f"{printable(part)} has the shape {list(codes.shape)}, which is not that of experts' blocks")
        expect(codes, part, ["U8"], codes.shape)
        scales = expect(parts.optional(f"{name}_scales"), f"{printable(name)}_scales", ["U8"], codes.shape[:-1])
        shape = *scales.shape[:-1], scales.shape[-1] * _BLOCK.values
        return _Blocks(f"{parts.module}.{name}.weight", shape, "MXFP4", codes.nbytes + scales.nbytes, codes, scales)

    return Scheme(matrix)
