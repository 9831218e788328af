"""The forward pass's operations, which here only write themselves into a native program."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native import _kernels
from loadstone.backends.native.adapters import Sites
from loadstone.backends.native.memory import head_bytes, recurrent_shape
from loadstone.backends.native.values import Buffer, Value, Values, require
from loadstone.backends.native.weights import Weights
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import Adapted, transposed
from loadstone.model.adapters import Lookup, Site
from loadstone.model.spec import (
    Activation,
    Attention,
    CacheGroup,
    CacheSlot,
    Experts,
    FeedForward,
    Frequencies,
    GatedDelta,
    Linear,
    Norm,
    PositionBias,
    Rotary,
    Slice,
    Weight,
)
from loadstone.model.step import StepLimits

_NO_WINDOW = 1 << 30


class Recorder:
    """The operations of a whole model. It owns all memory that the program points to, and checks every size."""

    def __init__(
        self,
        weights: Weights,
        groups: Sequence[CacheGroup],
        caches: Sequence[NDArray[np.uint8]],
        limits: StepLimits,
        sites: Sites,
        of_encoder: bool = False,
        values: Values | None = None,
    ) -> None:
        """Programs that never run at the same time may share their `values`."""
        self.program = _kernels.Program()
        self._sites, self._of_encoder = sites, of_encoder
        self._weights, self._groups, self._caches, self._values = weights, groups, caches, values or Values(limits)
        self._turns: dict[Rotary, tuple[Value, Buffer]] = {}
        self._biases: dict[PositionBias, Buffer] = {}
        self._ones: dict[int, Buffer] = {}
        self._filters: list[Buffer] = []
        self._updates: list[Value] = []  # Those that products not yet recorded will read.

    def embed(self, table: Weight, by_position: bool = False) -> Value:
        tensor, site = self._weights.tensors[table], Lookup(table, self._of_encoder)
        first = table.first if isinstance(table, Slice) else 0
        if not isinstance(tensor, Adapted):
            return self._look_up(tensor, by_position, first, site)
        update = self._multiply(self._look_up(tensor.up, by_position, first), transposed(tensor.down))
        return self._look_up(tensor.base, by_position, first, site, update)

    def norm(self, x: Value, norm: Norm) -> Value:
        vectors, out = self._weights.vectors, self._values.like(x)
        size = norm.head_size or x.width
        weight = vectors[norm.weight] if norm.weight else self._ones.setdefault(size, np.ones(size, np.float32))
        bias = vectors[norm.bias] if norm.bias else None
        require(x.width % len(weight) == 0, "a norm must divide its input")
        require(bias is None or bias.shape == weight.shape, "a norm's bias must match its weight")
        self.program.normalise(x.native, weight, bias, norm.centred, norm.epsilon, out.native, self._sites.number(norm))
        return out

    def add(self, x: Value, other: Value) -> Value:
        require((x.width, x.outputs_only) == (other.width, other.outputs_only), "the terms of a sum must match")
        out = self._values.like(x)
        self.program.scale_and_add(x.native, 1.0, other.native, out.native)
        return out

    def scale(self, x: Value, factor: float | Weight) -> Value:
        out = self._values.like(x)
        number = self._weights.vectors[factor].item() if isinstance(factor, Weight) else factor
        self.program.scale_and_add(x.native, number, None, out.native)
        return out

    def gated(self, x: Value, gate: Value, activation: Activation | None) -> Value:
        require(gate.width in (1, x.width) and gate.outputs_only == x.outputs_only, "a gate must match what it gates")
        out = self._values.like(x)
        self.program.gate(x.native, gate.native, _kernels.Activation[activation or "none"], out.native)
        return out

    def soft_cap(self, x: Value, cap: float) -> Value:
        out = self._values.like(x)
        self.program.soft_cap(x.native, cap, out.native)
        return out

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        return self._record(x, self._product(x, linear, residual=residual))[0]

    def linears(self, x: Value, *linears: Linear) -> tuple[Value, ...]:
        return self._record(x, *(self._product(x, linear) for linear in linears))

    def activated(self, x: Value, gate: Linear | None, up: Linear, activation: Activation) -> Value:
        require(not gate or gate.weight.shape == up.weight.shape, "a gate must have the shape of what it gates")
        return self._record(x, self._product(x, up, gate, activation))[0]

    def experts(self, x: Value, scores: Value, experts: Experts) -> Value:
        if not experts.experts:  # There are more ranks than experts.
            return self.scale(x, 0.0)
        held = experts.first + len(experts.experts)
        require(held <= scores.width if experts.summed else held == scores.width, "each expert needs a score")
        require(0 < experts.active <= scores.width, "there must be experts to choose")
        require(scores.outputs_only == x.outputs_only, "each token needs scores")
        first, out = experts.experts[0], self._values.like(x)
        each = [self._expert(expert, first, x.width) for expert in experts.experts]
        choosing = (experts.active, experts.normalised, _kernels.Activation[first.activation])
        scales = self._weights.vectors[experts.scales] if experts.scales else None
        require(scales is None or len(scales) == scores.width, "each expert needs its scale")
        self.program.experts(x.native, scores.native, each, *choosing, out.native, experts.first, scales)
        return out

    def rotate(self, x: Value, rotary: Rotary, head_size: int) -> Value:
        require(x.width % head_size == 0, "rotation needs whole heads")
        require(0 < 2 * len(rotary.frequencies.values) <= head_size, "rotary pairs must fit in a head")
        turns, out = self._turns_of(rotary), self._values.like(x)
        turns = self.keep_outputs(turns) if x.outputs_only else turns
        self.program.rotate(x.native, turns.native, head_size, rotary.adjacent, out.native)
        return out

    def remember(self, keys: Value, values: Value, slot: CacheSlot) -> None:
        group = self._groups[slot.group]
        require(not (keys.outputs_only or values.outputs_only), "the cache needs every token")
        require(keys.width == values.width == group.kv_heads * group.head_size, "keys and values must fit the cache")
        self.program.remember(keys.native, values.native, self._cache(slot))

    def attend(self, queries: Value, attention: Attention) -> Value:
        group, size = self._groups[attention.cache.group], attention.head_size
        require(size == group.head_size, "heads must fit the cache")
        require(queries.width % (group.kv_heads * size) == 0, "query heads must share key heads evenly")
        biases = self._biases_of(attention.position_bias) if attention.position_bias else None
        require(biases is None or len(biases) == queries.width // size, "each head needs its position bias")
        window, out = 0 if group.of_encoder else group.window or _NO_WINDOW, self._values.like(queries)
        scoring = (attention.scale, attention.soft_cap or 0.0, biases)
        sinks = self._weights.vectors[attention.sinks] if attention.sinks else None
        require(sinks is None or len(sinks) == queries.width // size, "each head needs its sink")
        self.program.attend(queries.native, self._cache(attention.cache), window, *scoring, out.native, sinks)
        return out

    def recur(self, inputs: Sequence[Value], strengths: Value, decays: Value, rule: GatedDelta) -> Value:
        slot, vectors = rule.cache, self._weights.vectors
        group = self._groups[slot.group]
        state = group.recurrence
        assert state
        heads, keys = group.kv_heads * state.sharers, group.kv_heads * group.head_size
        widths, given = [keys, keys, heads * state.value_size], [*inputs, strengths, decays]
        require(0 <= slot.layer < group.layers, "the layer must be in its cache group")
        require(state.value_size % 16 == 0, "a recurrent head's values must fill whole vectors")
        require([x.width for x in given] == [*widths, heads, heads], "a recurrent rule's inputs must fit its cache")
        require(not any(x.outputs_only for x in given), "a recurrent rule needs every token")
        require([each.shape[0] for each in rule.filters] == [state.taps * each for each in widths], "filters must fit")
        require(rule.decay_bias.shape == rule.decay_rates.shape == (heads,), "each head needs its decay")
        by_head = np.concatenate([vectors[each].reshape(group.kv_heads, -1, state.taps) for each in rule.filters], 1)
        self._filters.append(filters := np.ascontiguousarray(by_head.swapaxes(1, 2)))
        offset, out = slot.layer * group.kv_heads * head_bytes(group), self._values.like(inputs[2])
        cache = _kernels.LayerStates(
            slot.group, self._caches[slot.group], offset, group.kv_heads, recurrent_shape(group)
        )
        terms = filters, vectors[rule.decay_bias], vectors[rule.decay_rates]
        self.program.recur([x.native for x in given], *terms, cache, out.native)
        return out

    def keep_outputs(self, x: Value) -> Value:
        require(not x.outputs_only, "outputs are chosen among all tokens")
        out = self._values.new(x.width, outputs_only=True)
        self.program.keep_outputs(x.native, out.native)
        return out

    def _look_up(
        self, table: Tensor, by_position: bool, first: int, site: Site | None = None, update: Value | None = None
    ) -> Value:
        out = self._values.new(table.shape[1], outputs_only=False)
        self.program.embed(self._plain(table, update=update, site=site), by_position, out.native, first)
        return out

    def _record(self, x: Value, *products: tuple[Value, _kernels.Product]) -> tuple[Value, ...]:
        self.program.linear(x.native, [product for _, product in products])
        self._updates.clear()
        return tuple(out for out, _ in products)

    def _product(
        self,
        x: Value,
        linear: Linear,
        gate: Linear | None = None,
        activation: Activation | None = None,
        residual: Value | None = None,
    ) -> tuple[Value, _kernels.Product]:
        out = self._values.new(linear.weight.shape[0], x.outputs_only)
        if residual:
            require((residual.width, residual.outputs_only) == (out.width, x.outputs_only), "a residual must match")
        projections = self._projection(x, linear), self._projection(x, gate) if gate else None
        added = residual.native if residual else None
        return out, _kernels.Product(*projections, _kernels.Activation[activation or "none"], added, out.native)

    def _projection(self, x: Value, linear: Linear) -> _kernels.Projection:
        tensor = self._weights.tensors[linear.weight]
        require(tensor.shape[1] == x.width, "a matrix must be as wide as its input")
        if not isinstance(tensor, Adapted):
            return self._plain(tensor, linear.bias, site=linear)
        require(tensor.up.shape[0] == tensor.shape[0], "an update must have its base's shape")
        self._updates.append(self._multiply(self._multiply(x, tensor.down), tensor.up))
        return self._plain(tensor.base, linear.bias, self._updates[-1], linear)

    def _multiply(self, x: Value, matrix: Tensor) -> Value:
        require(matrix.shape[1] == x.width, "a matrix must be as wide as its input")
        out = self._values.new(matrix.shape[0], x.outputs_only)
        product = _kernels.Product(self._plain(matrix), None, _kernels.Activation.none, None, out.native)
        self.program.linear(x.native, [product])
        return out

    def _plain(
        self, matrix: Tensor, bias: Weight | None = None, update: Value | None = None, site: Site | None = None
    ) -> _kernels.Projection:
        require(not isinstance(matrix, Adapted), "an adapter cannot be applied here")
        require(bias is None or bias.shape == matrix.shape[:1], "a bias must have a value for each row")
        resident, added = self._weights.matrices.resident(matrix), self._weights.vectors[bias] if bias else None
        terms = (added, update.native if update else None)
        return _kernels.Projection(resident.matrix, resident.order, *terms, self._sites.number(site))

    def _expert(self, expert: FeedForward, first: FeedForward, width: int) -> _kernels.Expert:
        linears, inner = [each for each in (expert.gate, expert.up, expert.down) if each], first.up.weight.shape[0]
        alike = [each.weight.shape for each in linears] == [(inner, width), (inner, width), (width, inner)]
        require(alike and expert.activation == first.activation, "experts must be gated and alike")
        return _kernels.Expert(*(self._plain(self._weights.tensors[each.weight], each.bias) for each in linears))

    def _cache(self, slot: CacheSlot) -> _kernels.LayerCache:
        group = self._groups[slot.group]
        require(slot.group >= 0 and 0 <= slot.layer < group.layers, "the layer must be in its cache group")
        require(group.head_size <= _kernels.MAX_HEAD_SIZE and not group.recurrence, "heads must fit the kernels")
        kind, offset = _kernels.CacheType[group.dtype], slot.layer * group.kv_heads * head_bytes(group)
        return _kernels.LayerCache(slot.group, kind, self._caches[slot.group], offset, group.kv_heads, group.head_size)

    def _turns_of(self, rotary: Rotary) -> Value:
        def divided(frequencies: Frequencies) -> Buffer:
            values = np.array(frequencies.values, np.float32)
            return values / self._weights.vectors[frequencies.divisors] if frequencies.divisors else values

        if rotary not in self._turns:
            both = np.stack([divided(rotary.frequencies), divided(rotary.long_frequencies or rotary.frequencies)])
            turns = self._values.new(both.size, outputs_only=False)
            self.program.turns(both, rotary.scale, turns.native)
            self._turns[rotary] = turns, both
        return self._turns[rotary][0]

    def _biases_of(self, bias: PositionBias) -> Buffer:
        if bias not in self._biases:
            require(len(bias.buckets) % 2 == 1, "position biases must reach equally far each way")
            buckets = np.pad(bias.buckets, _kernels.BIAS_MARGIN, mode="edge")
            self._biases[bias] = np.ascontiguousarray(self._weights.table(bias.table)[buckets].T)
        return self._biases[bias]
