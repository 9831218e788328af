"""Memory for weights, activations and the cache, and how much each needs."""

import contextlib
import mmap
from dataclasses import astuple

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native import _kernels
from loadstone.model.spec import (
    Attention,
    Body,
    CacheGroup,
    Experts,
    FeedForward,
    GatedDelta,
    Gather,
    Linear,
    ModelSpec,
)
from loadstone.model.stage import StageSpec, as_stage
from loadstone.model.step import StepLimits

_HUGE_PAGE = 2 << 20


def reserve(size: int, gap: int = 0) -> NDArray[np.uint8]:
    """Page-aligned zeros that take memory only once they are written. A `gap` after them gets no huge pages."""
    mapping = mmap.mmap(-1, max(size, 1) + gap, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Huge pages are a hint, and only Linux takes it.
        mapping.madvise(mmap.MADV_HUGEPAGE, 0, max(size, 1))
    return np.frombuffer(mapping, np.uint8)[:size]


def head_bytes(group: CacheGroup) -> int:
    """One head's share of a cache page, in one layer."""
    if group.recurrence:
        return recurrent_shape(group).head_bytes
    return _kernels.head_bytes(_kernels.CacheType[group.dtype], group.head_size)


def recurrent_shape(group: CacheGroup) -> _kernels.RecurrentShape:
    assert group.recurrence
    return _kernels.RecurrentShape(group.head_size, *astuple(group.recurrence))


def reserve_pages(group: CacheGroup, count: int) -> NDArray[np.uint8]:
    """A row for each page. A page holds all of the group's layers, so memory is touched in one run as pages fill."""
    # Linux joins neighbouring mappings that are alike, and refuses to fork once one of them is larger than memory.
    return reserve(count * page_bytes(group), gap=_HUGE_PAGE).reshape(count, -1)


def page_bytes(group: CacheGroup) -> int:
    return group.layers * group.kv_heads * head_bytes(group)


def working_bytes(spec: ModelSpec | StageSpec, limits: StepLimits) -> int:
    """An upper estimate of the activations and logits of the largest step."""
    stage, logits = as_stage(spec), 0
    per_token = sum({_floats_within(body) for body in stage.bodies}) + 10 * stage.width + 4 * stage.carried_width
    if head := stage.head:
        logits = head.linear.weight.shape[0] * (2 if head.soft_cap else 1) + _gathered(head.linear)
    return 4 * ((limits.tokens + limits.outputs + limits.encoder_tokens) * per_token + limits.outputs * logits)


def _floats_within(body: Body) -> int:
    """Bodies of one shape share their buffers."""
    match body:
        case Attention():
            gathered = sum(map(_gathered, (body.query, body.key, body.output)))
            return (4 + bool(body.gate)) * body.query.weight.shape[0] + 4 * body.key.weight.shape[0] + 2 * gathered
        case GatedDelta():
            return 2 * body.key.weight.shape[0] + 5 * body.value.weight.shape[0] + 2 * _gathered(body.output)
        case FeedForward():
            return 2 * max(body.up.weight.shape) + 2 * _gathered(body.down)
        case Experts():
            return 2 * body.active * sum(body.experts[0].up.weight.shape) if body.experts else 0


def _gathered(linear: Linear) -> int:
    joining = linear.joining
    return sum(joining.inputs) + sum(joining.outputs) if isinstance(joining, Gather) else 0
