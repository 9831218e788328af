"""How much of a machine's or a device's memory the settings let a model have."""

import math

from loadstone.engine.settings import EngineSettings

GIB = 1 << 30
_LEFT_TO_THE_DRIVER = 200 << 20  # It needs some, and more for each kernel that it loads.
_SHARE_FOR_LATER_ADAPTERS = 1 / 20


def budget_of(settings: EngineSettings, available: int) -> int:
    return available if settings.memory_gb is None else int(min(available, settings.memory_gb * 1e9))


def for_later_adapters(settings: EngineSettings, budget: int) -> int:
    return int(budget * _SHARE_FOR_LATER_ADAPTERS) if settings.enable_lora else 0


def device_budget(settings: EngineSettings, total: int, free: int, *, is_gpu: bool = True, draft: int = 0) -> int:
    """`draft` is what a draft model has taken of the share that gpu_memory_utilization gives."""
    share = int(total * settings.gpu_memory_utilization) - draft
    budget = max(0, min(share, free - _LEFT_TO_THE_DRIVER if is_gpu else budget_of(settings, free)))
    return budget - for_later_adapters(settings, budget)


def offload_ceiling(settings: EngineSettings) -> float:
    """On the bytes of weights that run on CPUs beside a GPU."""
    return math.inf if settings.cpu_offload_gb is None else settings.cpu_offload_gb * GIB
