"""Fits a model into one process's memory. Weights that have no room stay in their files."""

import logging
from bisect import bisect_right
from dataclasses import replace

from loadstone.backends import native
from loadstone.checkpoint.views import unadapted
from loadstone.engine.allowance import budget_of, for_later_adapters
from loadstone.engine.capacity import (
    SHARE_OF_SPARE_MEMORY,
    Needs,
    Plan,
    is_context_chosen,
    plan_capacity,
    size,
    wanted_context,
)
from loadstone.engine.demand import Demand
from loadstone.engine.settings import EngineSettings
from loadstone.errors import CheckpointError, Problem

logger = logging.getLogger(__name__)

# When memory is short, each byte that goes to anything else is one more to read for every token.
_SHARE_FOR_CACHE, _SHORTEST_CONTEXT, _LONGEST_CONTEXT = 1 / 16, 512, 4096
_SHARE_FOR_STEPS, _FEWEST_STEP_TOKENS = 1 / 20, 32
_SHARE_FOR_READING, _MOST_READ_AHEAD = 1 / 48, 256 << 20
# With less, the disk idles whenever the cores are busy for a few milliseconds, which costs more than it saves.
_LEAST_READ_AHEAD, _LARGEST_SHARE_FOR_READING = 32 << 20, 1 / 16
_SHARE_LEFT_FREE, _LEAST_LEFT_FREE = 1 / 20, 100_000_000


