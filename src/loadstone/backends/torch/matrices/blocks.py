"""Takes apart the blocks of GGUF's types that have a code for each value."""

from collections.abc import Callable

import torch
from torch import Tensor

from loadstone.backends.torch.matrices.fields import cut, spread, viewed
from loadstone.backends.torch.matrices.layout import Parts


def _q4_0(blocks: Tensor) -> Parts:
    scale, codes = cut(blocks, 2, 16)
    return Parts(spread(codes, 4, 16), viewed(scale))


def _q4_1(blocks: Tensor) -> Parts:
    scale, minimum, codes = cut(blocks, 2, 2, 16)
    return Parts(spread(codes, 4, 16), viewed(scale), minimums=viewed(minimum))


def _q5_0(blocks: Tensor) -> Parts:
    scale, high, low = cut(blocks, 2, 4, 16)
    return Parts(spread(low, 4, 16) | spread(high, 1) << 4, viewed(scale))


def _q5_1(blocks: Tensor) -> Parts:
    scale, minimum, high, low = cut(blocks, 2, 2, 4, 16)
    return Parts(spread(low, 4, 16) | spread(high, 1) << 4, viewed(scale), minimums=viewed(minimum))


def _q8_0(blocks: Tensor) -> Parts:
    scale, codes = cut(blocks, 2, 32)
    return Parts(codes ^ 128, viewed(scale))


def _q2_k(blocks: Tensor) -> Parts:
    factors, codes, scale, minimum = cut(blocks, 16, 64, 2, 2)
    return Parts(spread(codes, 2, 32), viewed(scale), factors & 15, -viewed(minimum), factors >> 4)


def _q3_k(blocks: Tensor) -> Parts:
    high, low, low_factors, high_factors, scale = cut(blocks, 32, 64, 8, 4, 2)
    factors = spread(low_factors, 4, 8) | spread(high_factors, 2, 4) << 4
    return Parts(spread(low, 2, 32) | spread(high, 1, 32) << 2, viewed(scale), factors)


def _with_six_bit_factors(codes: Tensor, head: Tensor) -> Parts:
    scale, minimum, first, first_of_minimum, last = cut(head, 2, 2, 4, 4, 4)
    factors = torch.cat([first & 63, last & 15 | first >> 6 << 4], 1)
    minimum_factors = torch.cat([first_of_minimum & 63, last >> 4 | first_of_minimum >> 6 << 4], 1)
    return Parts(codes, viewed(scale), factors, -viewed(minimum), minimum_factors)


def _q4_k(blocks: Tensor) -> Parts:
    head, codes = cut(blocks, 16, 128)
    return _with_six_bit_factors(spread(codes, 4, 32), head)


def _q5_k(blocks: Tensor) -> Parts:
    head, high, low = cut(blocks, 16, 32, 128)
    return _with_six_bit_factors(spread(low, 4, 32) | spread(high, 1, 32) << 4, head)


def _q6_k(blocks: Tensor) -> Parts:
    low, high, factors, scale = cut(blocks, 128, 64, 16, 2)
    return Parts(spread(low, 4, 64) | spread(high, 2, 32) << 4, viewed(scale), factors ^ 128)


def _tq2_0(blocks: Tensor) -> Parts:
    codes, scale = cut(blocks, 64, 2)
    return Parts(spread(codes, 2, 32), viewed(scale))


def _iq4_xs(blocks: Tensor) -> Parts:
    scale, high_factors, low_factors, codes = cut(blocks, 2, 2, 4, 128)
    return Parts(spread(codes, 4, 16), viewed(scale), spread(low_factors, 4) | spread(high_factors, 2) << 4)


def _mxfp4(blocks: Tensor) -> Parts:
    """The table's levels are doubled, so the scale is half of the stored power of two."""
    stored, codes = cut(blocks, 1, 16)
    exponent = stored.to(torch.int16)
    halved = torch.where(exponent < 2, (exponent + 1) * 32, (exponent - 1) * 128)
    return Parts(spread(codes, 4, 16), halved.view(torch.bfloat16))


def _nvfp4(blocks: Tensor) -> Parts:
    """The scales are unsigned E4M3, halved as MXFP4's are, in which NaN counts as zero."""
    stored, codes = cut(blocks, 4, 32)
    bits = (stored & 127).masked_fill(stored == 127, 0).to(torch.int16) << 7
    return Parts(spread(codes, 4, 8), (bits.view(torch.float16).float() * 128).half())


READERS: dict[str, Callable[[Tensor], Parts]] = {
    "Q4_0": _q4_0,
    "Q4_1": _q4_1,
    "Q5_0": _q5_0,
    "Q5_1": _q5_1,
    "Q8_0": _q8_0,
    "Q2_K": _q2_k,
    "Q3_K": _q3_k,
    "Q4_K": _q4_k,
    "Q5_K": _q5_k,
    "Q6_K": _q6_k,
    "TQ2_0": _tq2_0,
    "IQ4_NL": _q4_0,
    "IQ4_XS": _iq4_xs,
    "MXFP4": _mxfp4,
    "NVFP4": _nvfp4,
}
