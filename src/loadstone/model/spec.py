"""A model as frozen data. Families write it; the audit, the forward pass and the back ends read it."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, is_dataclass
from functools import cached_property

from loadstone.checkpoint import Layout
from loadstone.errors import Problem


@dataclass(frozen=True)
class Weight:
    """One tensor that the model needs. A tied head is a second reference to the same weight."""

    hf_name: str
    gguf_name: str
    shape: tuple[int, ...]
    if_missing: Problem | None = field(default=None, compare=False)
    """What to tell the user, when the family knows better than "it is missing"."""

    def name_in(self, layout: Layout) -> str:
        return self.gguf_name if layout == "gguf" else self.hf_name


@dataclass(frozen=True)
class Linear:
    weight: Weight
    """Outputs by inputs."""
    bias: Weight | None = None


@dataclass(frozen=True)
class RmsNorm:
    weight: Weight
    """As wide as what is normalised: a whole row, or one head."""
    epsilon: float


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """Radians per position, for each pair of a head's values."""
    scale: float = 1.0
    adjacent: bool = False
    """Whether a pair is two neighbours, or one value from each half of the head."""
    divisors: Weight | None = None
    """Stored divisors of the frequencies, which is how GGUF spells Llama 3's scaling."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers that keep state of one shape for the same tokens, and so share a page table."""

    layers: int
    kv_heads: int
    head_size: int


@dataclass(frozen=True)
class CacheSlot:
    group: int
    layer: int


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    output: Linear
    head_size: int
    scale: float
    rotary: Rotary
    cache: CacheSlot
    query_norm: RmsNorm | None = None
    key_norm: RmsNorm | None = None


@dataclass(frozen=True)
class FeedForward:
    """down(silu(gate(x)) * up(x))"""

    gate: Linear
    up: Linear
    down: Linear


@dataclass(frozen=True)
class Layer:
    mixer_norm: RmsNorm
    mixer: Attention
    feed_forward_norm: RmsNorm
    feed_forward: FeedForward


@dataclass(frozen=True)
class ModelSpec:
    embedding: Weight
    layers: tuple[Layer, ...]
    final_norm: RmsNorm
    head: Linear
    cache_groups: tuple[CacheGroup, ...]
    context_length: int
    context_limit: int
    """What a user may raise the context length to."""

    @property
    def vocab_size(self) -> int:
        """Rows of the head, with any that pad the tokenizer's vocabulary."""
        return self.head.weight.shape[0]

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Each weight once. Found by walking the spec, so that none can be used and yet escape the audit."""
        return tuple(dict.fromkeys(_weights_in(self)))


def _weights_in(part: object) -> Iterator[Weight]:
    if isinstance(part, Weight):
        yield part
    elif isinstance(part, tuple):
        for item in part:
            if not isinstance(item, float):
                yield from _weights_in(item)
    elif is_dataclass(part):
        for member in fields(part):
            yield from _weights_in(getattr(part, member.name))
