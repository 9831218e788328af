"""The gated delta rule in float32, as products over spans of tokens: a short piece, or a run's share of a page."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loadstone.backends.torch.reach import LONGEST_LONE_PIECE, Reach, Run
from loadstone.backends.torch.recurrent import LayerStates, Parts, Rule
from loadstone.model.step import NO_PAGE, PAGE_TOKENS, pages_for

_FLOATS_AT_ONCE = 1 << 23
"""Of states."""


class _Tokens(NamedTuple):
    """By row, key head and sharer, of which queries and keys have one."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    logarithms: Tensor
    strengths: Tensor


class _Spans(NamedTuple):
    """What does not depend on the state. By span, key head, sharer and token."""

    queries: Tensor
    keys: Tensor
    values: Tensor
    logarithms: Tensor
    remains: Tensor
    """Of the state before the span."""
    to_deltas: Tensor
    """From what that state gets wrong of each value."""
    to_readings: Tensor
    """From the deltas."""

    def meet(self, states: Tensor) -> Tensor:
        """Each token's delta and reading, stacked."""
        deltas = self.to_deltas @ (self.values - self.remains * (self.keys @ states))
        return torch.stack((deltas, (self.to_readings @ deltas).addcmul_(self.remains, self.queries @ states)))


def recur(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    strengths: Tensor,
    decays: Tensor,
    rule: Rule,
    cache: LayerStates,
    reach: Reach,
) -> Tensor:
    """As `model.forward.Operations.recur`, in float32. Of the cache, it uses only what came before each piece."""
    parts = cache.parts
    heads, sharers, size, value_size = parts.states.shape[1:]
    pages, slots = _page_at(reach, reach.table_starts, reach.positions), reach.positions % PAGE_TOKENS
    heard = _convolved((queries, keys, values), rule.filters, parts.inputs, reach, pages)
    queries, keys, values = heard[:, :, None].tensor_split([size, 2 * size], 3)
    logarithms = -rule.decay_rates * functional.softplus(decays + rule.decay_biases)
    tokens = _Tokens(
        _of_length_one(queries) * size**-0.5,
        _of_length_one(keys),
        values[:, :, 0].unflatten(2, (sharers, value_size)),
        *(each.unflatten(1, (heads, sharers)) for each in (logarithms, strengths.float().sigmoid())),
    )
    # Deltas and readings. One more row takes those that only pad a span.
    results = heard.new_empty((2, len(heard) + 1, heads, sharers, value_size))
    at_once = max(1, _FLOATS_AT_ONCE // (heads * sharers * size * value_size))
    for first in range(0, len(reach.lone_pieces), at_once):
        _short_pieces(reach.lone_pieces[first : first + at_once], tokens, parts, reach, results)
    for run in reach.runs:
        _run(run, tokens, parts, reach, results)
    parts.keys[pages, :, :, slots] = tokens.keys[:, :, 0]
    parts.logarithms[pages, :, :, slots] = tokens.logarithms
    parts.deltas[pages, :, :, slots] = results[0, :-1]
    return results[1, :-1].flatten(1)


def _convolved(given: Sequence[Tensor], filters: Tensor, stored: Tensor, reach: Reach, pages: Tensor) -> Tensor:
    """Stores the inputs too, and before a page's first those that it looks back on."""
    positions, history, heads = reach.positions, len(filters) - 1, filters.shape[1]
    inputs = torch.cat([x.float().unflatten(1, (heads, -1)) for x in given], 2)
    rows, slots = torch.arange(len(inputs), device=inputs.device), positions % PAGE_TOKENS
    before = (positions[reach.first_rows] - 1).clamp(min=0)
    pages_before, places = _page_at(reach, reach.table_starts, before), positions - before + before % PAGE_TOKENS
    begun, total = pages.masked_fill(slots > 0, NO_PAGE), inputs * filters[history]
    for tap in range(history):
        back = history - tap
        earlier = stored[pages_before, :, (places + tap).clamp(max=stored.shape[2] - 1)]
        earlier = inputs[(rows - back).clamp(min=0)].where((rows - back >= reach.first_rows)[:, None, None], earlier)
        stored[begun, :, tap] = earlier.masked_fill_((positions < back)[:, None, None], 0)
        total.addcmul_(earlier, filters[tap])
    stored[pages, :, history + slots] = inputs
    return functional.silu(total, inplace=True)


def _short_pieces(pieces: Tensor, tokens: _Tokens, parts: Parts, reach: Reach, results: Tensor) -> None:
    """The work is the same whether or not a piece begins a page, as a graph needs."""
    firsts, counts = pieces.unbind(1)
    offsets = torch.arange(LONGEST_LONE_PIECE, device=pieces.device)
    starts, table_starts = reach.positions[firsts], reach.table_starts[firsts]
    rows = (firsts[:, None] + offsets).masked_fill_(offsets >= counts[:, None], -1)
    spans, states = _spans(tokens, rows), _states_before(parts, reach, table_starts, starts)
    results[:, rows] = (found := spans.meet(states)).movedim(4, 2)
    left = -starts % PAGE_TOKENS
    begun = _page_at(reach, table_starts, starts + left * (left < counts)).masked_fill_(left >= counts, NO_PAGE)
    parts.states[begun] = _folded(states, *_first(left, spans.keys, found[0], spans.logarithms))


def _run(run: Run, tokens: _Tokens, parts: Parts, reach: Reach, results: Tensor) -> None:
    skipped, own = run.position % PAGE_TOKENS, slice(run.first_row, run.first_row + 1)
    offsets = torch.arange(pages_for(skipped + run.count) * PAGE_TOKENS, device=results.device) - skipped
    rows = (run.first_row + offsets).masked_fill_((offsets < 0) | (offsets >= run.count), -1).view(-1, PAGE_TOKENS)
    spans, pages = _spans(tokens, rows), reach.pages[run.table_start + run.position // PAGE_TOKENS :]
    state = _states_before(parts, reach, reach.table_starts[own], reach.positions[own])
    for index in range(len(rows)):
        at = slice(index, index + 1)
        if index or not skipped:
            parts.states[pages[at]] = state
        span = _Spans(*(each[at] for each in spans))
        results[:, rows[at]] = (found := span.meet(state)).movedim(4, 2)
        state = _folded(state, span.keys, found[0], span.logarithms)


def _spans(tokens: _Tokens, rows: Tensor) -> _Spans:
    """A row of -1 stands for a token that changes nothing."""
    queries, keys, values, logarithms, strengths = (
        each[rows].masked_fill_((rows < 0).view(*rows.shape, *[1] * (each.ndim - 1)), 0).movedim(1, 3)
        for each in tokens
    )
    # Differences of running sums would lose a small logarithm that follows a large one.
    between = logarithms[..., None].expand(*logarithms.shape, rows.shape[1]).tril(-1).cumsum(3).exp_().tril_()
    to_deltas = _inverse(strengths[..., None] * between * (keys @ keys.mT)) * strengths[..., None, :]
    remains = logarithms.cumsum(3).exp_()[..., None]
    return _Spans(queries, keys, values, logarithms, remains, to_deltas, between * (queries @ keys.mT))


def _inverse(matrices: Tensor) -> Tensor:
    """Of their lower triangles, with ones on the diagonal. The blocks along it that are done double each time."""
    numbers = torch.arange(size := matrices.shape[-1], device=matrices.device)
    apart, lower = numbers[:, None] ^ numbers, matrices.tril(-1)
    inverse = (apart == 0).float() - lower * (apart == 1)
    for level in range(1, size.bit_length() - 1):
        inverse = inverse - inverse @ (lower * (apart >> level == 1)) @ inverse
    return inverse


def _states_before(parts: Parts, reach: Reach, table_starts: Tensor, positions: Tensor) -> Tensor:
    before = (positions - 1).clamp(min=0)
    pages = _page_at(reach, table_starts, before)
    added = _first(
        before % PAGE_TOKENS + 1, parts.keys[pages].mT[:, :, None], parts.deltas[pages], parts.logarithms[pages]
    )
    return _folded(parts.states[pages], *added).masked_fill_((positions == 0).view(-1, 1, 1, 1, 1), 0)


def _first(counts: Tensor, keys: Tensor, deltas: Tensor, logarithms: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """With zeros for all later tokens, which may hold anything."""
    later = torch.arange(keys.shape[3], device=keys.device) >= counts.view(-1, 1, 1, 1)
    return (
        keys.masked_fill(later[..., None], 0),
        deltas.masked_fill(later[..., None], 0),
        logarithms.masked_fill(later, 0),
    )


def _folded(states: Tensor, keys: Tensor, deltas: Tensor, logarithms: Tensor) -> Tensor:
    """The states after these tokens."""
    remains = functional.pad(logarithms, (0, 1)).flip(3).cumsum(3).flip(3).exp_()[..., None]
    return (keys.mT @ (deltas * remains[:, :, :, 1:])).addcmul_(states, remains[:, :, :, :1])


def _page_at(reach: Reach, table_starts: Tensor, positions: Tensor) -> Tensor:
    return reach.pages[table_starts + positions // PAGE_TOKENS]


def _of_length_one(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt_()
