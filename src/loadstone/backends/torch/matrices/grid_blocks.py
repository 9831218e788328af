"""Takes apart the blocks of GGUF's types in which a code stands for several values."""

from collections.abc import Callable

import torch
from torch import Tensor

from loadstone.backends.torch.matrices.fields import bit_fields, cut, spread, viewed
from loadstone.backends.torch.matrices.layout import Parts


def _codes(low: Tensor, high: Tensor) -> Tensor:
    return low.to(torch.int16) | high.to(torch.int16) << 8


def _signs(sevens: Tensor) -> Tensor:
    """The eighth sign makes the count of minuses even."""
    parity = sevens ^ sevens >> 4
    parity ^= parity >> 2
    parity ^= parity >> 1
    return spread(sevens | parity << 7, 1)


def _with_signs_and_factors(codes: Tensor, scale: Tensor, stored: Tensor) -> Parts:
    words = viewed(stored, torch.int32).flatten(1)
    return Parts(codes, viewed(scale), (words >> 28 & 15).to(torch.uint8), signs=_signs(bit_fields(words, 7, 4)))


def _iq2_xxs(blocks: Tensor) -> Parts:
    scale, rest = cut(blocks, 2, 64)
    codes, words = rest.unflatten(1, (8, 2, 4)).unbind(2)
    return _with_signs_and_factors(codes.flatten(1), scale, words)


def _iq3_xxs(blocks: Tensor) -> Parts:
    scale, codes, words = cut(blocks, 2, 64, 32)
    return _with_signs_and_factors(codes, scale, words)


def _iq2_xs(blocks: Tensor) -> Parts:
    scale, pairs, factors = cut(blocks, 2, 64, 8)
    low, high = pairs[:, 0::2], pairs[:, 1::2]
    return Parts(_codes(low, high & 1), viewed(scale), spread(factors, 4), signs=_signs(high >> 1))


def _iq2_s(blocks: Tensor) -> Parts:
    scale, low, signs, high, factors = cut(blocks, 2, 32, 32, 8, 8)
    return Parts(_codes(low, spread(high, 2)), viewed(scale), spread(factors, 4), signs=spread(signs, 1))


def _iq3_s(blocks: Tensor) -> Parts:
    scale, low, high, signs, factors = cut(blocks, 2, 64, 8, 32, 4)
    return Parts(_codes(low, spread(high, 1)), viewed(scale), spread(factors, 4), signs=spread(signs, 1))


def _iq1_s(blocks: Tensor) -> Parts:
    """The grid's second half is its first, shifted down instead of up."""
    scale, low, pairs = cut(blocks, 2, 32, 16)
    top = pairs[:, 1::2]
    high = bit_fields(viewed(pairs, torch.int16), 3, 4).unflatten(1, (8, 4)) | (top >> 7 << 3)[:, :, None]
    return Parts(_codes(low, high.flatten(1)), viewed(scale), top >> 4 & 7)


def _iq1_m(blocks: Tensor) -> Parts:
    low, high, pairs = cut(blocks, 32, 16, 8)
    scale = pairs[:, 1::4] >> 4 | pairs[:, 3::4] & 0xF0
    return Parts(_codes(low, spread(high, 4)), viewed(scale), bit_fields(viewed(pairs, torch.int16), 3, 4))


def _tq1_0(blocks: Tensor) -> Parts:
    """A byte is a fraction whose digits in base three are codes. Four neighbours become one code of a grid."""
    first, second, third, scale = cut(blocks, 32, 16, 4, 2)
    shifted = [part * 3**digit for part, digits in ((first, 5), (second, 5), (third, 4)) for digit in range(digits)]
    digits = torch.cat(shifted, 1).to(torch.int16) * 3 >> 8
    return Parts(sum(digits[:, place::4] * 3**place for place in range(4)), viewed(scale))


READERS: dict[str, Callable[[Tensor], Parts]] = {
    "IQ1_S": _iq1_s,
    "IQ1_M": _iq1_m,
    "IQ2_XXS": _iq2_xxs,
    "IQ2_XS": _iq2_xs,
    "IQ2_S": _iq2_s,
    "IQ3_XXS": _iq3_xxs,
    "IQ3_S": _iq3_s,
    "TQ1_0": _tq1_0,
}