def with_smaller_steps(demand: Demand, available: int) -> EngineSettings:
    """Results do not depend on the size of a step, so a default that crowds out weights gives way."""
    settings, budget = demand.settings, budget_of(demand.settings, available)
    if settings.max_num_batched_tokens != EngineSettings.max_num_batched_tokens:
        return settings
    while (tokens := demand.settings.max_num_batched_tokens // 2) >= _FEWEST_STEP_TOKENS:
        needs = demand.whole()
        if needs.working <= budget * _SHARE_FOR_STEPS or _fits(needs, available, settings):
            break
        demand = demand.with_settings(replace(settings, max_num_batched_tokens=tokens))
    if demand.settings is not settings:
        tokens = demand.settings.max_num_batched_tokens
        logger.info("Memory is short, so a step has at most %d tokens (max_num_batched_tokens).", tokens)
    return demand.settings


def plan_within(demand: Demand, available: int, draft_bytes: int = 0) -> Plan:
    """`draft_bytes` have been taken off `available` and memory_gb already, which the messages must own up to."""
    settings, needs = demand.settings, demand.whole()
    budget = budget_of(settings, available)
    if budget == available and settings.memory_gb is not None:
        given = settings.memory_gb + draft_bytes / 1e9
        logger.warning("memory_gb is %g, but only %s is available.", given, size(available + draft_bytes))
    if _fits(needs, available, settings):
        share = _most_cache(needs, available, settings) / (budget - needs.weights - needs.working)
        return Plan(needs, plan_capacity(demand.name, needs, budget, settings, share), budget)

    usable = _usable(settings, available) - for_later_adapters(settings, budget)
    shortfall = needs.weights + needs.working + _room_for_cache(needs, budget, settings) - usable
    ring_bytes = max(_LEAST_READ_AHEAD, min(_MOST_READ_AHEAD, int(budget * _SHARE_FOR_READING)))
    ring_bytes = min(ring_bytes, int(budget * _LARGEST_SHARE_FOR_READING))
    overflow = (
        native.choose_overflow(demand.spec, demand.tensors, shortfall, ring_bytes)
        if shortfall > 0
        else native.Overflow()
    )
    share = 1.0
    if overflow.saving < shortfall:  # A shorter context may yet make room.
        usable, share = budget, SHARE_OF_SPARE_MEMORY
    kept = replace(needs, weights=needs.weights - overflow.weight_bytes, working=needs.working + overflow.buffer_bytes)
    if (usable - kept.weights - kept.working) * share < kept.page:
        raise CheckpointError(demand.name, [_too_little(demand, kept, budget, draft_bytes)])
    capacity = plan_capacity(demand.name, kept, usable, settings, share)
    if not overflow.matrices:
        return Plan(needs, capacity, budget)
    logger.warning(
        "The model does not fit in %s of memory%s, so %s of its %s of weights stay in the file, and %s is read from it "
        "for each token.",
        *(size(budget), _beside(draft_bytes)),
        *map(size, (overflow.weight_bytes, needs.weights, overflow.bytes_per_token)),
    )
    return Plan(kept, capacity, budget, overflow)


def _usable(settings: EngineSettings, available: int) -> int:
    """The process grows a little as it serves, and one that is pressed against a hard limit gets killed."""
    return min(budget_of(settings, available), available - int(max(_LEAST_LEFT_FREE, available * _SHARE_LEFT_FREE)))


def _most_cache(needs: Needs, available: int, settings: EngineSettings) -> float:
    """With all weights in memory."""
    held = needs.weights + needs.working
    return min((budget_of(settings, available) - held) * SHARE_OF_SPARE_MEMORY, _usable(settings, available) - held)


def _fits(needs: Needs, available: int, settings: EngineSettings) -> bool:
    """Unless a budget was set, a model that fits is not slowed down for the sake of a large cache."""
    budget = budget_of(settings, available)
    cache = _room_for_cache(needs, budget, settings)
    if settings.memory_gb is None:
        modest = replace(settings, max_model_len=None, kv_cache_memory_bytes=None)
        cache = min(cache, _room_for_cache(needs, budget, modest))
    return cache < _most_cache(needs, available, settings)


def _room_for_cache(needs: Needs, budget: int, settings: EngineSettings) -> int:
    if settings.kv_cache_memory_bytes:
        return max(settings.kv_cache_memory_bytes, needs.page)  # Less is refused, in the name of that setting.
    context = wanted_context(needs, settings)
    if not is_context_chosen(settings):
        affordable = bisect_right(range(_LONGEST_CONTEXT + 1), budget * _SHARE_FOR_CACHE, key=needs.cache) - 1
        context = min(context, max(_SHORTEST_CONTEXT, affordable))
    return needs.cache(context)


def _beside(draft_bytes: int) -> str:
    return f" beside the draft model's {size(draft_bytes)}" if draft_bytes else ""


def _too_little(demand: Demand, kept: Needs, budget: int, draft_bytes: int) -> Problem:
    settings, whole = demand.settings, demand.whole()
    is_set = settings.memory_gb is not None and budget + 1 > settings.memory_gb * 1e9
    cause = (
        f"It needs {size(kept.weights)} of memory for weights and {size(kept.working + kept.page)} to work in, "
        f"but {f'memory_gb allows {size(budget)}' if is_set else f'{size(budget)} is available'}{_beside(draft_bytes)}."
    )
    if kept.weights < whole.weights:
        cause += f" That is with {size(whole.weights - kept.weights)} more left in the file, to be read as needed."
    fixes = ["Raise --memory-gb" if is_set else "Free some memory", "use a smaller or more strongly quantised model"]
    fixes += ["leave out the draft model"] if draft_bytes else []
    fix = f"{', or '.join(fixes)}."
    matrices = {unadapted(tensor) for tensor in demand.tensors.values() if len(tensor.shape) == 2}
    if made := sum(matrix.nbytes for matrix in matrices if not matrix.lies_in_file):
        fix += (
            f" {size(made)} of its weights are unpacked, rearranged or quantised as they load, so they cannot stay in "
            "the file. If it is not a GGUF, `loadstone convert` makes one, in which most can."
        )
    elif kept.weights < budget and settings.max_num_batched_tokens > _FEWEST_STEP_TOKENS:
        fix += " A lower --max-num-batched-tokens needs less room to work in."
    return Problem(cause, fix)
