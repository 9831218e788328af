"""The forward pass, written once for every family and back end."""

from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from loadstone.model.spec import (
    Activation,
    Attention,
    Block,
    CacheSlot,
    Embedding,
    Experts,
    FeedForward,
    GatedDelta,
    Gather,
    Head,
    Layer,
    Linear,
    Norm,
    Rotary,
    Slice,
    Sum,
    Weight,
    last_keeper,
)
from loadstone.model.stage import LAYER_INPUTS, Stack, StageSpec

X = TypeVar("X")

Watcher = Callable[[str, X], None]
"""Is shown the hidden states after the embedding and after each layer, with the place's name."""


class Operations(Protocol[X]):
    """What a back end provides. An `X` stands for a row of activations per token of the current step."""

    def embed(self, table: Weight, by_position: bool = False) -> X:
        """A slice of a table gives zeros for the rows that it lacks."""

    def norm(self, x: X, norm: Norm) -> X: ...

    def add(self, x: X, other: X) -> X: ...

    def scale(self, x: X, factor: float | Weight) -> X: ...

    def gated(self, x: X, gate: X, activation: Activation | None) -> X:
        """activation(gate) * x. A gate of one column serves all."""

    def soft_cap(self, x: X, cap: float) -> X: ...

    def linear(self, x: X, linear: Linear, residual: X | None = None) -> X: ...

    def linears(self, x: X, *linears: Linear) -> tuple[X, ...]:
        """Several products of one input."""

    def activated(self, x: X, gate: Linear | None, up: Linear, activation: Activation) -> X:
        """activation(gate(x)) * up(x), or without a gate, activation(up(x))"""

    def experts(self, x: X, scores: X, experts: Experts) -> X: ...

    def rotate(self, x: X, rotary: Rotary, head_size: int) -> X: ...

    def remember(self, keys: X, values: X, slot: CacheSlot) -> None: ...

    def attend(self, queries: X, attention: Attention) -> X:
        """Over what each sequence has in the attention's cache slot."""

    def recur(self, inputs: Sequence[X], strengths: X, decays: X, rule: GatedDelta) -> X:
        """From queries, keys and values before their convolution, to each value head's reading of its state."""

    def keep_outputs(self, x: X) -> X:
        """Only the rows of the tokens that need logits. Later operations are on those, and write no cache."""

    def columns(self, x: X, columns: range) -> X: ...

    def joined(self, parts: Sequence[X]) -> X:
        """Side by side."""

    def sum(self, x: X, residual: X | None = None) -> X:
        """Over all ranks."""

    def gather(self, x: X, widths: Sequence[int]) -> X:
        """All ranks' columns, side by side."""

    def gather_on_first(self, x: X, widths: Sequence[int]) -> X | None:
        """The same, for rank 0 alone."""


def _unwatched(place: str, x: object) -> None:
    pass


def forward(spec: StageSpec, ops: Operations[X], x: X | None, watch: Watcher[X] = _unwatched) -> X | None:
    """The hidden states for the next stage. In the last, the logits of the tokens that need them, on rank 0."""
    assert spec.decoder
    run = _Pass(ops, last_keeper(spec.decoder.layers) if spec.head else None)
    x = run.stack(x, spec.decoder, spec.width, watch)
    return run.logits(x, spec.head) if spec.head else x


def encode(spec: StageSpec, ops: Operations[X], x: X | None, watch: Watcher[X] = _unwatched) -> X:
    """Read whole prompts, and leave in the cache what each of the decoder's layers will want of them."""
    assert spec.encoder
    run = _Pass(ops)
    x = run.stack(x, spec.encoder, spec.width, lambda place, x: watch(f"encoder {place}", x))
    for body in spec.bodies:
        if isinstance(body, Attention) and body.crosses:
            run.remember(ops.linears(x, *body.remembered), body)
    return x


