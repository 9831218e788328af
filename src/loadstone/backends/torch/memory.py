"""How much of a device's memory a stage needs: estimated from headers, and measured once it is loaded."""

import gc
import math
import sys
from collections.abc import Iterable, Mapping
from functools import partial

import torch

from loadstone.backends.torch import sampling
from loadstone.backends.torch.cache import page_bytes
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.matrices import matrix_bytes
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.operations import Collectives
from loadstone.backends.torch.weights import Weights, sharing_inputs
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import Adapted, unadapted
from loadstone.model.adapters import Changes
from loadstone.model.spec import Attention, Body, Experts, FeedForward, GatedDelta, ModelSpec, Weight
from loadstone.model.stage import StageSpec, as_stage
from loadstone.model.step import StepLimits

_FOR_KERNELS = 512 << 20
"""The most that their temporaries take, beside a step's activations."""
_FOR_LIBRARIES = 384 << 20
"""cuBLAS's workspaces, compiled kernels and graphs."""
_FOR_OTHER_GRAPHS = 128 << 20
_COPIES_OF_LOGITS = 4
"""A step's, a graph's, those that graphs hand out, and one before a soft cap."""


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
    per_token = max(map(_floats_within, stage.bodies), default=0) + 8 * stage.width + 5 * stage.carried_width
    rows = max(limits.tokens, limits.encoder_tokens) + limits.outputs  # Graphs have memory of their own.
    logits = 4 * _COPIES_OF_LOGITS * limits.outputs * stage.vocab_size if stage.head else 0
    fixed = _FOR_KERNELS + _FOR_LIBRARIES * device.is_gpu
    return 4 * rows * per_token + logits + fixed + _beside_a_pass(stage, limits)


def measured_working_bytes(
    spec: ModelSpec | StageSpec,
    weights: Weights,
    limits: StepLimits,
    graphs: bool,
    collectives: Collectives | None = None,
    context: int = sys.maxsize,
) -> tuple[int, int]:
    """The GPU's free memory with the weights loaded, and how much of that the largest step and the graphs need."""
    stage, device = as_stage(spec), weights.device
    new_model = partial(TorchModel, stage, weights, [1] * len(stage.cache_groups), limits, collectives=collectives)
    new_model(graphs=False).warm_up()  # Checking the kernels takes memory only once.
    model = new_model(graphs=graphs)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(device.place)
    model.warm_up(only_largest=True)
    model.rehearse_largest_step(context)
    torch.cuda.synchronize(device.place)
    peak = torch.cuda.max_memory_reserved(device.place) - 2 * sum(map(page_bytes, stage.cache_groups))  # Not the cache.
    del model
    gc.collect()
    free = device.free_memory()
    unmeasured = _beside_a_pass(stage, limits) + _FOR_OTHER_GRAPHS * graphs
    return free, peak - torch.cuda.memory_reserved(device.place) + unmeasured


def _beside_a_pass(stage: StageSpec, limits: StepLimits) -> int:
    spare_pages = sum(map(page_bytes, stage.cache_groups))
    return spare_pages + (sampling.working_bytes(limits.outputs, stage.vocab_size) if stage.head else 0)


def _floats_within(body: Body) -> int:
    match body:
        case Attention():
            return (5 + 2 * bool(body.gate)) * body.query.weight.shape[0] + 4 * body.key.weight.shape[0]
        case GatedDelta():
            return 14 * body.key.weight.shape[0] + 9 * body.value.weight.shape[0] + 256 * body.decay.weight.shape[0]
        case FeedForward():
            return 5 * body.up.weight.shape[0]
        case Experts():
            return 4 * body.active * sum(body.experts[0].up.weight.shape) if body.experts else 0


def _float32_bytes(tensors: Iterable[Tensor]) -> int:
    return 4 * sum(math.prod(tensor.shape) for tensor in tensors)
