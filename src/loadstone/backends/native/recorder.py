"""The forward pass's operations, which here only write themselves into a native program."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native import _kernels
from loadstone.backends.native.memory import layer_halves, reserve, reserve_pages
from loadstone.backends.native.weights import Weights
from loadstone.model.spec import Attention, CacheGroup, Linear, RmsNorm, Rotary, Weight
from loadstone.model.step import StepLimits

Buffer = NDArray[np.float32]


class Value:
    """Activations that a step will compute.

    Operations replay in the order of recording. So once the forward pass drops a value, no later
    operation reads it, and its buffer can serve the next.
    """

    def __init__(self, buffer: Buffer, outputs_only: bool, spares: list[Buffer]) -> None:
        self.buffer = buffer
        self.width: int = buffer.shape[1]
        self.outputs_only = outputs_only
        self.native = _kernels.Value(buffer, outputs_only)
        self._spares = spares

    def __del__(self) -> None:
        self._spares.append(self.buffer)


class Recorder:
    """Implements `model.forward.Operations`. It owns all memory that the program points to, and checks every size."""

    def __init__(self, weights: Weights, groups: Sequence[CacheGroup], pages: int, limits: StepLimits) -> None:
        self.program = _kernels.Program()
        self._weights, self._groups, self._limits = weights, groups, limits
        self._caches = [reserve_pages(group, pages) for group in groups]
        self._spares: dict[tuple[int, int], list[Buffer]] = defaultdict(list)
        self._turns: dict[Rotary, tuple[Value, Buffer]] = {}

    def embed(self, table: Weight) -> Value:
        out = self._new(table.shape[1], outputs_only=False)
        self.program.embed(self._weights.matrices[table], out.native)
        return out

    def norm(self, x: Value, norm: RmsNorm) -> Value:
        _require(x.width % norm.weight.shape[0] == 0, "a norm must divide its input")
        out = self._new(x.width, x.outputs_only)
        self.program.rms_norm(x.native, self._weights.vectors[norm.weight], norm.epsilon, out.native)
        return out

    def linear(self, x: Value, linear: Linear, residual: Value | None = None) -> Value:
        out, product = self._product(x, linear, residual=residual)
        self.program.linear(x.native, [product])
        return out

    def linears(self, x: Value, *linears: Linear) -> tuple[Value, ...]:
        outs, products = zip(*(self._product(x, linear) for linear in linears), strict=True)
        self.program.linear(x.native, list(products))
        return outs

    def gated(self, x: Value, gate: Linear, up: Linear) -> Value:
        _require(gate.weight.shape == up.weight.shape, "a gate must have the shape of what it gates")
        out, product = self._product(x, up, gate=gate)
        self.program.linear(x.native, [product])
        return out

    def rotate(self, x: Value, rotary: Rotary, head_size: int) -> Value:
        _require(not x.outputs_only and x.width % head_size == 0, "rotation needs whole heads of every token")
        _require(0 < 2 * len(rotary.frequencies) <= head_size, "rotary pairs must fit in a head")
        turns, out = self._turns_of(rotary), self._new(x.width, outputs_only=False)
        self.program.rotate(x.native, turns.native, head_size, rotary.adjacent, out.native)
        return out

    def attend(self, queries: Value, keys: Value, values: Value, attention: Attention) -> Value:
        slot, size = attention.cache, attention.head_size
        group = self._groups[slot.group]
        _require(not any(x.outputs_only for x in (queries, keys, values)), "attention needs every token")
        _require(size == group.head_size <= _kernels.MAX_HEAD_SIZE, "heads must fit the cache and the kernels")
        _require(keys.width == values.width == group.kv_heads * size, "keys and values must fit the cache")
        _require(queries.width % keys.width == 0, "query heads must share key heads evenly")
        _require(slot.group >= 0 and 0 <= slot.layer < group.layers, "the layer must be in its cache group")
        out = self._new(queries.width, outputs_only=False)
        where = (slot.group, self._caches[slot.group], slot.layer * layer_halves(group))
        self.program.attend(queries.native, keys.native, values.native, size, attention.scale, *where, out.native)
        return out

    def keep_outputs(self, x: Value) -> Value:
        _require(not x.outputs_only, "outputs are chosen among all tokens")
        out = self._new(x.width, outputs_only=True)
        self.program.keep_outputs(x.native, out.native)
        return out

    def _new(self, width: int, outputs_only: bool) -> Value:
        rows = self._limits.outputs if outputs_only else self._limits.tokens
        spares = self._spares[rows, width]
        buffer = spares.pop() if spares else reserve(4 * rows * width).view(np.float32).reshape(rows, width)
        return Value(buffer, outputs_only, spares)

    def _product(
        self, x: Value, linear: Linear, gate: Linear | None = None, residual: Value | None = None
    ) -> tuple[Value, _kernels.Product]:
        out = self._new(linear.weight.shape[0], x.outputs_only)
        if residual:
            _require((residual.width, residual.outputs_only) == (out.width, x.outputs_only), "a residual must match")
        gating = self._projection(x, gate) if gate else None
        added = residual.native if residual else None
        return out, _kernels.Product(self._projection(x, linear), gating, added, out.native)

    def _projection(self, x: Value, linear: Linear) -> _kernels.Projection:
        rows, columns = linear.weight.shape
        _require(columns == x.width, "a matrix must be as wide as its input")
        _require(linear.bias is None or linear.bias.shape == (rows,), "a bias must have a value for each row")
        bias = self._weights.vectors[linear.bias] if linear.bias else None
        return _kernels.Projection(self._weights.matrices[linear.weight], bias)

    def _turns_of(self, rotary: Rotary) -> Value:
        if rotary not in self._turns:
            frequencies = np.array(rotary.frequencies, np.float32)
            if rotary.divisors:
                frequencies /= self._weights.vectors[rotary.divisors]
            turns = self._new(2 * len(frequencies), outputs_only=False)
            self.program.turns(frequencies, rotary.scale, turns.native)
            self._turns[rotary] = turns, frequencies
        return self._turns[rotary][0]


def _require(holds: bool, rule: str) -> None:
    if not holds:
        raise ValueError(f"The model's description is inconsistent: {rule}.")