class _Pass(Generic[X]):
    def __init__(self, ops: Operations[X], last_for_all: Block | None = None) -> None:
        self._ops, self._last_for_all = ops, last_for_all
        self._carried: dict[str, X] = {}

    def stack(self, x: X | None, stack: Stack, width: int, watch: Watcher[X]) -> X:
        """`x` is what the stage before handed on, if there is one."""
        if stack.embedding:
            x = self._embed(stack.embedding)
            watch("embedding", x)
        assert x is not None
        if stack.takes:
            first = width
            for name, count in stack.takes:
                self._carried[name] = self._ops.columns(x, range(first, first := first + count))
            x = self._ops.columns(x, range(width))
        for index, layer in enumerate(stack.layers):
            for blocks in _side_by_side(layer):
                x = self._blocks(x, blocks)
            watch(f"layer {index}", x)
        x = self._normed(x, stack.final_norm)
        return self._ops.joined([x, *(self._carried[name] for name, _ in stack.gives)]) if stack.gives else x

    def logits(self, x: X, head: Head) -> X | None:
        ops = self._ops
        if head.projection:
            x = ops.linear(x, head.projection)
        logits = ops.linear(self._scaled(x, head.scale), head.linear)
        if head.soft_cap:
            logits = ops.soft_cap(logits, head.soft_cap)
        joining = head.linear.joining
        return ops.gather_on_first(logits, joining.outputs) if isinstance(joining, Gather) else logits

    def remember(self, products: Sequence[X], attention: Attention) -> None:
        keys = self._placed(products[0], attention, attention.key, attention.key_norm, attention.key_columns)
        self._ops.remember(keys, self._normed(products[-1], attention.value_norm), attention.cache)

    def _embed(self, embedding: Embedding) -> X:
        ops = self._ops
        x = ops.embed(embedding.table)
        x = self._scaled(ops.sum(x) if isinstance(embedding.table, Slice) else x, embedding.scale)
        if embedding.projection:
            x = ops.linear(x, embedding.projection)
        if inputs := embedding.layer_inputs:
            projected = ops.norm(self._scaled(ops.linear(x, inputs.projection), inputs.projection_scale), inputs.norm)
            self._carried[LAYER_INPUTS] = self._scaled(ops.add(self._embed(inputs.embedding), projected), inputs.scale)
        return ops.add(x, ops.embed(embedding.positions, by_position=True)) if embedding.positions else x

    def _blocks(self, x: X, blocks: Sequence[Block]) -> X:
        ops, last = self._ops, blocks[-1]
        total = None if last.joint_norm else x
        for block in blocks:
            inner, closing = self._body(x, block)
            if block is self._last_for_all:
                assert total is x, "a mixer is the first of those that stand side by side"
                total = x = ops.keep_outputs(x)
                inner = ops.keep_outputs(inner)
                self._carried = {
                    name: ops.keep_outputs(it) for name, it in self._carried.items() if name == LAYER_INPUTS
                }
            if closing and not block.output_norm and block.scale == 1:
                total = self._close(inner, closing, residual=total)
            else:
                inner = self._close(inner, closing) if closing else inner
                inner = self._scaled(self._normed(inner, block.output_norm), block.scale)
                total = inner if total is None else ops.add(total, inner)
        assert total is not None
        if last.joint_norm:
            total = ops.add(x, ops.norm(total, last.joint_norm))
        total = self._normed(total, last.sum_norm)
        return ops.scale(total, last.sum_scale) if last.sum_scale else total

    def _close(self, x: X, linear: Linear, residual: X | None = None) -> X:
        ops = self._ops
        match linear.joining:
            case None:
                return ops.linear(x, linear, residual)
            case Sum():
                return ops.sum(ops.linear(x, linear), residual)
            case Gather(outputs, inputs):
                x = ops.gather(ops.linear(ops.gather(x, inputs), linear), outputs)
                return x if residual is None else ops.add(x, residual)

    def _body(self, hidden: X, block: Block) -> tuple[X, Linear | None]:
        """All but the body's last product, and that product, which can add the residual as it goes."""
        ops, x = self._ops, self._normed(hidden, block.input_norm)
        match body := block.body:
            case Attention():
                return self._attend(x, body), body.output
            case GatedDelta():
                *inputs, gates, strengths, decays = ops.linears(x, *body.inputs)
                readings = ops.norm(ops.recur(inputs, strengths, decays, body), body.norm)
                return ops.gated(readings, gates, "silu"), body.output
            case FeedForward():
                return self._activated(x, body), body.down
            case Experts():
                scores = ops.linear(ops.norm(hidden, body.router_norm) if body.router_norm else x, body.router)
                x = ops.experts(x, scores, body)
                return ops.sum(x) if body.summed else x, None

    def _activated(self, x: X, body: FeedForward) -> X:
        ops = self._ops
        inner = ops.activated(x, body.gate, body.up, body.activation)
        if body.layer_inputs:
            inner = ops.gated(inner, ops.columns(self._carried[LAYER_INPUTS], body.layer_inputs), None)
        return ops.gated(inner, ops.linear(x, body.share), "sigmoid") if body.share else inner

    def _attend(self, x: X, attention: Attention) -> X:
        ops, sharing = self._ops, attention.sharing
        queries, *others = ops.linears(x, *attention.inputs)
        gates = others.pop() if attention.gate else None
        if attention.keeps_own:
            self.remember(others, attention)
        if sharing and sharing.role == "lends":
            self._carried[sharing.name] = x
        if sharing and sharing.role == "recomputes":
            self.remember(ops.linears(self._carried[sharing.name], *attention.remembered), attention)
        queries = self._placed(queries, attention, attention.query, attention.query_norm, attention.query_columns)
        results = ops.attend(queries, attention)
        return results if gates is None else ops.gated(results, gates, "sigmoid")

    def _placed(self, heads: X, attention: Attention, linear: Linear, norm: Norm | None, own: range | None) -> X:
        ops = self._ops
        if own and isinstance(linear.joining, Gather):
            heads = ops.columns(self._normed(ops.gather(heads, linear.joining.outputs), norm), own)
        else:
            heads = self._normed(heads, norm)
        return ops.rotate(heads, attention.rotary, attention.head_size) if attention.rotary else heads

    def _normed(self, x: X, norm: Norm | None) -> X:
        return self._ops.norm(x, norm) if norm else x

    def _scaled(self, x: X, factor: float) -> X:
        return x if factor == 1 else self._ops.scale(x, factor)


def _side_by_side(layer: Layer) -> list[list[Block]]:
    groups: list[list[Block]] = []
    for block in layer:
        if block.beside:
            groups[-1].append(block)
        else:
            groups.append([block])
    return groups
