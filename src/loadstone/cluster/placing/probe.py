"""Models with made-up weights, which exist only to be timed."""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from loadstone.backends import native
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.views import unadapted
from loadstone.model import spec as parts
from loadstone.model.spec import Attention, Experts, FeedForward, Linear, ModelSpec, Weight
from loadstone.model.step import StepLimits

# Wider layers run no faster, and take longer to time.
_WIDEST, _WIDEST_INSIDE, _MOST_KV_HEADS = 2048, 6144, 2
_BEYOND_CACHES = 128 << 20
_WORTH_TIMING, _MOST_ENCODINGS = 0.02, 3
NARROW = 32


@dataclass(frozen=True)
class Blank(Tensor):
    """All zeros, which the kernels multiply as fast as anything else."""

    weight: Weight
    """Or two of one shape would be equal, and held once."""

    def stored_rows(self, start: int, stop: int) -> NDArray[np.uint8]:
        return np.zeros((stop - start, self.row_bytes), np.uint8)


def blank(weight: Weight, encoding: str) -> Tensor:
    """Vectors stay floats, as they do in real files."""
    encoding = "F32" if len(weight.shape) == 1 else encoding
    size = int(math.prod(weight.shape) * bytes_per_weight(encoding))
    return Blank(weight.hf.name, weight.shape, encoding, size, weight)


def bytes_per_weight(encoding: str) -> float:
    return BLOCKS[encoding].nbytes / BLOCKS[encoding].values


@dataclass(frozen=True)
class Probe:
    """The kind of model that a machine is timed on."""

    encodings: tuple[str, ...] = ("Q4_K", "BF16")
    width: int = 1024
    inner: int = 4096
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 128
    weight_bytes: int = _BEYOND_CACHES
    """Enough that the weights come from memory and not from a cache, if the real ones do."""


def probe_for(spec: ModelSpec, tensors: Mapping[Weight, Tensor]) -> Probe:
    """Like this model, since narrow layers spend more of their time outside the products."""
    counts: Counter[str] = Counter()
    for linear in parts.parts_of(spec, Linear):
        counts[unadapted(tensors[linear.weight]).encoding] += math.prod(linear.weight.shape)
    common = [name for name, count in counts.most_common(_MOST_ENCODINGS) if count > _WORTH_TIMING * counts.total()]
    attention = next(body for body in spec.bodies if isinstance(body, Attention))
    feeding = next(body for body in spec.bodies if isinstance(body, Experts | FeedForward))
    inner, width = (feeding.experts[0] if isinstance(feeding, Experts) else feeding).up.weight.shape
    size, sharers = attention.head_size, attention.query.weight.shape[0] // attention.key.weight.shape[0]
    kv_heads = min(attention.key.weight.shape[0] // size, max(_MOST_KV_HEADS, _WIDEST // (sharers * size)))
    stored = int(sum(count * bytes_per_weight(name) for name, count in counts.items()))
    sizes = (min(width, _WIDEST), min(inner, _WIDEST_INSIDE), sharers * kv_heads, kv_heads, size)
    return Probe(tuple(common), *sizes, min(stored, _BEYOND_CACHES))


def probe_spec(probe: Probe, layers: int, encoding: str) -> ModelSpec:
    """Without an inner width, its layers only attend."""
    block, numbers = BLOCKS[encoding].values, itertools.count()
    width, inner = (-(-size // block) * block for size in (probe.width, probe.inner))
    keys = probe.kv_heads * probe.head_size
    queries = next(size for size in itertools.count(probe.heads * probe.head_size, keys) if size % block == 0)
    rotary = parts.Rotary(parts.Frequencies((1.0,) * (probe.head_size // 2)))

    def weight(*shape: int) -> Weight:
        source = parts.Source(str(next(numbers)))
        return Weight(source, source, shape)

    def layer(index: int) -> parts.Layer:
        shapes = ((queries, width), (keys, width), (keys, width), (width, queries))
        query, key, value, output = (Linear(weight(*shape)) for shape in shapes)
        bodies: list[Attention | FeedForward] = [
            Attention(query, key, value, output, probe.head_size, 1.0, parts.CacheSlot(0, index), rotary)
        ]
        if inner:
            gate, up, down = (Linear(weight(*shape)) for shape in ((inner, width), (inner, width), (width, inner)))
            bodies.append(FeedForward(gate, up, down, "silu"))
        return tuple(parts.Block(body, parts.Norm(None, 1e-6)) for body in bodies)

    table, group = weight(NARROW, width), parts.CacheGroup(layers, probe.kv_heads, probe.head_size)
    made = tuple(map(layer, range(layers)))
    return ModelSpec(parts.Embedding(table), made, None, parts.Head(Linear(table)), (group,), 1 << 20, 1 << 20)


def probe_model(spec: ModelSpec, encoding: str, machine: native.Machine, pages: int, tokens: int) -> native.NativeModel:
    tensors = {weight: blank(weight, encoding) for weight in spec.weights}
    return native.NativeModel(spec, tensors, machine, pages, StepLimits(tokens, tokens))
