"""Decodes packed rows in registers. Each thread takes whole runs of 32 columns, and no value leaves its thread.

`rows` points at rows' first bytes and `runs` numbers runs that they have. The two broadcast to a 2-d tile, and nothing
is masked. Tiles are built by joins, which Triton keeps within a thread, where it would spread an `arange` over several.
A loop lists its runs along one axis, since Triton 3.6 deals out threads by the first of two, and 3.7 by the last.
"""

import torch
import triton
import triton.language as tl

_HAS_PTX = tl.constexpr(torch.version.hip is None and not triton.knobs.runtime.interpret)


@triton.jit
def values(words, group_terms, LAYOUT: tl.constexpr, EXACT: tl.constexpr):
    """[rows, columns] as float32, from `fetch` and `terms`. Unless exact, they are good for rounding to 16 bits."""
    raised = levels(words, LAYOUT)
    scales, zeros, minimums = group_terms
    if EXACT:
        result = (raised - zeros[:, :, :, None]) * scales[:, :, :, None] + minimums[:, :, :, None]
    else:
        result = raised * scales[:, :, :, None] + (minimums - zeros * scales)[:, :, :, None]
    return result.reshape(raised.shape[0], raised.shape[1] * 32)


@triton.jit
def fetch(rows, runs, grid, LAYOUT: tl.constexpr):
    """The words that `levels` needs. Loading them apart lets a loop ask for them a turn early."""
    FORMAT: tl.constexpr = LAYOUT.format
    if FORMAT.grid_columns:
        first = _from_grid(rows, runs, grid.to(tl.pointer_type(tl.int32)), LAYOUT)
    else:
        first = _words(rows + LAYOUT.planes[0], runs, FORMAT.planes[0])
    if FORMAT.has_signs:
        words = first, _words(rows + LAYOUT.signs, runs, 1)
    elif FORMAT.grid_columns == 0 and len(FORMAT.planes) > 1:
        words = first, _words(rows + LAYOUT.planes[1], runs, FORMAT.planes[1])
    else:
        words = (first,)  # type: ignore[assignment]
    return words


