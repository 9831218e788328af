"""A model as frozen data. Families write it; the audit, the forward pass and the back ends read it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeVar

from loadstone.checkpoint import Layout
from loadstone.checkpoint.views import Strides
from loadstone.errors import Problem

T = TypeVar("T")

Activation = Literal["silu", "relu", "gelu", "gelu_tanh", "sigmoid", "clamped_swiglu"]
"""The last needs a gate g for its value u, and is g * sigmoid(1.702 * g) * (u + 1), with g and |u| cut off at 7."""
CacheType = Literal["float16", "int8"]


@dataclass(frozen=True)
class Source:
    """Where one layout keeps a weight. The name is empty if that layout has no place for it."""

    name: str
    whole: tuple[int, ...] | None = None
    """The shape of the tensor, after any transposing, if the weight is only some of its rows or is shaped otherwise."""
    first_row: int = 0
    """A vector's rows are its values, counted through the whole tensor."""
    transposed: bool = False
    """Of a stack, each matrix is."""
    plus: float = 0.0
    times: float = 1.0
    is_logarithm: bool = False
    """A value is `plus + times * stored`, or `plus + times * exp(stored)`."""
    row_strides: Strides = ()
    """From `first_row` on, if the weight's rows do not follow each other."""
    column_strides: Strides = ()


@dataclass(frozen=True)
class Weight:
    """One tensor that the model needs. A tied head is a second reference to the same weight."""

    hf: Source
    gguf: Source
    shape: tuple[int, ...]
    if_missing: Problem | None = field(default=None, compare=False)
    """What to tell the user, when the family knows better than "it is missing"."""
    tied_name: str = field(default="", compare=False)
    """What transformers calls this use of the weight, if that is not where it is stored. Adapters go by it."""

    def __hash__(self) -> int:  # A large mixture of experts has tens of thousands of weights.
        return hash((self.hf.name, self.hf.first_row))

    def source(self, layout: Layout) -> Source:
        return self.gguf if layout == "gguf" else self.hf

    def stored_shape(self, layout: Layout) -> tuple[int, ...]:
        source = self.source(layout)
        shape = source.whole or self.shape
        return (*shape[:-2], *shape[-2:][::-1]) if source.transposed else shape


@dataclass(frozen=True, kw_only=True)
class Slice(Weight):
    """One rank's rows or columns of a weight. Only the tensor-parallel cut makes these, or Sums and Gathers."""

    whole: Weight
    axis: int
    first: int

    __hash__ = Weight.__hash__


@dataclass(frozen=True)
class Sum:
    """Each rank has some of a matrix's columns, and their products are added up."""


@dataclass(frozen=True)
class Gather:
    """Each rank has some of a matrix's rows, and their products are set side by side."""

    outputs: tuple[int, ...]
    """How many each rank has."""
    inputs: tuple[int, ...] = ()
    """The same, if the input must be gathered first."""


@dataclass(frozen=True)
class Linear:
    weight: Weight
    """Outputs by inputs."""
    bias: Weight | None = None
    joining: Sum | Gather | None = None


@dataclass(frozen=True)
class Norm:
    weight: Weight | None
    """As wide as what is normalised: a whole row, or one head."""
    epsilon: float
    bias: Weight | None = None
    centred: bool = False
    """Whether the mean is subtracted first, which makes an RMS norm a layer norm."""
    head_size: int | None = None
    """For one without a weight that takes each head by itself."""


@dataclass(frozen=True)
class Frequencies:
    values: tuple[float, ...]
    """Radians per position, for each pair of a head's values. Values beyond the pairs do not turn."""
    divisors: Weight | None = None
    """How GGUF spells Llama 3's scaling and LongRoPE."""


@dataclass(frozen=True)
class Rotary:
    frequencies: Frequencies
    scale: float = 1.0
    adjacent: bool = False
    """Whether a pair is two neighbours, or one value from each half of those that turn."""
    long_frequencies: Frequencies | None = None
    """For all positions of a sequence that has more than `long_after` tokens."""
    long_after: int | None = None


@dataclass(frozen=True)
class PositionBias:
    """Added to attention scores, by how far a key lies from its query."""

    table: Weight
    """Buckets by heads."""
    buckets: tuple[int, ...]
    """For key position less query position, from -n to n. Greater distances share the ends."""


@dataclass(frozen=True)
class Recurrence:
    """What a gated delta rule keeps for each key head."""

    sharers: int
    """Its value heads."""
    value_size: int
    taps: int
    """Of the convolution."""


