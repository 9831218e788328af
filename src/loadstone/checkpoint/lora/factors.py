"""The arithmetic of one adapted module, as tensors that are computed when they are read."""

import re
from collections.abc import Mapping

import numpy as np

from loadstone.checkpoint import views
from loadstone.checkpoint.tensor import Tensor

MAGNITUDE, BIAS = "lora_magnitude_vector", "lora_B.bias"

# GPT-2's Conv1D layers, which keep their weights as (inputs, outputs).
_CONV1D = re.compile(r"\.(c_attn|c_proj|c_fc)$")
_EMBEDDING = re.compile(r"(^|\.)(embed_(tokens(_per_layer)?|in|positions)|wte|wpe|shared|relative_attention_bias)$")


def is_embedding(module: str) -> bool:
    return _EMBEDDING.search(module) is not None


def factor_shapes(module: str, weight: Tensor, rank: int, *, dora: bool, bias: bool) -> dict[str, tuple[int, ...]]:
    """What PEFT saves for a module, by the end of each name. A comes first, then B."""
    inputs, outputs = weight.shape if _has_inputs_first(module) else weight.shape[::-1]
    name = "lora_embedding_{}" if is_embedding(module) else "lora_{}.weight"
    shapes: dict[str, tuple[int, ...]] = {name.format("A"): (rank, inputs), name.format("B"): (outputs, rank)}
    return shapes | {extra: (outputs,) for extra, wanted in ((MAGNITUDE, dora), (BIAS, bias)) if wanted}


def adapted_weight(module: str, weight: Tensor, factors: Mapping[str, Tensor], scale: float) -> Tensor:
    name = "lora_embedding_{}" if is_embedding(module) else "lora_{}.weight"
    a, b = factors[name.format("A")], factors[name.format("B")]
    if _has_inputs_first(module):
        result = views.adapted(weight, views.transposed(a), _scaled(views.transposed(b), scale))
    else:
        result = views.adapted(weight, b, _scaled(a, scale))
    if MAGNITUDE not in factors:
        return result
    if _has_inputs_first(module):
        return views.transposed(views.rescaled(views.transposed(result), factors[MAGNITUDE]))
    return views.rescaled(result, factors[MAGNITUDE])


def adapted_bias(bias: Tensor, update: Tensor, scale: float) -> Tensor:
    return views.computed(bias.name, bias.shape, lambda: bias.to_float32() + update.to_float32() * np.float32(scale))


def _has_inputs_first(module: str) -> bool:
    return is_embedding(module) or _CONV1D.search(module) is not None


def _scaled(factor: Tensor, scale: float) -> Tensor:
    return views.computed(factor.name, factor.shape, lambda: factor.to_float32() * np.float32(scale))
