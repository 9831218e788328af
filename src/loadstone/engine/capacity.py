"""Shares out memory: whether the weights fit, how large the cache may grow, and so how long a context can be."""

import logging
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, replace

from loadstone.backends.native import Overflow
from loadstone.engine.settings import EngineSettings
from loadstone.errors import CheckpointError, Problem, SettingsError
from loadstone.model.step import PAGE_TOKENS, pages_for

logger = logging.getLogger(__name__)

# The prefix cache fills whatever it is given, so it gets no more than this unless one context needs it.
_USUAL_CACHE_BYTES = 4 << 30
SHARE_OF_SPARE_MEMORY = 0.8
_USUAL_STATES = 16
_MODEST_CONTEXT = 4096


@dataclass(frozen=True)
class Window:
    """A cache group that forgets what lies behind its window."""

    page: int
    most_pages: int
    """Of one sequence."""
    spacing: int = 1
    """It gets one page for this many of the other groups'."""

    def pages(self, context: int, pages: int) -> int:
        return max(pages // self.spacing, min(pages_for(context), self.most_pages))


@dataclass(frozen=True)
class Needs:
    weights: int
    working: int
    page: int
    """Over all cache groups."""
    context_length: int
    context_limit: int
    windows: tuple[Window, ...] = ()

    def cache(self, context: int, pages: int = 0) -> int:
        """The bytes that give every group `pages`, or what one whole context needs there if that is more."""
        in_windows = sum(window.page * window.pages(context, pages) for window in self.windows)
        return in_windows + (self.page - sum(window.page for window in self.windows)) * max(pages, pages_for(context))

    def cache_for(self, context: int, sequences: int) -> int:
        """The most that so many can use at once."""
        each = max([pages_for(context), *(2 * window.spacing for window in self.windows if window.spacing > 1)])
        return self.cache(context, each * sequences)

    @property
    def mean_page(self) -> int:
        """What one more page adds to the cache."""
        return self.page - sum(window.page - window.page // window.spacing for window in self.windows)

    def spare(self, memory: int) -> int:
        """What the cache could have of it."""
        return memory - self.weights - self.working

    def longest_context(self, cache: int, most: int, pages: int = 0) -> int:
        return bisect_right(range(most + 1), cache, key=lambda context: self.cache(context, pages)) - 1


class NoRoomError(CheckpointError):
    """The model does not fit the device that was chosen, though it may fit another."""


def together(parts: Sequence[Needs]) -> Needs:
    """Of several parts of one model."""
    return replace(
        parts[0],
        weights=sum(part.weights for part in parts),
        working=sum(part.working for part in parts),
        page=sum(part.page for part in parts),
        windows=tuple(window for part in parts for window in part.windows),
    )


@dataclass(frozen=True)
class Capacity:
    pages: int
    """The fewest that any group of keys and values has."""
    max_model_len: int

    def pages_in_group(self, window: Window | None) -> int:
        """A whole context always fits, so the oldest sequence can finish whatever else is waiting."""
        return (
            window.pages(self.max_model_len, self.pages) if window else max(self.pages, pages_for(self.max_model_len))
        )


@dataclass(frozen=True)
class Plan:
    """Over all workers and their nodes, if there are several."""

    needs: Needs
    capacity: Capacity
    available: int
    overflow: Overflow | None = None
    """The weights that stay in their files. They are no part of `needs`."""

    @property
    def most_bytes(self) -> int:
        """With the cache full."""
        needs, capacity = self.needs, self.capacity
        return needs.weights + needs.working + needs.cache(capacity.max_model_len, capacity.pages)


def plan_capacity(
    model: str, needs: Needs, available: int, settings: EngineSettings, share: float = SHARE_OF_SPARE_MEMORY
) -> Capacity:
    """The cache may have that `share` of the memory that the model leaves."""
    spare = needs.spare(available)
    if spare * share < needs.page:
        cause = (
            f"It needs {size(needs.weights)} of memory for weights and {size(needs.working + needs.page)} to work in, "
            f"but {size(available)} is available."
        )
        fix = "Free some memory, or use a smaller model or a more strongly quantised GGUF of this one."
        if needs.weights < available:
            fix = f"Lower --max-num-batched-tokens and --max-num-seqs, which set the room to work in. {fix}"
        raise CheckpointError(model, [Problem(cause, fix)])

    context, budget = wanted_context(needs, settings), settings.kv_cache_memory_bytes
    if budget is not None and not needs.page <= budget <= spare:
        raise SettingsError(
            f"kv_cache_memory_bytes is {budget}, but a page of {PAGE_TOKENS} tokens needs {needs.page} and "
            f"{spare} are free beside the model. Set it between those."
        )
    budget = cache_budget(needs, available, context, settings, share)
    context, shortage = context_within(budget, needs, context, settings)
    if shortage:
        logger.warning("%s, so the context is %d tokens.", shortage, context)
    return Capacity(pages_within(budget, needs, context), context)


def is_context_chosen(settings: EngineSettings) -> bool:
    return _chosen_context(settings) is not None


def wanted_context(needs: Needs, settings: EngineSettings) -> int:
    context = _chosen_context(settings) or needs.context_length
    if context > needs.context_limit:
        raise SettingsError(
            f"max_model_len is {context}, but the model was made for {needs.context_limit} tokens, and gives "
            f"nonsense beyond them. Set it to {needs.context_limit} or less."
        )
    return context


def least_context(needs: Needs, settings: EngineSettings) -> int:
    """Unless a context was asked for, no layer leaves a GPU for the sake of a longer one than this."""
    context = wanted_context(needs, settings)
    return context if is_context_chosen(settings) else min(context, _MODEST_CONTEXT)


def pages_for_states(budget: int, needs: Needs, settings: EngineSettings) -> int:
    """Each running sequence needs a recurrent state, so a context that nobody asked for leaves room for some."""
    states = next((window for window in needs.windows if window.spacing > 1), None)
    if states is None or is_context_chosen(settings):
        return 0
    count = min(_USUAL_STATES, budget // 2 // needs.mean_page // states.spacing)
    return count * states.spacing if count > states.most_pages else 0


def context_within(
    budget: int, needs: Needs, context: int, settings: EngineSettings, place: str | None = None
) -> tuple[int, str | None]:
    """As much of the context as a cache of `budget` bytes holds, and why, if that is not all."""
    pages = pages_for_states(budget, needs, settings)
    if (wanted := needs.cache(context, pages)) <= budget:
        return context, None
    where = f" on {place}" if place else ""
    shortage = f"A context of {context} tokens needs {size(wanted)} of cache{where}, but it has {size(budget)}"
    return shortened(shortage, needs.longest_context(budget, context, pages), settings), shortage


def shortened(shortage: str, context: int, settings: EngineSettings) -> int:
    """The context that fits, unless the user chose a longer one."""
    if is_context_chosen(settings):
        raise SettingsError(f"{shortage}. Set max_model_len to {context} or less, or give the cache more memory.")
    return context


def cache_budget(
    needs: Needs, available: int, context: int, settings: EngineSettings, share: float = SHARE_OF_SPARE_MEMORY
) -> int:
    usual = needs.cache(context, _USUAL_CACHE_BYTES // needs.mean_page)
    return settings.kv_cache_memory_bytes or min(usual, int(needs.spare(available) * share))


def gpu_cache_budget(needs: Needs, spare: int, context: int, settings: EngineSettings) -> int:
    """More than all running sequences can use could only keep old prefixes, so it is taken only when asked for."""
    if settings.is_given("gpu_memory_utilization"):
        return spare
    return min(spare, needs.cache_for(context, settings.max_num_seqs))


def pages_within(budget: int, needs: Needs, context: int) -> int:
    return bisect_right(range(budget // needs.mean_page + 1), budget, key=lambda count: needs.cache(context, count)) - 1


def _chosen_context(settings: EngineSettings) -> int | None:
    return None if settings.max_model_len == -1 else settings.max_model_len


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