@triton.jit
def levels(words, LAYOUT: tl.constexpr):
    """[*tile, groups, columns] as float32, raised by as much as `terms` raises the zeros."""
    FORMAT: tl.constexpr = LAYOUT.format  # Triton 3.6 cannot pass it to a function without this.
    fours = _fours(words[0])
    if FORMAT.has_signs:
        fours += FORMAT.zero * 0x01010101 - 2 * (fours & _fours(words[1]) * 255)
    elif len(words) > 1:
        fours |= _fours(words[1]) << FORMAT.planes[0]
    if len(FORMAT.table) > 0:
        fours = _from_table(fours, FORMAT)
    even = tl.interleave(_float(fours, 0, FORMAT), _float(fours, 2, FORMAT))
    odd = tl.interleave(_float(fours, 1, FORMAT), _float(fours, 3, FORMAT))
    GROUPS: tl.constexpr = 2 if FORMAT.group == 16 else 1
    return tl.interleave(even, odd).reshape(fours.shape[0], fours.shape[1], GROUPS, 32 // GROUPS)


@triton.jit
def terms(rows, runs, LAYOUT: tl.constexpr):
    """Scales, zeros and minimums, each [*tile, groups] as float32."""
    if LAYOUT.format.group == 16:
        scale, zero, minimum = _of_group(rows, 2 * runs, LAYOUT)
        next_scale, next_zero, next_minimum = _of_group(rows, 2 * runs + 1, LAYOUT)
        result = tl.join(scale, next_scale), tl.join(zero, next_zero), tl.join(minimum, next_minimum)
    else:
        scale, zero, minimum = _of_group(rows, runs // (LAYOUT.format.group // 32), LAYOUT)
        result = _alone(scale), _alone(zero), _alone(minimum)
    return result


@triton.jit
def concatenated(first, second):
    """Along the last of three axes."""
    return tl.join(first, second).permute(0, 1, 3, 2).reshape(first.shape[0], first.shape[1], 2 * first.shape[2])


@triton.jit
def _alone(tile):
    return tile.reshape(tile.shape[0], tile.shape[1], 1)


@triton.jit
def _of_group(rows, group, LAYOUT: tl.constexpr):
    FORMAT: tl.constexpr = LAYOUT.format
    block = group // (FORMAT.block // FORMAT.group)
    scale = _scale(rows + LAYOUT.scales, block, FORMAT)
    if FORMAT.factor_bits:
        factor = _number(rows + LAYOUT.factors, group, FORMAT.factor_bits).to(tl.float32)
        if FORMAT.factor_offset != 0:
            factor = (factor + FORMAT.factor_offset) * FORMAT.factor_unit
        scale *= factor
    if FORMAT.float8 == "F8_E4M3":
        scale *= 256.0
    zero = tl.full(scale.shape, FORMAT.zero + 128 * FORMAT.has_small_levels, tl.float32)
    if FORMAT.has_zeros:
        zero += _number(rows + LAYOUT.zeros, group, 8).to(tl.float32)
    minimum = tl.zeros(scale.shape, tl.float32)
    if FORMAT.has_minimums:
        minimum = _scale(rows + LAYOUT.minimums, block, FORMAT)
        if FORMAT.factor_bits:
            minimum *= _number(rows + LAYOUT.minimum_factors, group, FORMAT.factor_bits).to(tl.float32)
    return scale, zero, minimum


@triton.jit
def _scale(section, index, FORMAT: tl.constexpr):
    if FORMAT.scale_type == "BF16":
        upper = tl.load(section.to(tl.pointer_type(tl.uint16)) + index).to(tl.uint32)
        scale = (upper << 16).to(tl.float32, bitcast=True)
    else:
        KIND: tl.constexpr = tl.float16 if FORMAT.scale_type == "F16" else tl.float32
        scale = tl.load(section.to(tl.pointer_type(KIND)) + index).to(tl.float32)
    return scale


@triton.jit
def _number(plane, index, BITS: tl.constexpr):
    """One number of a plane."""
    if BITS == 8:
        number = tl.load(plane + index).to(tl.int32)
    else:
        four = index >> 2
        byte = tl.load(plane + (four // (8 // BITS) * 4 + (index & 3))).to(tl.int32)
        number = byte >> four % (8 // BITS) * BITS & (1 << BITS) - 1
    return number


@triton.jit
def _words(plane, runs, BITS: tl.constexpr):
    """[*tile, BITS]"""
    first = plane.to(tl.pointer_type(tl.int32)) + runs * BITS
    if BITS == 1:
        words = _alone(tl.load(first))
    else:
        pointers = first[:, :, None] + tl.arange(0, 2 if BITS == 2 else 4)[None, None, :]
        words = tl.load(pointers)
        if BITS == 8:
            words = concatenated(words, tl.load(pointers + 4))
    return words


@triton.jit
def _fours(words):
    """[*tile, 8] words, each with a byte for each of four columns."""
    BITS: tl.constexpr = words.shape[2]
    if BITS < 8:
        for step in tl.static_range(3):
            if BITS << step <= 4:
                words = tl.interleave(words, words >> (4 >> step))
        words &= 0x01010101 * (2**BITS - 1)
    return words


@triton.jit
def _from_grid(rows, runs, grid, LAYOUT: tl.constexpr):
    even = tl.interleave(_two_from_grid(rows, runs, grid, 0, LAYOUT), _two_from_grid(rows, runs, grid, 2, LAYOUT))
    odd = tl.interleave(_two_from_grid(rows, runs, grid, 1, LAYOUT), _two_from_grid(rows, runs, grid, 3, LAYOUT))
    return tl.interleave(even, odd)


@triton.jit
def _two_from_grid(rows, runs, grid, FOUR: tl.constexpr, LAYOUT: tl.constexpr):
    """From each half of the run."""
    return tl.join(_grid_word(rows, runs, grid, FOUR, LAYOUT), _grid_word(rows, runs, grid, FOUR + 4, LAYOUT))


@triton.jit
def _grid_word(rows, runs, grid, FOUR: tl.constexpr, LAYOUT: tl.constexpr):
    WIDTHS: tl.constexpr = LAYOUT.format.planes
    WORDS: tl.constexpr = LAYOUT.format.grid_columns // 4
    index, code = runs * (8 // WORDS) + FOUR // WORDS, 0
    for plane in tl.static_range(len(WIDTHS) - 1, -1, -1):
        code = code << WIDTHS[plane] | _number(rows + LAYOUT.planes[plane], index, WIDTHS[plane])
    return tl.load(grid + (code * WORDS + FOUR % WORDS))


@triton.jit
def _from_table(fours, FORMAT: tl.constexpr):
    pairs = fours | fours >> 4
    codes = _pick(pairs, 0, 0x0020)
    low = _pick(FORMAT.table[0], FORMAT.table[1], codes & 0x7777)
    high = _pick(FORMAT.table[2], FORMAT.table[3], codes & 0x7777)
    return _pick(low, high, codes >> 1 & 0x4444 | 0x3210)


@triton.jit
def _float(fours, BYTE: tl.constexpr, FORMAT: tl.constexpr):
    """A byte is put among a float's bits, since a GPU converts integers at an eighth of the rate."""
    if FORMAT.float8 != "":
        halves = _pick(fours, 0, 0x1404 if BYTE < 2 else 0x3424)
        if FORMAT.float8 == "F8_E4M3":  # Which comes out 256 times too small.
            halves = halves & -0x7FFF8000 | halves >> 1 & 0x3F803F80
        result = (halves >> BYTE % 2 * 16).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif FORMAT.has_small_levels:  # 128 + the byte
        result = _pick(0x43000000, fours, 0x3400 | BYTE << 8).to(tl.float32, bitcast=True)
    else:
        result = _pick(0x4B000000, fours, 0x3004 | BYTE).to(tl.float32, bitcast=True) - 8388608.0
    return result


@triton.jit
def _pick(low, high, choices):
    """Four of the eight bytes in two words. Each of the lowest four nibbles of `choices` names one, from 0 to 7."""
    low, high = tl.cast(low, tl.int32), tl.cast(high, tl.int32)
    if _HAS_PTX:
        words = [low, high, tl.cast(choices, tl.int32)]
        picked = tl.inline_asm_elementwise("prmt.b32 $0, $1, $2, $3;", "=r,r,r,r", words, tl.int32, True, 1)
    else:
        both, picked = high.to(tl.int64) << 32 | low.to(tl.int64) & 0xFFFFFFFF, 0
        for byte in tl.static_range(4):
            picked |= (both >> (choices >> 4 * byte & 7) * 8 & 255).to(tl.int32) << 8 * byte
    return picked
