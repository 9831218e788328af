"""What a model, or a worker's share of it, asks of a machine."""

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np

from loadstone.backends import native
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.encodings import FLOATS
from loadstone.checkpoint.views import unadapted
from loadstone.cluster.hosts import Chip
from loadstone.cluster.lanes import Lane, Role
from loadstone.cluster.placing.costs import Work, layer_work
from loadstone.cluster.placing.dividing import Runs, run_totals
from loadstone.cluster.placing.placer import Offer
from loadstone.cluster.placing.roles import role_seconds
from loadstone.cluster.placing.speeds import Speeds
from loadstone.engine.allowance import device_budget
from loadstone.engine.cache import PAGES_PER_STATE, most_pages
from loadstone.engine.capacity import SHARE_OF_SPARE_MEMORY, Capacity, Needs, Window, together
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.settings import EngineSettings
from loadstone.engine.stepping import new_scheduler, step_limits
from loadstone.model.adapters import Changes
from loadstone.model.cutting import Part, cut
from loadstone.model.share import Share, layer_count
from loadstone.model.spec import CacheGroup, ModelSpec, Weight
from loadstone.model.stage import StageSpec

PROCESS_BYTES = 150 << 20
"""What a worker holds before it loads anything: Python, numpy and Ray."""
TORCH_BYTES, GPU_MARGIN = 400 << 20, 3 << 29
"""The same with torch; and on a GPU, the room for kernels' temporaries, cuBLAS, NCCL and graphs."""
_PACKED_GROWTH = 0.04
"""How much more than ours torch's layouts of the common quantised types take, at most."""
_TORCH_WORK = 1.5
"""Its activations, against those of our kernels. On a GPU, the cache is then sized by what is measured."""


