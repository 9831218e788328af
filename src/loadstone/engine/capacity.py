"""Shares out memory: whether the weights fit, how large the cache may grow, and so how long a context can be."""

import logging
from dataclasses import dataclass

from loadstone.engine.settings import EngineSettings
from loadstone.errors import CheckpointError, Problem, SettingsError
from loadstone.model.step import PAGE_TOKENS

logger = logging.getLogger(__name__)

# The prefix cache fills whatever it is given, so it gets no more than this unless one context needs it.
_USUAL_CACHE_BYTES = 4 << 30
_SHARE_OF_SPARE_MEMORY = 0.8


@dataclass(frozen=True)
class Needs:
    weights: int
    working: int
    page: int
    context_length: int
    context_limit: int


@dataclass(frozen=True)
class Capacity:
    pages: int
    max_model_len: int
    """Always fits in `pages`, so the oldest sequence can finish whatever else is waiting."""


def plan_capacity(model: str, needs: Needs, available: int, settings: EngineSettings) -> Capacity:
    spare = available - needs.weights - needs.working
    if spare * _SHARE_OF_SPARE_MEMORY < needs.page:
        cause = (
            f"It needs {size(needs.weights)} of memory for weights and {size(needs.working + needs.page)} to work in, "
            f"but {size(available)} is available."
        )
        fix = "Free some memory, or use a smaller model or a more strongly quantised GGUF of this one."
        if needs.weights < available:
            fix = f"Lower --max-num-batched-tokens and --max-num-seqs, which set the room to work in. {fix}"
        raise CheckpointError(model, [Problem(cause, fix)])

    chosen = None if settings.max_model_len == -1 else settings.max_model_len
    context = chosen or needs.context_length
    if context > needs.context_limit:
        raise SettingsError(
            f"max_model_len is {context}, but the model was made for {needs.context_limit} tokens, and gives "
            f"nonsense beyond them. Set it to {needs.context_limit} or less."
        )
    context_bytes = -(-context // PAGE_TOKENS) * needs.page
    budget = settings.kv_cache_memory_bytes
    if budget is None:
        budget = min(max(_USUAL_CACHE_BYTES, context_bytes), int(spare * _SHARE_OF_SPARE_MEMORY))
    elif not needs.page <= budget <= spare:
        raise SettingsError(
            f"kv_cache_memory_bytes is {budget}, but a page of {PAGE_TOKENS} tokens needs {needs.page} and "
            f"{spare} are free beside the model. Set it between those."
        )

    pages = budget // needs.page
    if pages * PAGE_TOKENS < context:
        shortage = f"A context of {context} tokens needs {size(context_bytes)} of cache, but it has {size(budget)}"
        context = pages * PAGE_TOKENS
        if chosen:
            raise SettingsError(f"{shortage}. Set max_model_len to {context} or less, or give the cache more memory.")
        logger.warning("%s, so the context is %d tokens.", shortage, context)
    return Capacity(pages, context)


def size(count: int) -> str:
    return f"{count / 1e9:.2f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"
