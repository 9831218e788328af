"""The tensor-parallel cut: one rank's slices of a stage's weights, and where the ranks join their results.

A block's first products are cut by output rows, and its last by the matching input columns, so the ranks meet once in
a block. All of them then hold the same hidden states, bit for bit. Norms, routers and other small weights are copied.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.columns import column_unit
from loadstone.model.portions import is_fair, kv_portions, portions, query_portions, times
from loadstone.model.share import Share
from loadstone.model.spec import (
    Attention,
    Block,
    Body,
    Embedding,
    Experts,
    FeedForward,
    GatedDelta,
    Gather,
    Linear,
    ModelSpec,
    Norm,
    Slice,
    Sum,
    Weight,
)
from loadstone.model.stage import Stack, StageSpec

_PANEL_ROWS = 32  # A matrix is padded to a multiple of this.


def most_ranks(spec: ModelSpec) -> int:
    """Each needs a query head, a key head of a recurrent layer, and a row of every matrix that is cut."""

    def most(body: Body) -> int:
        match body:
            case Attention():
                return min(body.query.weight.shape[0] // body.head_size, body.output.weight.shape[0])
            case GatedDelta():
                return min(body.key.weight.shape[0] // body.head_size, body.output.weight.shape[0])
            case FeedForward():
                return min(body.down.weight.shape)
            case Experts():
                return most(body.experts[0])

    return min(spec.vocab_size, *map(most, spec.bodies))


class Rank:
    def __init__(self, share: Share, tensors: Mapping[Weight, Tensor]) -> None:
        self._rank, self._ranks, self._tensors = share.rank, share.ranks, tensors
        self._turn = share.layers.start

    def of(self, stage: StageSpec) -> StageSpec:
        vocabulary = self._row_portions(stage.vocab_size)
        head = stage.head and replace(stage.head, linear=self._gathered(stage.head.linear, vocabulary))
        encoder, decoder = (stack and self._stack(stack) for stack in (stage.encoder, stage.decoder))
        return replace(stage, encoder=encoder, decoder=decoder, head=head)

    def _stack(self, stack: Stack) -> Stack:
        layers = []
        for layer in stack.layers:
            layers.append(tuple(map(self._block, layer)))
            self._turn += 1
        return replace(stack, embedding=stack.embedding and self._embedding(stack.embedding), layers=tuple(layers))

    def _embedding(self, embedding: Embedding) -> Embedding:
        rows, inputs = self._row_portions(embedding.table.shape[0])[self._rank], embedding.layer_inputs
        inputs = inputs and replace(inputs, embedding=self._embedding(inputs.embedding))
        return replace(embedding, table=_slice(embedding.table, 0, rows), layer_inputs=inputs)

    def _block(self, block: Block) -> Block:
        match block.body:
            case Attention():
                return replace(block, body=self._attention(block.body))
            case GatedDelta():
                return replace(block, body=self._gated_delta(block.body))
            case FeedForward():
                shares = self._inner_portions([block.body]) or self._row_portions(block.body.up.weight.shape[0])
                return replace(block, body=self._feed_forward(block.body, shares))
            case Experts():
                return replace(block, body=self._experts(block.body))

    def _attention(self, attention: Attention) -> Attention:
        size, bias = attention.head_size, attention.position_bias
        heads, kv_heads = (linear.weight.shape[0] // size for linear in (attention.query, attention.key))
        queries = query_portions(heads, kv_heads, self._ranks)
        kv_rows = times(kv_portions(kv_heads, self._ranks)[self._rank], size)
        query, query_columns = self._heads(
            attention.query, attention.query_norm, times(queries[self._rank], size), size
        )
        key, key_columns = self._heads(attention.key, attention.key_norm, kv_rows, size)
        return replace(
            attention,
            query=query,
            key=key,
            value=_rows(attention.value, kv_rows),
            output=self._closing(attention.output, [times(each, size) for each in queries]),
            position_bias=bias and replace(bias, table=_slice(bias.table, 1, queries[self._rank])),
            query_columns=query_columns,
            key_columns=key_columns,
            gate=attention.gate and _rows(attention.gate, times(queries[self._rank], size)),
            sinks=attention.sinks and _slice(attention.sinks, 0, queries[self._rank]),
        )

    def _gated_delta(self, body: GatedDelta) -> GatedDelta:
        """Every weight but the norm's has equally many rows for each key head."""
        heads = body.key.weight.shape[0] // body.head_size
        shares = kv_portions(heads, self._ranks)

        def own(weight: Weight) -> range:
            return times(shares[self._rank], weight.shape[0] // heads)

        query, key, value, gate, strength, decay = (_rows(linear, own(linear.weight)) for linear in body.inputs)
        bias, rates, *filters = (_slice(it, 0, own(it)) for it in (body.decay_bias, body.decay_rates, *body.filters))
        output = self._closing(body.output, [times(each, body.value.weight.shape[0] // heads) for each in shares])
        return GatedDelta(
            *(query, key, value, gate, strength, decay, bias, rates),
            filters=(filters[0], filters[1], filters[2]),
            norm=body.norm,
            output=output,
            head_size=body.head_size,
            cache=body.cache,
        )

    def _heads(self, linear: Linear, norm: Norm | None, own: range, size: int) -> tuple[Linear, range | None]:
        """A norm over all heads needs the whole row, and only then can the rank keep its own columns."""
        if norm is None or (norm.weight and norm.weight.shape[0] <= size):
            return _rows(linear, own), None
        return self._gathered(linear, self._row_portions(linear.weight.shape[0])), own

    def _feed_forward(self, body: FeedForward, shares: Sequence[range]) -> FeedForward:
        own = shares[self._rank]
        gate, up = body.gate and _rows(body.gate, own), _rows(body.up, own)
        inputs = body.layer_inputs and body.layer_inputs[own.start : own.stop]
        return replace(body, gate=gate, up=up, down=self._closing(body.down, shares), layer_inputs=inputs)

    def _experts(self, body: Experts) -> Experts:
        """Experts that cannot be cut by columns are shared out whole, since they have no input in common to gather."""
        if shares := self._inner_portions(body.experts):
            return replace(body, experts=tuple(self._feed_forward(each, shares) for each in body.experts), summed=True)
        own = portions(len(body.experts), self._ranks, turn=self._turn)[self._rank]
        return replace(body, experts=body.experts[own.start : own.stop], first=own.start, summed=True)

    def _closing(self, linear: Linear, inputs: Sequence[range]) -> Linear:
        """A product whose input lies on the ranks in these shares."""
        unit = column_unit([self._tensors[linear.weight]])
        if unit and all(each.start % unit == 0 for each in inputs):
            return Linear(_slice(linear.weight, 1, inputs[self._rank]), None if self._rank else linear.bias, Sum())
        return self._gathered(linear, self._row_portions(linear.weight.shape[0]), inputs)

    def _gathered(self, linear: Linear, outputs: Sequence[range], inputs: Sequence[range] = ()) -> Linear:
        joining = Gather(tuple(map(len, outputs)), tuple(map(len, inputs)))
        return replace(_rows(linear, outputs[self._rank]), joining=joining)

    def _inner_portions(self, bodies: Sequence[FeedForward]) -> list[range] | None:
        """None if blocks are too few to share, or if a group's columns may lie anywhere."""
        inner, unit = bodies[0].up.weight.shape[0], column_unit(self._tensors[body.down.weight] for body in bodies)
        if unit is None:
            return None
        if unit == 1:
            return self._row_portions(inner)
        shares = portions(inner, self._ranks, unit, self._turn)
        return shares if is_fair(shares) else None

    def _row_portions(self, rows: int) -> list[range]:
        shares = portions(rows, self._ranks, _PANEL_ROWS)
        return shares if is_fair(shares) else portions(rows, self._ranks)


def _rows(linear: Linear, rows: range) -> Linear:
    return Linear(_slice(linear.weight, 0, rows), linear.bias and _slice(linear.bias, 0, rows))


def _slice(weight: Weight, axis: int, span: range) -> Slice:
    shape = (*weight.shape[:axis], len(span), *weight.shape[axis + 1 :])
    return Slice(weight.hf, weight.gguf, shape, whole=weight, axis=axis, first=span.start)
