"""Fits a model into a device's memory: what is left to the CPU, how large steps are, and how large the cache is."""

from bisect import bisect_left
from dataclasses import replace

from loadstone.backends.torch import memory
from loadstone.engine.capacity import (
    SHARE_OF_SPARE_MEMORY,
    Capacity,
    Plan,
    cache_budget,
    context_within,
    gpu_cache_budget,
    is_context_chosen,
    pages_within,
    together,
    wanted_context,
)
from loadstone.engine.demand import Demand
from loadstone.engine.device_refusals import device_is_short, host_is_short, over_ceiling
from loadstone.engine.device_room import Room, taken, under_ceiling
from loadstone.engine.dividing import Division
from loadstone.errors import SettingsError
from loadstone.model.step import PAGE_TOKENS

_SHARE_FOR_STEPS = 1 / 6
_SIZES_OF_STEPS = ("max_num_batched_tokens", "max_num_seqs")


def divide(demand: Demand, room: Room) -> tuple[Demand, Division]:
    """A GPU's larger steps would take long on the CPU, and their memory is better spent on layers."""
    larger = _with_larger_steps(demand, room)
    if not (whole := room.divisions(larger)[0]).front and room.holds(whole, larger.settings):
        return larger, whole
    settings, divisions = demand.settings, room.divisions(demand)
    if not (allowed := under_ceiling(divisions, settings)):
        raise over_ceiling(demand, divisions[0])
    chosen = bisect_left(divisions, True, hi=allowed, key=lambda division: room.holds(division, settings))
    if chosen == len(divisions):
        raise device_is_short(demand, room, divisions[-1])
    return demand, divisions[min(chosen, allowed - 1)]  # Under the ceiling, a shorter context may yet make room.


def plan_of(demand: Demand, division: Division, room: Room) -> tuple[Plan, str | None]:
    """Also gives why the context is shortened, if it is."""
    settings, needs, on_host = demand.settings, division.on_device, division.on_host
    budget, host_budget = room.budget(settings), room.host_budget(settings, division)
    cache, context, given = needs.spare(budget), wanted_context(needs, settings), settings.kv_cache_memory_bytes
    if cache < needs.page or ((given or is_context_chosen(settings)) and taken(needs, settings) > budget):
        raise device_is_short(demand, room, division)
    if given and given < needs.page:
        raise SettingsError(f"kv_cache_memory_bytes is {given}, but a page of {PAGE_TOKENS} tokens needs {needs.page}.")
    on_host_cache = int(on_host.spare(host_budget) * SHARE_OF_SPARE_MEMORY)
    if on_host.weights and on_host_cache <= on_host.page:
        raise host_is_short(demand, room, division)

    if given or not room.device.is_gpu:
        cache = cache_budget(needs, budget, context, settings, share=1)
    else:
        cache = gpu_cache_budget(needs, cache, context, settings)
    sides, shortage = [(needs, cache, room.device.name), (on_host, on_host_cache, "the CPU")], None
    for each, room_for_cache, place in sides:
        if each.page:
            context, why = context_within(room_for_cache, each, context, settings, place)
            shortage = why or shortage
    pages = min(pages_within(room_for_cache, each, context) for each, room_for_cache, _ in sides if each.page)
    available = budget + (host_budget if on_host.weights and room.device.is_gpu else 0)
    return Plan(together([needs, on_host]), Capacity(pages, context), available), shortage


def _with_larger_steps(demand: Demand, room: Room) -> Demand:
    """As large as a small share of the memory allows, and at least as large as on the CPU."""
    if not room.device.is_gpu:
        return demand

    def working(each: Demand) -> int:
        return memory.working_bytes(each.spec, each.limits, room.device)

    settings, larger = demand.settings, demand.with_settings(demand.settings.for_gpu())
    while working(larger) > max(working(demand), room.budget(settings) * _SHARE_FOR_STEPS):
        halved = {name: max(getattr(settings, name), getattr(larger.settings, name) // 2) for name in _SIZES_OF_STEPS}
        larger = demand.with_settings(replace(settings, **halved))
    return larger
