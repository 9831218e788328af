"""The forward pass, written once for every family and back end."""

from typing import Protocol, TypeVar

from loadstone.model.spec import Attention, FeedForward, Linear, ModelSpec, RmsNorm, Rotary, Weight

X = TypeVar("X")


class Operations(Protocol[X]):
    """What a back end provides. An `X` stands for a row of activations per token of the current step."""

    def embed(self, table: Weight) -> X: ...

    def norm(self, x: X, norm: RmsNorm) -> X: ...

    def linear(self, x: X, linear: Linear, residual: X | None = None) -> X: ...

    def linears(self, x: X, *linears: Linear) -> tuple[X, ...]:
        """Several products of one input."""

    def gated(self, x: X, gate: Linear, up: Linear) -> X:
        """silu(gate(x)) * up(x)"""

    def rotate(self, x: X, rotary: Rotary, head_size: int) -> X: ...

    def attend(self, queries: X, keys: X, values: X, attention: Attention) -> X:
        """Add the keys and values to the cache, and attend over each sequence so far."""

    def keep_outputs(self, x: X) -> X:
        """Only the rows of the tokens that need logits."""


def forward(spec: ModelSpec, ops: Operations[X]) -> X:
    """The logits of the tokens that need them."""
    x = ops.embed(spec.embedding)
    for layer in spec.layers:
        mixed = _attend(ops, ops.norm(x, layer.mixer_norm), layer.mixer)
        if layer is spec.layers[-1]:  # From here on, no token affects another.
            x, mixed = ops.keep_outputs(x), ops.keep_outputs(mixed)
        x = ops.linear(mixed, layer.mixer.output, residual=x)
        x = _feed_forward(ops, ops.norm(x, layer.feed_forward_norm), layer.feed_forward, residual=x)
    return ops.linear(ops.norm(x, spec.final_norm), spec.head)


def _attend(ops: Operations[X], x: X, attention: Attention) -> X:
    def placed(heads: X, norm: RmsNorm | None) -> X:
        return ops.rotate(ops.norm(heads, norm) if norm else heads, attention.rotary, attention.head_size)

    queries, keys, values = ops.linears(x, attention.query, attention.key, attention.value)
    return ops.attend(placed(queries, attention.query_norm), placed(keys, attention.key_norm), values, attention)


def _feed_forward(ops: Operations[X], x: X, feed_forward: FeedForward, residual: X) -> X:
    return ops.linear(ops.gated(x, feed_forward.gate, feed_forward.up), feed_forward.down, residual=residual)
