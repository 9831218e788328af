"""The tensors that each layer is stored in."""

import re
from typing import NamedTuple

from loadstone.families.registry import Description
from loadstone.model.spec import Weight, parts_of


class StoredTensor(NamedTuple):
    name: str
    encoding: str
    shape: tuple[int, ...]
    nbytes: int


StoredLayers = dict[str, list[StoredTensor]]
"""Layers and tensors have the names of a Hugging Face folder, such as model.layers.0, whatever the file."""


def stored_layers(model: Description) -> StoredLayers:
    spec, checkpoint = model.spec, model.checkpoint
    layers: dict[str, dict[str, StoredTensor]] = {}
    for weight in parts_of((*(spec.encoder.layers if spec.encoder else ()), *spec.layers), Weight):
        tensor = checkpoint.tensors.get(weight.source(checkpoint.layout).name)
        if tensor is not None and (layer := re.match(r".*?\.\d+(?=\.)", weight.hf.name)):
            stored = StoredTensor(weight.hf.name, tensor.encoding, tensor.shape, tensor.nbytes)
            layers.setdefault(layer[0], {})[tensor.name] = stored
    return {name: sorted(tensors.values()) for name, tensors in layers.items()}
