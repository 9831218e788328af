"""What one process runs of a model. The whole model is a stage too."""

from dataclasses import dataclass
from functools import cached_property

from loadstone.model.regions import Region
from loadstone.model.spec import Body, CacheGroup, Embedding, Head, Layer, ModelSpec, Norm, Weight, parts_of

LAYER_INPUTS = "layer inputs"

Carried = tuple[tuple[str, int], ...]
"""The names and widths of what later layers need beside the hidden states: LAYER_INPUTS, and lenders' inputs."""


@dataclass(frozen=True)
class Stack:
    """Consecutive layers of the encoder, or of the decoder."""

    embedding: Embedding | None
    """Without one, the stage before hands on the hidden states."""
    layers: tuple[Layer, ...]
    final_norm: Norm | None
    takes: Carried = ()
    gives: Carried = ()
    """Between stages, these are more columns of the hidden states."""


@dataclass(frozen=True)
class StageSpec:
    encoder: Stack | None
    """In every stage of a model that has one. After its last layer it is empty, and only carries its output on."""
    decoder: Stack | None
    head: Head | None
    cache_groups: tuple[CacheGroup, ...]
    """Numbered as in the whole model, with room for this stage's layers and heads alone."""
    regions: tuple[Region, ...]
    """What each of those groups holds of the whole model's."""
    width: int
    """Of the hidden states."""
    vocab_size: int

    @property
    def taken_width(self) -> int:
        """Of what the stage before hands on."""
        return self.width + sum(width for _, width in (self.decoder.takes if self.decoder else ()))

    @property
    def carried_width(self) -> int:
        """Of all that a pass holds on to beside the hidden states, at most."""
        if not (stack := self.decoder):
            return 0
        inputs = stack.embedding and stack.embedding.layer_inputs
        held = dict(stack.takes + stack.gives) | ({LAYER_INPUTS: inputs.embedding.table.shape[1]} if inputs else {})
        return sum(held.values())

    @property
    def bodies(self) -> list[Body]:
        stacks = (stack for stack in (self.encoder, self.decoder) if stack)
        return [block.body for stack in stacks for layer in stack.layers for block in layer]

    @cached_property
    def weights(self) -> tuple[Weight, ...]:
        return tuple(dict.fromkeys(parts_of((self.encoder, self.decoder, self.head), Weight)))


def as_stage(spec: ModelSpec | StageSpec) -> StageSpec:
    if isinstance(spec, StageSpec):
        return spec
    encoder, groups, widening = spec.encoder, spec.cache_groups, spec.embedding.projection
    return StageSpec(
        encoder=Stack(encoder.embedding, encoder.layers, encoder.final_norm) if encoder else None,
        decoder=Stack(spec.embedding, spec.layers, spec.final_norm),
        head=spec.head,
        cache_groups=groups,
        regions=tuple(Region(index, range(each.layers), range(each.kv_heads)) for index, each in enumerate(groups)),
        width=widening.weight.shape[0] if widening else spec.embedding.table.shape[1],
        vocab_size=spec.vocab_size,
    )