class Demand:
    """Tensors are not read, so their headers will do."""

    process_bytes, cache_share = PROCESS_BYTES, SHARE_OF_SPARE_MEMORY

    def __init__(
        self,
        name: str,
        spec: ModelSpec,
        tensors: Mapping[Weight, Tensor],
        settings: EngineSettings,
        adapters: Collection[Changes] = (),
    ) -> None:
        self.name, self.spec, self.tensors, self.settings, self.adapters = name, spec, tensors, settings, adapters
        self.layers, self.limits = layer_count(spec), step_limits(spec, settings)
        self._exact = cache(self._measured)
        self._seconds: dict[tuple[str, Role], list[float]] = {}
        self._on_torch: dict[tuple[bool, int], TorchDemand] = {}

    def on(self, chip: Chip | None) -> "Demand":
        if chip is None:
            return self
        if (key := (chip.is_gpu, 4 if chip.dtype == "float32" else 2)) not in self._on_torch:
            self._on_torch[key] = TorchDemand(self, *key)
        return self._on_torch[key]

    def with_adapters(self, adapters: Collection[Changes]) -> "Demand":
        """A GPU has room set aside for those that come later, so its needs stay as they were."""
        demand = Demand(self.name, self.spec, self.tensors, self.settings, adapters)
        demand._on_torch = {key: each for key, each in self._on_torch.copy().items() if key[0]}
        return demand

    def with_settings(self, settings: EngineSettings) -> "Demand":
        return Demand(self.name, self.spec, self.tensors, settings, self.adapters)

    def scheduler(self, lane: Lane) -> Scheduler:
        return new_scheduler(self.spec, self.settings, lane)

    def pages(self, capacity: Capacity) -> tuple[int, ...]:
        return tuple(capacity.pages_in_group(self._window(group, 0)) for group in self.spec.cache_groups)

    def _window(self, group: CacheGroup, page: int) -> Window | None:
        most = most_pages(group, self.limits.tokens)
        return Window(page, most, PAGES_PER_STATE if group.recurrence else 1) if most else None

    def whole(self) -> Needs:
        return self._exact(Share(range(self.layers)))

    def needs(self, share: Share) -> Needs:
        """Of a worker. They are added up by layer, so a weight or a cache that layers share is counted for each."""
        if len(share.layers) == self.layers:
            needs = self._exact(share)
        else:
            layers = self._by_layer(share.rank, share.ranks)[share.layers.start : share.layers.stop]
            needs = replace(together(layers), working=self._working(share.rank, share.ranks, share.layers.stop))
        return replace(needs, working=needs.working + self.process_bytes)

    def taken(self, rank: int, ranks: int, context: int) -> Runs:
        """The same for every run of layers, in the terms of `room`."""
        layers, whole = self._by_layer(rank, ranks), self._exact(Share(range(self.layers), rank, ranks))
        fixed = run_totals([each.weights for each in layers])
        fixed[:, 1:] += [self._working(rank, ranks, end) for end in range(1, self.layers + 1)]
        cache = run_totals([each.cache(context) for each in layers])
        fixed[0, -1], cache[0, -1] = whole.weights + whole.working, whole.cache(context)
        if self.settings.kv_cache_memory_bytes is None:
            return np.stack([self.process_bytes + fixed + np.floor(cache / self.cache_share) + 1])
        return np.stack([self.process_bytes + fixed, cache])

    def usable(self, offer: Offer) -> int:
        gpu = offer.node.gpu
        return device_budget(self.settings, gpu.memory, offer.memory) if gpu else offer.memory

    def room(self, offer: Offer) -> tuple[int, ...]:
        memory, budget = self.usable(offer), self.settings.kv_cache_memory_bytes
        return (memory,) if budget is None else (memory - budget, budget)

    def seconds(self, speeds: Speeds, role: Role) -> Sequence[float]:
        if (key := (repr(speeds), role)) not in self._seconds:
            self._seconds[key] = role_seconds(self.spec, self.works, speeds, role)
        return self._seconds[key]

    @cached_property
    def works(self) -> list[Work]:
        return layer_work(self.spec, self.tensors)

    def _by_layer(self, rank: int, ranks: int) -> list[Needs]:
        return [self._exact(Share(range(layer, layer + 1), rank, ranks)) for layer in range(self.layers)]

    def _working(self, rank: int, ranks: int, end: int) -> int:
        """Enough for any run of layers that ends there. Each shape of layer has buffers of its own, as has the head."""
        return self._exact(Share(range(max(end, self.layers - 1)), rank, ranks)).working

    def adapter_bytes(self, share: Share) -> int:
        return self._adapter_bytes(cut(self.spec, self.tensors, share))

    def _adapter_bytes(self, part: Part) -> int:
        return sum(native.adapter_bytes(part.adapted(changes)) for changes in self.adapters)

    def _weight_bytes(self, part: Part) -> int:
        return native.weight_bytes(part.tensors)

    def _measured(self, share: Share) -> Needs:
        part = cut(self.spec, self.tensors, share)
        spec, adapters = part.spec, [part.adapted(changes) for changes in self.adapters]
        weights = self._weight_bytes(part) + self._adapter_bytes(part)
        working = native.working_bytes(spec, self.limits) + native.adapter_working_bytes(adapters, spec, self.limits)
        return self.needs_of(spec, weights, working, native.page_bytes)

    def natively(self, share: Share) -> Needs:
        """Of a share in this process."""
        return self._exact(share)

    def needs_of(self, stage: StageSpec, weights: int, working: int, page_bytes: Callable[[CacheGroup], int]) -> Needs:
        windows = (self._window(group, page_bytes(group)) for group in stage.cache_groups)
        return Needs(
            weights=weights,
            working=working,
            page=sum(map(page_bytes, stage.cache_groups)),
            context_length=self.spec.context_length,
            context_limit=self.spec.context_limit,
            windows=tuple(filter(None, windows)),
        )


class TorchDemand(Demand):
    """It is worked out without torch, which the server's machine may lack."""

    def __init__(self, plain: Demand, is_gpu: bool, float_bytes: int) -> None:
        super().__init__(plain.name, plain.spec, plain.tensors, plain.settings, plain.adapters)
        self._float_bytes = float_bytes
        self.process_bytes, self.cache_share = (GPU_MARGIN, 1) if is_gpu else (TORCH_BYTES, SHARE_OF_SPARE_MEMORY)

    def _adapter_bytes(self, part: Part) -> int:
        return 2 * super()._adapter_bytes(part)  # Those of 16 bits are widened.

    def _weight_bytes(self, part: Part) -> int:
        matrices = {unadapted(tensor) for tensor in part.tensors.values() if len(tensor.shape) == 2}
        return super()._weight_bytes(part) + sum(map(self._growth, matrices))

    def _growth(self, matrix: Tensor) -> int:
        if matrix.encoding in FLOATS:
            return math.prod(matrix.shape) * self._float_bytes - matrix.nbytes
        return int(matrix.nbytes * _PACKED_GROWTH)

    def _measured(self, share: Share) -> Needs:
        needs = super()._measured(share)
        return replace(needs, working=int(needs.working * _TORCH_WORK))
