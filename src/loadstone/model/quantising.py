"""Gives a float model's matrices the types of a mix. Nothing is read, and no family takes part."""

import re
from collections.abc import Iterator, Mapping

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.encodings import BLOCKS, FLOATS
from loadstone.checkpoint.quantising.mixes import Proportions, mixed_encodings
from loadstone.checkpoint.quantising.tensor import quantised
from loadstone.checkpoint.views import Adapted, adapted, unadapted
from loadstone.model.spec import Attention, Embedding, Experts, FeedForward, ModelSpec, Weight, parts_of

_LONE_EXPERT = re.compile(r"\.\d+\.weight$")


def in_mix(
    spec: ModelSpec, tensors: Mapping[Weight, Tensor], mix: str, family: str, threads: int | None
) -> dict[Weight, Tensor]:
    """An adapter's terms stay as they are, and so does a matrix that the mix leaves in floats."""
    named = list(_gguf_names(spec))
    by_name = mixed_encodings(mix, {name: weight.shape for name, weight in named}, _proportions(spec, family))
    # A tensor with several uses, such as a tied head, is held once, in the widest of their types.
    narrowest_first = sorted(named, key=lambda each: _width(by_name[each[0]]))
    encodings = {unadapted(tensors[weight]): by_name[name] for name, weight in narrowest_first}
    made = {base: quantised(base, kind, threads) for base, kind in encodings.items() if kind not in FLOATS}

    def changed(tensor: Tensor) -> Tensor:
        if isinstance(tensor, Adapted):
            return adapted(changed(tensor.base), tensor.up, tensor.down)
        return made.get(tensor, tensor)

    return {weight: changed(tensor) for weight, tensor in tensors.items()}


def _gguf_names(spec: ModelSpec) -> Iterator[tuple[str, Weight]]:
    """A mix goes by them. Where a family has no GGUF form, a matrix gets the name of its role."""
    roles: dict[Weight, str] = {}
    for embedding in parts_of(spec, Embedding):
        roles |= {embedding.positions: "position_embd.weight"} if embedding.positions else {}
    for index, layer in enumerate(spec.all_layers):
        for body in (block.body for block in layer):
            if isinstance(body, Attention):
                roles[body.value.weight] = f"blk.{index}.attn_v.weight"
                roles[body.output.weight] = f"blk.{index}.attn_output.weight"
            elif isinstance(body, FeedForward):
                roles[body.down.weight] = f"blk.{index}.ffn_down.weight"
    yield "output.weight", spec.head.linear.weight
    for weight in spec.weights:
        if len(weight.shape) == 2:
            yield _LONE_EXPERT.sub("_exps.weight", weight.gguf.name) or roles.get(weight, weight.hf.name), weight


def _proportions(spec: ModelSpec, family: str) -> Proportions:
    attention = next(body for body in spec.bodies if isinstance(body, Attention))
    experts = max((len(body.experts) for body in spec.bodies if isinstance(body, Experts)), default=0)
    return Proportions(
        family, len(spec.layers), experts, attention.query.weight.shape[0] // attention.key.weight.shape[0]
    )


def _width(encoding: str) -> float:
    return BLOCKS[encoding].nbytes / BLOCKS[encoding].values