@dataclass(frozen=True)
class CacheGroup:
    """Layers that keep state of one shape for the same tokens, and so share a page table."""

    layers: int
    kv_heads: int
    head_size: int
    window: int | None = None
    """How many positions a token sees, its own included. Older ones need not be kept."""
    of_encoder: bool = False
    """Whether the tokens are the encoder's. All of those are visible to every query."""
    dtype: CacheType = "float16"
    recurrence: Recurrence | None = None
    """A page then has the state at its start, and what each of its tokens adds, all in float32.

    So a token needs only the page of the one before it, which is a window of 2, and a step can be repeated or taken
    back. Pages that a piece only passes through may be NO_PAGE.
    """


@dataclass(frozen=True)
class CacheSlot:
    group: int
    layer: int


SharingRole = Literal["lends", "borrows", "recomputes"]


@dataclass(frozen=True)
class Sharing:
    """Of keys and values among layers. Those that borrow have the lender's cache slot, key, value and norms."""

    name: str
    role: SharingRole
    """The last is for the first to borrow in a stage without the lender, from which it takes that layer's input."""


@dataclass(frozen=True)
class Attention:
    query: Linear
    key: Linear
    value: Linear
    """It may be the key."""
    output: Linear
    head_size: int
    scale: float
    cache: CacheSlot
    rotary: Rotary | None = None
    query_norm: Norm | None = None
    key_norm: Norm | None = None
    soft_cap: float | None = None
    position_bias: PositionBias | None = None
    crosses: bool = False
    """Whether the keys and values are made from the encoder's output."""
    query_columns: range | None = None
    key_columns: range | None = None
    """This rank's, where they are gathered for a norm over all heads."""
    value_norm: Norm | None = None
    gate: Linear | None = None
    """The heads' results are multiplied by its sigmoid."""
    sinks: Weight | None = None
    """For each head, the score of one more key, whose value is zero."""
    sharing: Sharing | None = None
    is_paired_anew: bool = False
    """Whether GGUF's converter has reordered the rows of queries and keys, to make rotary pairs neighbours."""

    @property
    def sharing_role(self) -> SharingRole | None:
        return self.sharing.role if self.sharing else None

    @property
    def keeps_own(self) -> bool:
        """Whether its keys and values come from its own input."""
        return not self.crosses and self.sharing_role in (None, "lends")

    @property
    def remembered(self) -> tuple[Linear, ...]:
        return (self.key,) if self.value == self.key else (self.key, self.value)

    @property
    def inputs(self) -> tuple[Linear, ...]:
        """The products of its input."""
        return self.query, *(self.remembered if self.keeps_own else ()), *([self.gate] if self.gate else ())


@dataclass(frozen=True)
class GatedDelta:
    """Each value head has a matrix S. A token makes it decay, moves S^T key towards its value, and reads S^T query.

    Queries, keys and values first pass a causal convolution and SiLU. Keys then get the length 1, and queries
    1 / sqrt(head size). The block's result is output(norm(reading) * silu(gate)).
    """

    query: Linear
    key: Linear
    value: Linear
    gate: Linear
    strength: Linear
    """Its sigmoid is how far the state is moved."""
    decay: Linear
    """The state is multiplied by exp(-decay_rates * softplus(decay + decay_bias))."""
    decay_bias: Weight
    decay_rates: Weight
    filters: tuple[Weight, Weight, Weight]
    """Vectors for the query, key and value: each channel's taps, oldest first."""
    norm: Norm
    output: Linear
    head_size: int
    """Of queries and keys."""
    cache: CacheSlot

    @property
    def inputs(self) -> tuple[Linear, ...]:
        return self.query, self.key, self.value, self.gate, self.strength, self.decay


@dataclass(frozen=True)
class FeedForward:
    """down(activation(gate(x)) * up(x)), or without a gate, down(activation(up(x)))"""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation
    share: Linear | None = None
    """It has one row, whose sigmoid scales what goes into `down`."""
    layer_inputs: range | None = None
    """The columns of the embedding's `layer_inputs` that scale it."""


@dataclass(frozen=True)
class Experts:
    """Each token goes through the `active` experts that the router rates highest, weighted by its softmax."""

    router: Linear
    experts: tuple[FeedForward, ...]
    active: int
    normalised: bool
    """Whether the chosen experts' weights are made to sum to one."""
    summed: bool = False
    """Whether ranks add up their results. Each has a slice of every expert, or whole ones from `first` on."""
    first: int = 0
    router_norm: Norm | None = None
    """What the router reads the hidden states through, in place of the block's input norm."""
    scales: Weight | None = None
    """A factor for each expert's result."""


