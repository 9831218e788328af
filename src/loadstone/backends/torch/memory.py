"""How much of a device's memory a stage needs: estimated from headers, and measured once it is loaded."""

import math
from collections.abc import Iterable, Mapping

import torch

from loadstone.backends.torch.cache import page_bytes
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.matrices import matrix_bytes
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.weights import Weights, sharing_inputs
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import Adapted, unadapted
from loadstone.model.adapters import Changes
from loadstone.model.spec import Attention, Experts, FeedForward, ModelSpec, Weight
from loadstone.model.stage import StageSpec, as_stage
from loadstone.model.step import StepLimits

_FOR_KERNELS = 512 << 20
"""The most that their temporaries take, beside a step's activations. A small model's take less."""
_FOR_LIBRARIES = 384 << 20
"""cuBLAS's workspaces, compiled kernels and graphs."""
_FOR_OTHER_GRAPHS = 128 << 20
_COPIES_FOR_SAMPLING = 3


def weight_bytes(spec: ModelSpec | StageSpec, tensors: Mapping[Weight, Tensor], device: Device) -> int:
    routers = {tensors[linears[0].weight] for linears, is_router in sharing_inputs(as_stage(spec)) if is_router}
    matrices = {unadapted(tensor) for tensor in tensors.values() if len(tensor.shape) == 2}
    factors = {factor for each in tensors.values() if isinstance(each, Adapted) for factor in (each.up, each.down)}
    vectors = [tensor for tensor in tensors.values() if len(tensor.shape) == 1]
    in_dtype = sum(matrix_bytes(each, torch.float32 if each in routers else device.dtype) for each in matrices)
    return in_dtype + _float32_bytes([*factors, *vectors])


def adapter_bytes(changes: Changes, device: Device) -> int:
    wholes = {each.whole for each in changes.values() if each.whole and len(each.whole.shape) == 2}
    others = (tensor for change in changes.values() for tensor in change.tensors if tensor not in wholes)
    return sum(matrix_bytes(each, device.dtype) for each in wholes) + _float32_bytes(others)


def working_bytes(spec: ModelSpec | StageSpec, limits: StepLimits, device: Device) -> int:
    """An upper estimate of all but the weights and the cache."""
    stage = as_stage(spec)
    per_token = max(map(_floats_within, stage.bodies), default=0) + 8 * stage.width
    rows = max(limits.tokens, limits.encoder_tokens) + limits.outputs  # Graphs have memory of their own.
    logits = 4 * limits.outputs * stage.vocab_size if stage.head else 0
    largest = max(math.prod(weight.shape) for weight in stage.weights)
    fixed = min(_FOR_KERNELS, 32 * largest) + _FOR_LIBRARIES * device.is_gpu
    return 4 * rows * per_token + (3 + _COPIES_FOR_SAMPLING) * logits + fixed + _spare_pages(stage)


def measured_working_bytes(
    spec: ModelSpec | StageSpec, weights: Weights, limits: StepLimits, graphs: bool
) -> tuple[int, int]:
    """The GPU's free memory with the weights loaded, and how much of that the largest step and the graphs need."""
    stage, device = as_stage(spec), weights.device
    pages = [1] * len(stage.cache_groups)
    TorchModel(stage, weights, pages, limits, graphs=False).warm_up()  # Checking kernels takes memory only once.
    model = TorchModel(stage, weights, pages, limits, graphs=graphs)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device.place)
    model.warm_up(only_largest=True)
    model.rehearse_largest_step()
    torch.cuda.synchronize(device.place)
    peak = torch.cuda.max_memory_reserved(device.place)
    del model
    free = device.free_memory()
    logits = 4 * limits.outputs * stage.vocab_size if stage.head else 0
    unmeasured = _COPIES_FOR_SAMPLING * logits + _FOR_OTHER_GRAPHS * graphs
    return free, peak - torch.cuda.memory_reserved(device.place) + unmeasured


def _floats_within(body: Attention | FeedForward | Experts) -> int:
    match body:
        case Attention():
            return 5 * body.query.weight.shape[0] + 4 * body.key.weight.shape[0]
        case FeedForward():
            return 5 * body.up.weight.shape[0]
        case Experts():
            return 4 * body.active * sum(body.experts[0].up.weight.shape) if body.experts else 0


def _spare_pages(stage: StageSpec) -> int:
    return sum(map(page_bytes, stage.cache_groups))


def _float32_bytes(tensors: Iterable[Tensor]) -> int:
    return 4 * sum(math.prod(tensor.shape) for tensor in tensors)
