"""The memory that a device offers under some settings, and what a division of a model would take of it."""

import gc
from bisect import bisect_right
from dataclasses import dataclass

from loadstone.backends.torch.device import Device
from loadstone.engine.allowance import budget_of, device_budget, offload_ceiling
from loadstone.engine.capacity import Needs, least_context
from loadstone.engine.demand import Demand
from loadstone.engine.dividing import Division, Divisions
from loadstone.engine.settings import EngineSettings
from loadstone.resources import available_memory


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
        return device_budget(settings, self.total, self.free, is_gpu=self.device.is_gpu, draft=self.draft)

    def host_budget(self, settings: EngineSettings, division: Division) -> int:
        shared = 0 if self.device.is_gpu else taken(division.on_device, settings)
        return max(0, budget_of(settings, self.on_host) - shared)

    def holds(self, division: Division, settings: EngineSettings) -> bool:
        return taken(division.on_device, settings) <= self.budget(settings)


def taken(needs: Needs, settings: EngineSettings) -> int:
    """At the least."""
    cache = settings.kv_cache_memory_bytes or needs.cache(least_context(needs, settings))
    return needs.weights + needs.working + cache


def under_ceiling(divisions: Divisions, settings: EngineSettings) -> int:
    """How many of them leave no more to the CPU than cpu_offload_gb allows."""
    return bisect_right(divisions, offload_ceiling(settings), key=lambda division: division.on_host.weights)
