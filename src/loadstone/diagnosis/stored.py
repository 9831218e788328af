"""What a model's files hold of it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from loadstone.checkpoint import Checkpoint, Tensor
from loadstone.checkpoint.encodings import BLOCKS, UNQUANTISED
from loadstone.checkpoint.views import Adapted
from loadstone.model.spec import ModelSpec

_LONGEST_BLOCK = 256


def parameter_count(spec: ModelSpec) -> int:
    """As transformers counts them, so a tied head adds nothing."""
    shapes = {weight.hf.name: weight.stored_shape("hf") for weight in spec.weights if weight.hf.name}
    return sum(map(math.prod, shapes.values()))


def used_tensors(spec: ModelSpec, checkpoint: Checkpoint) -> list[Tensor]:
    """Those that the model reads, with an adapter's factors apart from their base."""
    names = dict.fromkeys(weight.source(checkpoint.layout).name for weight in spec.weights)
    wholes = (checkpoint.tensors[name] for name in names if name in checkpoint.tensors)
    parts = ((whole.base, whole.up, whole.down) if isinstance(whole, Adapted) else (whole,) for whole in wholes)
    return list({tensor.name: tensor for each in parts for tensor in each}.values())


@dataclass(frozen=True)
class Precision:
    weight_bits: float | None
    """Of whole numbers in small blocks that would round about as much. 16 for 16-bit floats, and None for wider."""
    activation_block: int | None
    """How many of a quantised matrix's 8-bit inputs share a scale, at most."""


def precision_of(tensors: Iterable[Tensor]) -> Precision:
    matrices = [each.base if isinstance(each, Adapted) else each for each in tensors if len(each.shape) > 1]
    quantised = [matrix for matrix in matrices if matrix.encoding not in UNQUANTISED]
    if not quantised:
        return Precision(16 if any(matrix.encoding in ("F16", "BF16") for matrix in matrices) else None, None)
    sizes = [math.prod(matrix.shape) for matrix in quantised]
    # Each bit quarters the variance, so the coarsest types of a mix count most.
    variance = sum(size * 4.0 ** -_bits(matrix) for size, matrix in zip(sizes, quantised, strict=True)) / sum(sizes)
    blocks = (BLOCKS[each.encoding].values if each.encoding in BLOCKS else _LONGEST_BLOCK for each in quantised)
    return Precision(-math.log(variance, 4), max(blocks))


def _bits(matrix: Tensor) -> int:
    """FP8 spends half of its bits on an exponent, and 8-bit integers may have a single scale for a whole row."""
    return min(8 * matrix.nbytes // math.prod(matrix.shape), 5 if matrix.encoding.startswith("F8") else 7)
