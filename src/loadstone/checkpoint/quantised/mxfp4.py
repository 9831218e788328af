"""gpt-oss's experts: 4-bit floats in blocks of 32, each with a power of two. They are read as GGUF's MXFP4."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.messages import printable
from loadstone.checkpoint.quantised.options import Options
from loadstone.checkpoint.quantised.scheme import Misfit, Parts, Scheme, expect
from loadstone.checkpoint.tensor import Tensor
from loadstone.checkpoint.views import Recoded

_BLOCK = BLOCKS["MXFP4"]
_CODE_BYTES = _BLOCK.values // 2
_GGUF_BLOCK = np.dtype([("scale", "u1"), ("codes", f"V{_CODE_BYTES}")])
_BLOCKS_AT_ONCE = 8192  # Their temporaries stay in the processor's cache.


@dataclass(frozen=True)
class _Blocks(Recoded):
    codes: Tensor
    scales: Tensor

    def recoded_rows(self, start: int, stop: int, chosen: NDArray[np.int64] | slice) -> NDArray[np.uint8]:
        count = self.scales.shape[-1]
        scales = self.scales.stored_rows(start, stop)[chosen].ravel()
        codes = self.codes.stored_rows(start * count, stop * count).reshape(-1, count * _CODE_BYTES)[chosen]
        halves, blocks = codes.view("<u8").reshape(-1, 2), np.empty(len(scales), _GGUF_BLOCK)
        blocks["scale"] = scales
        for first in range(0, len(blocks), _BLOCKS_AT_ONCE):
            low, high = map(_a_byte_for_each_code, halves[first : first + _BLOCKS_AT_ONCE].T)
            # A stored byte has two neighbours' codes. GGUF's has one from each half of the block.
            blocks["codes"][first : first + _BLOCKS_AT_ONCE] = (low | high << 4).view(_GGUF_BLOCK["codes"])
        return blocks.view(np.uint8).reshape(-1, self.row_bytes)


def _a_byte_for_each_code(halves: NDArray[np.uint64]) -> NDArray[np.uint16]:
    pairs = np.ascontiguousarray(halves).view(np.uint8).astype("<u2")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs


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
