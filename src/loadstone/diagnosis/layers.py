"""The tensors that each layer is stored in."""

from typing import NamedTuple

from loadstone.families import Description
from loadstone.model.share import layer_names
from loadstone.model.spec import Layer, Weight, parts_of


class StoredTensor(NamedTuple):
    name: str
    encoding: str
    shape: tuple[int, ...]
    nbytes: int


StoredLayers = dict[str, list[StoredTensor]]
"""Layers and tensors have the names of a Hugging Face folder, such as model.layers.0, whatever the file."""


def stored_layers(model: Description) -> StoredLayers:
    spec, checkpoint = model.spec, model.checkpoint

    def stored(name: str, layer: Layer) -> list[StoredTensor]:
        own = (weight for weight in parts_of(layer, Weight) if weight.hf.name.startswith(f"{name}."))
        names = {weight.source(checkpoint.layout).name: weight.hf.name for weight in own}
        found = ((shown, checkpoint.tensors[each]) for each, shown in names.items() if each in checkpoint.tensors)
        return sorted(StoredTensor(shown, tensor.encoding, tensor.shape, tensor.nbytes) for shown, tensor in found)

    return {name: stored(name, layer) for name, layer in zip(layer_names(spec), spec.all_layers, strict=True)}
