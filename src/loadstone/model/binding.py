"""Finds each weight's values among a checkpoint's tensors. Nothing is read."""

import math

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint import Checkpoint, Tensor
from loadstone.checkpoint.views import computed, part, picked, reordered, transposed
from loadstone.model.spec import ModelSpec, Source, Weight


def bind(spec: ModelSpec, checkpoint: Checkpoint) -> dict[Weight, Tensor]:
    """For a checkpoint that has passed the audit. Each tensor has its weight's shape."""
    sources = ((weight, weight.source(checkpoint.layout)) for weight in spec.weights)
    return {weight: taken(checkpoint.tensors[source.name], source, weight) for weight, source in sources}


def taken(stored: Tensor, source: Source, weight: Weight) -> Tensor:
    first = source.first_row
    if source.transposed and len(stored.shape) == 3:
        matrix, first = divmod(first, stored.shape[2])
        stored = part(stored, matrix * stored.shape[1], stored.shape[1])
    tensor = transposed(stored) if source.transposed else stored
    if len(weight.shape) != len(tensor.shape) and 1 in (len(weight.shape), len(tensor.shape)):
        whole = tensor
        tensor = computed(whole.name, (*weight.shape[:-1], math.prod(whole.shape)), whole.to_float32)
    if source.row_strides:
        tensor = picked(tensor, first, source.row_strides)
    elif source.whole:
        tensor = part(tensor, first, weight.shape[0])
    if source.column_strides:
        tensor = reordered(tensor, source.column_strides)
    if (source.plus, source.times, source.is_logarithm) == (0, 1, False):
        return tensor

    def values() -> NDArray[np.float32]:
        each = tensor.to_float32()
        return np.asarray((np.exp(each) if source.is_logarithm else each) * source.times + source.plus, np.float32)

    return computed(tensor.name, tensor.shape, values)
