"""The forward pass's operations for one step. Each only hands work to the device, and waits for none."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from loadstone.backends.torch.adapters import AdaptedRows, Resident
from loadstone.backends.torch.cache import Pages
from loadstone.backends.torch.kernels import Kernels
from loadstone.backends.torch.matrices import Matrix
from loadstone.backends.torch.steps import Rows, sent
from loadstone.backends.torch.weights import Product, Update, Weights
from loadstone.model.adapters import Lookup, Site
from loadstone.model.spec import (
    Activation,
    Attention,
    CacheGroup,
    CacheSlot,
    Experts,
    GatedDelta,
    Linear,
    Norm,
    Rotary,
    Slice,
    Weight,
)


class Collectives(Protocol):
    """One rank's links to the others of its stage. Tensors are float32."""

    @property
    def rank(self) -> int: ...

    @property
    def can_be_captured(self) -> bool: ...

    def sum(self, x: Tensor) -> Tensor: ...

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor: ...

    def gather_on_first(self, x: Tensor, widths: Sequence[int]) -> Tensor | None: ...


class Operations:
    """Implements `model.forward.Operations`."""

    def __init__(
        self,
        weights: Weights,
        kernels: Kernels,
        groups: Sequence[CacheGroup],
        pages: Pages,
        rows: Rows,
        adapted: Sequence[AdaptedRows],
        collectives: Collectives | None,
        of_encoder: bool,
    ) -> None:
        self._weights, self._kernels, self._device = weights, kernels, weights.device
        self._groups, self._pages, self._rows, self._adapted = groups, pages, rows, adapted
        self._collectives, self._of_encoder = collectives, of_encoder
        self._turns: dict[tuple[Rotary, bool], Tensor] = {}
        self._has_outputs_only = False

    def embed(self, table: Weight, by_position: bool = False) -> Tensor:
        indices = self._rows.positions if by_position else self._rows.token_ids
        indices = indices - table.first if isinstance(table, Slice) else indices
        matrix, update = self._weights.tables[table]
        x = self._looked_up(indices, matrix, None, update)
        for own, change in self._changes(Lookup(table, self._of_encoder)):
            x[own] = self._looked_up(indices[own], change.whole, x[own], change.update)
        return x

    def norm(self, x: Tensor, norm: Norm) -> Tensor:
        if norm.head_size and not norm.weight:
            heads = x.reshape(-1, norm.head_size)
            return self._kernels.normalise(heads, None, None, norm.epsilon, norm.centred, torch.float32).view(x.shape)
        weight, bias = (self._weights.vectors[each] if each else None for each in (norm.weight, norm.bias))
        # What is normalised head by head goes on to attention, which takes more bits than a product does.
        dtype = self._device.narrow if weight is None or len(weight) == x.shape[1] else torch.float32
        out = self._kernels.normalise(x, weight, bias, norm.epsilon, norm.centred, dtype)
        for own, change in self._changes(norm):
            terms = _either(change.scales, weight), _either(change.bias, bias)
            out[own] = self._kernels.normalise(x[own], *terms, norm.epsilon, norm.centred, dtype)
        return out

    def add(self, x: Tensor, other: Tensor) -> Tensor:
        return x.float() + other

    def scale(self, x: Tensor, factor: float | Weight) -> Tensor:
        return x.float() * (self._weights.vectors[factor] if isinstance(factor, Weight) else factor)

    def gated(self, x: Tensor, gate: Tensor, activation: Activation | None) -> Tensor:
        return self._kernels.activate(gate, x, activation, self._device.narrow)

    def soft_cap(self, x: Tensor, cap: float) -> Tensor:
        return (x / cap).tanh_().mul_(cap)

    def linear(self, x: Tensor, linear: Linear, residual: Tensor | None = None) -> Tensor:
        (product,) = self._weights.products[(linear,)]
        return self._multiplied(x, product, residual)

    def linears(self, x: Tensor, *linears: Linear) -> tuple[Tensor, ...]:
        products = self._weights.products[linears]
        return tuple(part for each in products for part in self._multiplied(x, each).split(each.widths, 1))

    def activated(self, x: Tensor, gate: Linear | None, up: Linear, activation: Activation) -> Tensor:
        terms = self.linears(x, gate, up) if gate else (None, self.linear(x, up))
        return self._kernels.activate(*terms, activation, self._device.narrow)

    def experts(self, x: Tensor, scores: Tensor, experts: Experts) -> Tensor:
        if on_host := self._weights.elsewhere.get(experts.router.weight):
            return sent(on_host(x.float().cpu().numpy(), scores.cpu().numpy()), x.device)
        if not experts.experts:  # There are more ranks than experts.
            return torch.zeros_like(x, dtype=torch.float32)
        stack, activation = self._weights.experts[experts.router.weight], experts.experts[0].activation
        return self._kernels.mix(x, scores, stack, experts.active, experts.normalised, experts.first, activation)

    def rotate(self, x: Tensor, rotary: Rotary, head_size: int) -> Tensor:
        if (turns := self._turns.get(key := (rotary, self._has_outputs_only))) is None:
            (usual, *long), rows = self._weights.frequencies[rotary], self._current_rows
            chosen = torch.where(rows.is_long[:, None] > 0, long[0], usual) if long else usual
            angles = rows.positions[:, None] * chosen
            turns = self._turns[key] = torch.stack((angles.cos(), angles.sin()), 1).mul_(rotary.scale)
        return self._kernels.rotate(x, turns, head_size, rotary.adjacent)

    def remember(self, keys: Tensor, values: Tensor, slot: CacheSlot) -> None:
        self._kernels.remember(keys, values, self._pages.layer(slot), self._rows.reaches[slot.group])

    def attend(self, queries: Tensor, attention: Attention) -> Tensor:
        slot, bias = attention.cache, attention.position_bias
        cache, reach = self._pages.layer(slot), self._current_rows.reaches[slot.group]
        window, sinks = self._groups[slot.group].window, attention.sinks and self._weights.vectors[attention.sinks]
        scoring = attention.scale, window, attention.soft_cap, self._weights.position_biases[bias] if bias else None
        return self._kernels.attend(queries, cache, reach, *scoring, self._device.dtype, sinks)

    def recur(self, inputs: Sequence[Tensor], strengths: Tensor, decays: Tensor, rule: GatedDelta) -> Tensor:
        cache, reach = self._pages.states(rule.cache), self._rows.reaches[rule.cache.group]
        return self._kernels.recur(*inputs, strengths, decays, self._weights.rules[rule.cache], cache, reach)

    def keep_outputs(self, x: Tensor) -> Tensor:
        self._has_outputs_only = True  # Nothing with a row for every token comes after this.
        return x.index_select(0, self._rows.output_rows)

    def columns(self, x: Tensor, columns: range) -> Tensor:
        return x[:, columns.start : columns.stop]

    def joined(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.float() for part in parts], 1)

    def sum(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        total = self._ranks().sum(x.float())
        return total if residual is None else total + residual

    def gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        return self._ranks().gather(x.float(), widths)

    def gather_on_first(self, x: Tensor, widths: Sequence[int]) -> Tensor | None:
        return self._ranks().gather_on_first(x.float(), widths)

    @property
    def _current_rows(self) -> Rows:
        return self._output_rows if self._has_outputs_only else self._rows

    @cached_property
    def _output_rows(self) -> Rows:
        return self._rows.of_outputs()

    def _ranks(self) -> Collectives:
        if self._collectives is None:
            raise ValueError("A rank cannot run without links to the others.")
        return self._collectives

    def _changes(self, site: Site) -> Iterator[tuple[Tensor, Resident]]:
        for rows in self._adapted:
            own = rows.outputs if self._has_outputs_only else rows.tokens
            if len(own) and (change := rows.adapter.get(site)):
                yield own, change

    def _looked_up(self, indices: Tensor, table: Matrix | None, base: Tensor | None, update: Update | None) -> Tensor:
        x = self._kernels.look_up(table, indices) if table else base
        return (
            self._kernels.multiply(self._kernels.look_up(update.first, indices), update.second, None, x)
            if update
            else x
        )

    def _multiplied(self, x: Tensor, product: Product, residual: Tensor | None = None) -> Tensor:
        multiply, changes = self._kernels.multiply, [list(self._changes(linear)) for linear in product.linears]
        if not (any(changes) or any(product.updates)):
            return multiply(x, product.matrix, product.bias, residual)
        out = multiply(x, product.matrix)
        parts = zip(product.linears, out.split(product.widths, 1), product.updates, changes, strict=True)
        for linear, part, update, own_changes in parts:
            if update:
                part += self._update(x, update)
            bias = self._weights.vectors[linear.bias] if linear.bias else None
            changed = [(own, self._changed(x[own], part[own], bias, change)) for own, change in own_changes]
            if bias is not None:
                part += bias
            for own, values in changed:
                part[own] = values
        return out if residual is None else out.add_(residual)

    def _changed(self, x: Tensor, base: Tensor, bias: Tensor | None, change: Resident) -> Tensor:
        out = self._kernels.multiply(x, change.whole) if change.whole else base
        if change.update:
            out += self._update(x, change.update)
        if change.scales is not None:
            out *= change.scales
        return out if (bias := _either(change.bias, bias)) is None else out.add_(bias)

    def _update(self, x: Tensor, update: Update) -> Tensor:
        return self._kernels.multiply(self._kernels.multiply(x, update.first), update.second)


def _either(own: Tensor | None, base: Tensor | None) -> Tensor | None:
    return base if own is None else own
