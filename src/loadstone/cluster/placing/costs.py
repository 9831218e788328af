"""How long some of a model takes over a step, at a machine's speeds. Nothing is read or run."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Literal, NamedTuple

from loadstone.backends.native.memory import head_bytes
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import unadapted
from loadstone.cluster.placing.probe import bytes_per_weight
from loadstone.cluster.placing.speeds import Curve, Speeds
from loadstone.model.spec import (
    Attention,
    Block,
    Experts,
    FeedForward,
    GatedDelta,
    Linear,
    ModelSpec,
    Weight,
    last_keeper,
    parts_of,
)
from loadstone.model.step import PAGE_TOKENS, Piece, Step

Rows = Literal["tokens", "outputs", "encoded"]
"""Which of a step's tokens go through something: all, those that need logits, or those that the encoder reads."""


class Product(NamedTuple):
    """Its amount is a number of weights."""

    rows: Rows
    encoding: str
    used: float = 1
    """The share of those that one token meets, which is less than all among experts."""


class Attending(NamedTuple):
    """Its amount is the number of values in one token's keys."""

    rows: Rows
    sharers: int
    window: int | None
    of_encoder: bool
    value_bytes: float
    """In the cache."""


Work = Counter[Product | Attending]


def layer_work(spec: ModelSpec, tensors: Mapping[Weight, Tensor]) -> list[Work]:
    """For each layer, counted as a Share does: with the embedding before it, and the head after the last."""

    def products(whole: object, rows: Rows, used: float = 1) -> Work:
        work: Work = Counter()
        for linear in parts_of(whole, Linear):
            work[Product(rows, unadapted(tensors[linear.weight]).encoding, used)] += math.prod(linear.weight.shape)
        return work

    def of_block(block: Block, rows: Rows, closing: Rows) -> Work:
        match body := block.body:
            case FeedForward():
                return products(body, rows)
            case Experts():
                return products(body.router, rows) + products(body.experts, rows, body.active / len(body.experts))
            case GatedDelta():
                return products(body.inputs, rows) + products(body.output, closing)
            case Attention():
                group, keys = spec.cache_groups[body.cache.group], body.key.weight.shape[0]
                sharers = body.query.weight.shape[0] // keys
                width = head_bytes(group) / (2 * PAGE_TOKENS * group.head_size)
                attending = Counter[Product | Attending](
                    {Attending(rows, sharers, group.window, group.of_encoder, width): keys}
                )
                crossed = products(body.remembered if body.crosses else (), "encoded")
                return products(body.inputs, rows) + crossed + products(body.output, closing) + attending

    def of_layer(blocks: Iterable[Block], rows: Rows) -> Work:
        return total(of_block(block, rows, rows) for block in blocks)

    last, decoder = last_keeper(spec.layers), list[Work]()
    rows: Rows = "tokens"
    for layer in spec.layers:
        decoder.append(Counter())
        for block in layer:
            closing = "outputs" if block is last else rows
            decoder[-1] += of_block(block, rows, closing)
            rows = closing
    decoder[0] += products(spec.embedding, "tokens")
    decoder[-1] += products(spec.head, "outputs")
    return [of_layer(layer, "encoded") for layer in (spec.encoder.layers if spec.encoder else ())] + decoder


def total(works: Iterable[Work]) -> Work:
    whole: Work = Counter()
    for work in works:
        whole.update(work)
    return whole


@dataclass(frozen=True)
class Load:
    """All that the time of a step depends on."""

    rows: Mapping[Rows, int]
    pieces: Sequence[Piece]
    encodings: Sequence[Piece]

    @classmethod
    def of(cls, step: Step) -> "Load":
        tokens, encoded = (sum(len(piece.token_ids) for piece in each) for each in (step.pieces, step.encodings))
        outputs = sum(piece.outputs for piece in step.pieces)
        return cls({"tokens": tokens, "outputs": outputs, "encoded": encoded}, step.pieces, step.encodings)


class Prices:
    """What one unit of each kind of work costs on a machine."""

    def __init__(self, speeds: Speeds) -> None:
        self.speeds = speeds
        self._per_weight, self._per_key = cache(self._weight_seconds), cache(self._key_seconds)

    def seconds(self, work: Work, load: Load) -> float:
        """In the kernels alone."""
        return sum(amount * self.price(kind, load) for kind, amount in work.items())

    def price(self, kind: Product | Attending, load: Load) -> float:
        if isinstance(kind, Product):
            return self._per_weight(kind, load.rows[kind.rows])
        seconds, per_key, (rows, sharers, window, of_encoder, width) = 0.0, self._per_key, kind
        for piece in load.encodings if rows == "encoded" else load.pieces:
            if not (count := piece.outputs if rows == "outputs" else len(piece.token_ids)):
                continue
            keys = piece.encoded if of_encoder else piece.start + len(piece.token_ids) - (count - 1) / 2
            seconds += per_key(count * sharers, width) * (window if window and window < keys else keys)
        return seconds

    def _weight_seconds(self, kind: Product, rows: int) -> float:
        if not rows:
            return 0
        curves, touched = self.speeds.products, 1 - (1 - kind.used) ** rows
        arithmetic = _seconds_along(
            curves.get(kind.encoding) or next(iter(curves.values())), rows * kind.used / touched
        )
        return touched * max(arithmetic, bytes_per_weight(kind.encoding) / self.speeds.bandwidth)

    def _key_seconds(self, rows: int, width: float) -> float:
        """For a key and a value. The arithmetic was timed with 16 bits, and 8 are no slower."""
        return 2 * max(_seconds_along(self.speeds.attention, rows), width / self.speeds.bandwidth)


def _seconds_along(curve: Curve, rows: float) -> float:
    """For one weight to meet this many rows: on straight lines between the points, and at the nearest's rate beyond."""
    for (fewer, slower), (more, faster) in itertools.pairwise(curve):
        if fewer <= rows <= more:
            return ((more - rows) * fewer / slower + (rows - fewer) * more / faster) / (more - fewer)
    return rows / curve[0 if rows < curve[0][0] else -1][1]


USUAL_LOAD = Load.of(Step((Piece((0,), 255, (), 1, encoded=128),) * 8, (Piece((0,) * 8, 0, (), 0, encoded=128),)))
"""A few sequences that decode, and an encoder's prompts spread over their steps. Stages are balanced for this."""


def layer_seconds(works: Sequence[Work], speeds: Speeds, load: Load = USUAL_LOAD) -> list[float]:
    prices = Prices(speeds)
    return [prices.seconds(work, load) for work in works]
