"""Finds each weight's values among a checkpoint's tensors. Nothing is read."""

from loadstone.checkpoint import Checkpoint, Tensor
from loadstone.checkpoint.views import computed, part, transposed
from loadstone.model.spec import ModelSpec, Source, Weight


def bind(spec: ModelSpec, checkpoint: Checkpoint) -> dict[Weight, Tensor]:
    """For a checkpoint that has passed the audit. Each tensor has its weight's shape."""
    sources = ((weight, weight.source(checkpoint.layout)) for weight in spec.weights)
    return {weight: taken(checkpoint.tensors[source.name], source, weight) for weight, source in sources}


def taken(stored: Tensor, source: Source, weight: Weight) -> Tensor:
    whole = transposed(stored) if source.transposed else stored
    rows = part(whole, source.first_row, weight.shape[0]) if source.whole else whole
    return computed(rows.name, rows.shape, lambda: rows.to_float32() + source.plus) if source.plus else rows
