"""Says why a model does not fit a device, and with which flags it would."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

from loadstone.engine.allowance import GIB
from loadstone.engine.capacity import NoRoomError, least_context, size
from loadstone.engine.demand import Demand
from loadstone.engine.device_room import Room, taken, under_ceiling
from loadstone.engine.dividing import Division
from loadstone.errors import Problem


def device_is_short(demand: Demand, room: Room, division: Division) -> NoRoomError:
    settings, needs = demand.settings, division.on_device
    needed = taken(needs, settings)
    for_context = "" if settings.kv_cache_memory_bytes else f" for {least_context(needs, settings)} tokens"
    cause = (
        f"It needs {size(needed)} on {room.device.name}: {size(needs.weights)} of weights, "
        f"{size(needs.working)} to work in, and {size(needs.spare(needed))} of cache{for_context}. "
        f"It may have {size(room.budget(settings))}, since {size(room.free)} of {size(room.total)} is free and "
        f"gpu_memory_utilization is {settings.gpu_memory_utilization:g}."
    )
    if division.described:
        cause += f" That is with {division.described} on the CPU ({size(division.on_host.weights)})."
    if settings.cpu_offload_gb is not None:
        cause += f" cpu_offload_gb lets {settings.cpu_offload_gb:g} GiB of weights run on the CPU."
    flags = ", or with ".join(_flags_that_fit(demand, room, division))
    fix = f"It would fit with {flags}. Or use" if flags else "Use"
    return NoRoomError(demand.name, [Problem(cause, f"{fix} a more strongly quantised model, or --device cpu.")])


def host_is_short(demand: Demand, room: Room, division: Division) -> NoRoomError:
    settings, needs = demand.settings, division.on_host
    cause = (
        f"It may have {size(room.budget(settings))} on {room.device.name}, and runs {division.described} on the CPU. "
        f"That needs {size(needs.weights + needs.working + needs.page)} of the machine's own memory, "
        f"but {size(room.host_budget(settings, division))} is available."
    )
    fix = "Use a more strongly quantised model, or --device cpu, which reads from the file what has no room."
    return NoRoomError(demand.name, [Problem(cause, fix)])


def over_ceiling(demand: Demand, division: Division) -> NoRoomError:
    settings, weights = demand.settings, division.on_host.weights
    cause = (
        f"gpu_layers is {settings.gpu_layers}, which leaves {size(weights)} of weights to the CPU, "
        f"but cpu_offload_gb allows {settings.cpu_offload_gb:g} GiB."
    )
    return NoRoomError(demand.name, [Problem(cause, f"Raise --gpu-layers, or give {_offloading(weights)}.")])


def _flags_that_fit(demand: Demand, room: Room, division: Division) -> Iterator[str]:
    settings, needs, divisions = demand.settings, division.on_device, room.divisions(demand)
    index = bisect_left(divisions, True, key=lambda each: room.holds(each, settings))
    if under_ceiling(divisions, settings) <= index < len(divisions):
        yield _offloading(divisions[index].on_host.weights)

    def holds(percent: int) -> bool:
        return room.holds(division, replace(settings, gpu_memory_utilization=percent / 100))

    if (percent := bisect_left(range(101), True, key=holds)) <= 100:
        yield f"--gpu-memory-utilization {percent / 100:g}"
    if (spare := needs.spare(room.budget(settings))) >= needs.page:
        longest = needs.longest_context(spare, least_context(needs, settings))
        yield f"--kv-cache-memory-bytes {spare}" if settings.kv_cache_memory_bytes else f"--max-model-len {longest}"


def _offloading(weights: int) -> str:
    return f"--cpu-offload-gb {math.ceil(10 * weights / GIB) / 10:g}"