Mixer = Attention | GatedDelta
"""A body through which tokens affect each other."""
Body = Attention | GatedDelta | FeedForward | Experts


@dataclass(frozen=True)
class Block:
    """sum_scale * sum_norm(x + scale * output_norm(body(input_norm(x))))"""

    body: Body
    input_norm: Norm | None = None
    output_norm: Norm | None = None
    sum_norm: Norm | None = None
    scale: float = 1.0
    sum_scale: Weight | None = None
    """One number."""
    beside: bool = False
    """Whether it reads the same x as the block before it. The sum then has the results of both."""
    joint_norm: Norm | None = None
    """Over the results of blocks that stand side by side, before x is added. The last of them has it."""


Layer = tuple[Block, ...]


@dataclass(frozen=True)
class Embedding:
    """projection(scale * table[token]) + positions[position]"""

    table: Weight
    scale: float = 1.0
    projection: Linear | None = None
    positions: Weight | None = None
    layer_inputs: "LayerInputs | None" = None

    @property
    def tables(self) -> list[Weight]:
        of_layers = self.layer_inputs.embedding.tables if self.layer_inputs else []
        return [self.table, *([self.positions] if self.positions else []), *of_layers]


@dataclass(frozen=True)
class LayerInputs:
    """scale * (embedding(token) + norm(projection_scale * projection(x))), of which each layer takes some columns."""

    embedding: Embedding
    projection: Linear
    projection_scale: float
    norm: Norm
    scale: float


@dataclass(frozen=True)
class Head:
    """cap * tanh(linear(scale * projection(x)) / cap)"""

    linear: Linear
    scale: float = 1.0
    projection: Linear | None = None
    soft_cap: float | None = None


@dataclass(frozen=True)
class Encoder:
    """Reads the whole prompt at once. The decoder then starts a text of its own."""

    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm
    start_token: int


@dataclass(frozen=True)
class ModelSpec:
    embedding: Embedding
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    head: Head
    cache_groups: tuple[CacheGroup, ...]
    context_length: int
    context_limit: int
    """What a user may raise the context length to."""
    encoder: Encoder | None = None

    @property
    def vocab_size(self) -> int:
        """Rows of the head, with any that pad the tokenizer's vocabulary."""
        return self.head.linear.weight.shape[0]

    @property
    def all_layers(self) -> tuple[Layer, ...]:
        """An encoder's come first."""
        return (*(self.encoder.layers if self.encoder else ()), *self.layers)

    @property
    def bodies(self) -> list[Body]:
        return [block.body for layer in self.all_layers for block in layer]

    @property
    def long_after(self) -> int | None:
        """The length beyond which a sequence changes its rotary frequencies, and so must be computed again."""
        rotaries = (body.rotary for body in self.bodies if isinstance(body, Attention) and body.rotary)
        return next((rotary.long_after for rotary in rotaries if rotary.long_after), None)

    def with_cache_type(self, dtype: CacheType) -> "ModelSpec":
        groups = tuple(group if group.recurrence else replace(group, dtype=dtype) for group in self.cache_groups)
        return self if groups == self.cache_groups else replace(self, cache_groups=groups)  # `weights` is slow to find.

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        """Each weight once. Found by walking the spec, so that none can be used and yet escape the audit."""
        return tuple(dict.fromkeys(parts_of(self, Weight)))


def last_keeper(layers: Sequence[Layer]) -> Block:
    """The last block that leaves something in the cache. After it, only tokens that need logits must go on."""

    def keeps(body: Body) -> bool:
        borrows = isinstance(body, Attention) and body.sharing_role == "borrows"
        return isinstance(body, Mixer) and not borrows

    return next(block for layer in reversed(layers) for block in reversed(layer) if keeps(block.body))


def parts_of(whole: object, kind: type[T]) -> Iterator[T]:
    """All parts of one kind, at any depth."""
    pending = [whole]
    while pending:
        part = pending.pop()
        if isinstance(part, kind):
            yield part
        elif isinstance(part, tuple):
            if part and not isinstance(part[0], int | float):
                pending += reversed(part)
        elif hasattr(part, "__dataclass_fields__"):
            pending += filter(None, reversed(vars(part).values()))
