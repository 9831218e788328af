"""The memory that a device offers under some settings, and what a division of a model would take of it."""

import gc
import math
from bisect import bisect_right
from dataclasses import dataclass

from loadstone.backends.torch.device import Device
from loadstone.engine.budget import budget_of
from loadstone.engine.capacity import Needs, wanted_context
from loadstone.engine.demand import Demand
from loadstone.engine.dividing import Division, Divisions
from loadstone.engine.settings import EngineSettings
from loadstone.resources import available_memory

GIB = 1 << 30
_MODEST_CONTEXT = 4096
"""Unless a context was asked for, no layer leaves the device for the sake of a longer one."""
_SHARE_FOR_LATER_ADAPTERS = 1 / 20
_LEFT_FREE = 200 << 20  # The driver needs some, and more for each kernel that it loads.


@dataclass(frozen=True)
class Room:
    """Before the model is loaded."""

    device: Device
    total: int
    free: int
    on_host: int
    draft: int = 0
    """What a draft model has taken of the device's."""
    margin: int = 0
    """What an earlier try at loading was found to need, beyond the estimate."""

    @classmethod
    def on(cls, device: Device, draft: int = 0, margin: int = 0) -> "Room":
        gc.collect()  # A model that was dropped may still hold memory, in a cycle.
        return cls(device, device.total_memory(), device.free_memory(), available_memory(), draft, margin)

    def divisions(self, demand: Demand) -> Divisions:
        return Divisions(demand, self.device, self.margin)

    def budget(self, settings: EngineSettings) -> int:
        share = int(self.total * settings.gpu_memory_utilization) - self.draft
        budget = max(0, min(share, self.free - _LEFT_FREE if self.device.is_gpu else budget_of(settings, self.free)))
        return budget - int(budget * _SHARE_FOR_LATER_ADAPTERS) * settings.enable_lora

    def host_budget(self, settings: EngineSettings, division: Division) -> int:
        shared = 0 if self.device.is_gpu else taken(division.on_device, settings)
        return max(0, budget_of(settings, self.on_host) - shared)

    def holds(self, division: Division, settings: EngineSettings) -> bool:
        return taken(division.on_device, settings) <= self.budget(settings)


def is_context_chosen(settings: EngineSettings) -> bool:
    return settings.max_model_len not in (None, -1)


def least_context(needs: Needs, settings: EngineSettings) -> int:
    context = wanted_context(needs, settings)
    return context if is_context_chosen(settings) else min(context, _MODEST_CONTEXT)


def taken(needs: Needs, settings: EngineSettings) -> int:
    """At the least."""
    cache = settings.kv_cache_memory_bytes or needs.cache(least_context(needs, settings))
    return needs.weights + needs.working + cache


def ceiling(settings: EngineSettings) -> float:
    """On the weights that run on the CPU."""
    return math.inf if settings.cpu_offload_gb is None else settings.cpu_offload_gb * GIB


def under_ceiling(divisions: Divisions, settings: EngineSettings) -> int:
    """How many of them are."""
    return bisect_right(divisions, ceiling(settings), key=lambda division: division.on_host.weights)
