"""A mixture of experts that never waits for the device. A slot is one of a token's choices."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.backends.torch.matrices.stacks import Bank, ExpertStack
from loadstone.backends.torch.plain.experts import token_chunks
from loadstone.backends.torch.triton import lone_products, tiled_products
from loadstone.backends.torch.triton.operands import Choices
from loadstone.backends.torch.triton.products import MOST_LONE_TOKENS
from loadstone.backends.torch.triton.rows import activate
from loadstone.backends.torch.triton.tiled_products import Groups
from loadstone.model.spec import Activation

_BLOCK = 1024


def mix(
    x: Tensor, scores: Tensor, stack: ExpertStack, active: int, normalised: bool, first: int, activation: Activation
) -> Tensor:
    result = x.new_empty((len(x), stack.width), dtype=torch.float32)
    narrow = torch.bfloat16 if stack.dtype == torch.bfloat16 else torch.float32
    for chunk in token_chunks(len(x), stack, active):
        experts, shares = _routed(scores[chunk], stack, active, normalised, first)
        tokens = chunk.stop - chunk.start
        groups = _grouped(experts, stack, tokens, scores.shape[1]) if tokens > MOST_LONE_TOKENS else None
        gates, ups = _through(x[chunk], stack.rising, stack.rising_biases, 2 * stack.inner, experts, groups).chunk(2, 1)
        inner = activate(gates, ups, activation, narrow)
        outputs = _through(inner, stack.falling, stack.falling_biases, stack.width, experts, groups)
        _combine[(tokens, -(-stack.width // _BLOCK))](
            outputs, experts, shares, result[chunk], stack.width, active, _BLOCK
        )
    return result


def _routed(scores: Tensor, stack: ExpertStack, active: int, normalised: bool, first: int) -> tuple[Tensor, Tensor]:
    """Each slot's expert in the stack, or -1, and its share."""
    tokens, total = scores.shape
    experts, shares = (scores.new_empty(tokens * active, dtype=kind) for kind in (torch.int32, torch.float32))
    sizes = total, triton.next_power_of_2(total), active, normalised
    _route[(tokens,)](scores, scores.stride(0), first, stack.count, stack.scales, experts, shares, *sizes, num_warps=1)
    return experts, shares


def _grouped(experts: Tensor, stack: ExpertStack, tokens: int, total: int) -> Groups:
    slots, counts = experts.new_empty((stack.count, tokens)), experts.new_empty(stack.count)
    _group[(stack.count,)](experts, len(experts), tokens, slots, counts, _BLOCK)
    return Groups(slots, counts, -(-len(experts) // total))


def _through(
    x: Tensor, banks: Sequence[Bank], biases: Tensor | None, width: int, experts: Tensor, groups: Groups | None
) -> Tensor:
    """A row for each slot, which is never written or used if the stack lacks its expert."""
    out = x.new_empty((len(experts), width), dtype=torch.float32)
    for bank in banks:
        choices = Choices(experts, bank.places, len(experts) // len(x))
        if groups:
            tiled_products.multiply_groups(x, bank.matrix, out[:, bank.outputs], choices, groups)
        else:
            lone_products.multiply(x, bank.matrix, out[:, bank.outputs], choices=choices)
    if biases is not None:
        _add_biases[(len(out), -(-width // _BLOCK))](out, experts, biases, width, _BLOCK)
    return out


@triton.jit(do_not_specialize=["scores", "stride", "first", "held"])
def _route(
    scores, stride, first, held, scales, experts, shares,
    TOTAL: tl.constexpr, BLOCK: tl.constexpr, ACTIVE: tl.constexpr, NORMALISED: tl.constexpr,
):  # fmt: skip
    token, numbers = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    own = tl.load(scores + token * stride + numbers, numbers < TOTAL, float("-inf")).to(tl.float32)
    keys = tl.where(own == own, own, float("inf"))  # A NaN is chosen, and reaches every share.
    ranks = tl.where(numbers < TOTAL, ACTIVE, ACTIVE + 1)
    for rank in range(ACTIVE):
        best = tl.max(tl.where(ranks == ACTIVE, keys, float("-inf")))
        chosen = tl.min(tl.where((ranks == ACTIVE) & (keys == best), numbers, BLOCK))
        ranks = tl.where(numbers == chosen, rank, ranks)
    weights = tl.exp(own - tl.max(keys))
    total = tl.sum(tl.where(ranks < ACTIVE, weights, 0.0) if NORMALISED else weights)
    if scales is not None:
        weights *= tl.load(scales + numbers, numbers < TOTAL, 0.0)
    is_held, slots = (numbers >= first) & (numbers < first + held), token * ACTIVE + ranks
    tl.store(experts + slots, tl.where(is_held, numbers - first, -1), ranks < ACTIVE)
    tl.store(shares + slots, weights / total, ranks < ACTIVE)


@triton.jit(do_not_specialize=["count", "tokens"])
def _group(experts, count, tokens, slots_of, counts, BLOCK: tl.constexpr):
    expert, found = tl.program_id(0), 0
    slots_of += expert.to(tl.int64) * tokens
    for first in range(0, count, BLOCK):
        slots = first + tl.arange(0, BLOCK)
        is_own = tl.load(experts + slots, slots < count, -1) == expert
        tl.store(slots_of + found + tl.cumsum(is_own.to(tl.int32), 0) - 1, slots, is_own)
        found += tl.sum(is_own.to(tl.int32))
    tl.store(counts + expert, found)


@triton.jit
def _add_biases(out, experts, biases, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    slot, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    expert = tl.load(experts + slot)
    live, sums = (columns < WIDTH) & (expert >= 0), out + slot * WIDTH + columns
    tl.store(sums, tl.load(sums, live) + tl.load(biases + expert * WIDTH + columns, live), live)


@triton.jit
def _combine(outputs, experts, shares, out, WIDTH: tl.constexpr, ACTIVE: tl.constexpr, BLOCK: tl.constexpr):
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(ACTIVE):
        slot = token * ACTIVE + choice
        is_held = tl.load(experts + slot) >= 0
        values = tl.load(outputs + slot * WIDTH + columns, (columns < WIDTH) & is_held, 0.0)
        sums += values * tl.load(shares + slot, is_held, 0.0)
    tl.store(out + token * WIDTH + columns, sums, columns < WIDTH)
