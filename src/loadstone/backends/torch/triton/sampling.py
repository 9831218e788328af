"""Chooses a token from each row of logits, in one launch and with no sorting. Every sum has a fixed order.

Gaps below the best logit are compared by their bits, which rise as they do. So a search can end between two floats.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.plain.sampling import Recipes
from loadstone.sampling.cuts import WIDEST_GAP

_BLOCK = 4096
_WAYS = tl.constexpr(8)
_BITS_OF_A_HALF, _OCTAVE = tl.constexpr(126 << 23), tl.constexpr(1 << 23)
_OUT_OF_REACH = tl.constexpr(2 * WIDEST_GAP)
_INFINITY = tl.constexpr(float("inf"))


def choose(logits: Tensor, recipes: Recipes) -> Tensor:
    rows, count = logits.shape
    tokens = torch.empty(rows, dtype=torch.int32, device=logits.device)
    block = min(_BLOCK, triton.next_power_of_2(count))
    blocks = max(16, triton.next_power_of_2(triton.cdiv(count, block)))
    _choose[(rows,)](logits, logits.stride(0), count, recipes.table, tokens, block, blocks, num_warps=16)
    return tokens


@triton.jit
def _choose(logits, stride, count, table, tokens, block: tl.constexpr, blocks: tl.constexpr):
    index = tl.program_id(0)
    row, recipe = logits + index.to(tl.int64) * stride, table + index * 8
    best, token = _best(row, count, block)
    rate = tl.load(recipe + 6)
    if tl.abs(best) == _INFINITY:
        token = -1
    elif rate > 0:
        cut = tl.load(recipe).to(tl.int32, bitcast=True)
        for stage in range(1, 4):
            amount = tl.load(recipe + stage)
            if amount > 0:  # At a rate of 0 each token weighs 1, so top-k is the same search as top-p.
                is_share = stage == 2
                cut = _narrowed(row, count, best, cut, amount, is_share, tl.load(recipe + 5) * is_share, block)
        cut = tl.minimum(cut, tl.load(recipe + 4).to(tl.int32, bitcast=True))
        token = _drawn(row, count, best, cut, rate, tl.load(recipe + 7), block, blocks)
    tl.store(tokens + index, token)


@triton.jit
def _best(row, count, block: tl.constexpr):
    """The first of the highest logits, and its place. NaN counts as infinite."""
    tops, places = tl.full([block], -_INFINITY, tl.float32), tl.zeros([block], tl.int32)
    for start in tl.range(0, count, block, num_stages=3):
        at = start + tl.arange(0, block)
        logits = tl.load(row + at, at < count, -_INFINITY)
        logits = tl.where(logits == logits, logits, _INFINITY)
        places = tl.where(logits > tops, at, places)
        tops = tl.maximum(logits, tops)
    best = tl.max(tops)
    return best, tl.min(tl.where(tops == best, places, count))


@triton.jit
def _weights(row, at, count, best, cut, rate):
    gaps = tl.minimum(best - tl.load(row + at, at < count, -_INFINITY), _OUT_OF_REACH)
    return tl.where(gaps.to(tl.int32, bitcast=True) <= cut, tl.exp2(-gaps * rate), 0.0)


@triton.jit
def _narrowed(row, count, best, cut, amount, is_share, rate, block: tl.constexpr):
    """A cut that keeps the fewest tokens that weigh `amount`, or that share of all, and those that tie with them."""
    ways = tl.arange(0, _WAYS)
    edges = tl.where(ways == _WAYS - 1, cut, tl.minimum(ways * _OCTAVE + _BITS_OF_A_HALF, cut))
    too_narrow, target, goes_on = -1, -1.0, cut >= 0
    while goes_on:
        sums = tl.zeros([_WAYS, block], tl.float32)
        for start in tl.range(0, count, block, num_stages=3):
            sums += _weights(row, start + tl.arange(0, block)[None, :], count, best, edges[:, None], rate)
        reached = tl.sum(sums, 1)
        target = tl.where(target < 0, amount * tl.where(is_share, tl.max(reached), 1.0), target)
        is_enough = reached >= target
        cut = tl.min(tl.where(is_enough, edges, cut))
        too_narrow = tl.max(tl.where(is_enough, too_narrow, edges))
        lightest = tl.exp2(-cut.to(tl.float32, bitcast=True) * rate)
        could_spare_one = tl.min(tl.where(is_enough, reached, _INFINITY)) - lightest >= target
        goes_on = could_spare_one & (cut - too_narrow > 1)
        edges = tl.minimum(too_narrow + (cut - too_narrow + _WAYS - 1) // _WAYS * (ways + 1), cut)
    return cut


@triton.jit
def _drawn(row, count, best, cut, rate, chance, block: tl.constexpr, blocks: tl.constexpr):
    sums = tl.zeros([blocks], tl.float32)
    for start in tl.range(0, count, block, num_stages=3):
        total = tl.sum(_weights(row, start + tl.arange(0, block), count, best, cut, rate))
        sums = tl.where(tl.arange(0, blocks) * block == start, total, sums)
    chosen, rest = _pick(sums, chance * tl.sum(sums), blocks)
    place, _ = _pick(_weights(row, chosen * block + tl.arange(0, block), count, best, cut, rate), rest, block)
    return chosen * block + place


@triton.jit
def _pick(weights, wanted, size: tl.constexpr):
    """Where the running sum passes `wanted`, and how far into that weight. No rounding can pick a weight of 0."""
    places, bounds = tl.arange(0, size), tl.cumsum(weights, 0)
    last = tl.max(tl.where(weights > 0, places, 0))
    place = tl.min(tl.where((bounds > wanted) & (weights > 0), places, last))
    return place, wanted - tl.sum(tl.where(places < place, weights, 0.0))
