"""The samplers' names, and the order in which they run."""

from collections.abc import Sequence
from typing import Any

from loadstone.checks import is_whole

DEFAULT_ORDER = (
    *("dry", "penalties", "no_repeat_ngram", "temperature", "top_nsigma", "top_k", "top_p", "top_a", "min_p"),
    *("tfs", "eta_cutoff", "epsilon_cutoff", "typical_p", "quadratic", "xtc"),
)
BY_NUMBER = (
    *("top_p_top_k", "top_a", "min_p", "tfs", "typical_p", "temperature", "penalties", "dry", "no_repeat_ngram"),
    *("top_nsigma", "eta_cutoff", "epsilon_cutoff", "quadratic", "xtc"),
)
"""As Aphrodite numbers them."""


def order_of(priority: Sequence[int | str] | None, temperature_last: bool = False) -> list[str]:
    if not priority:
        return sorted(DEFAULT_ORDER, key=lambda name: temperature_last and name == "temperature")
    names = (each.lower() if isinstance(each, str) else BY_NUMBER[each] for each in priority)
    return [part for name in names for part in (("top_k", "top_p") if name == "top_p_top_k" else (name,))]


def is_priority(value: Any) -> bool:
    return (
        isinstance(value, list | tuple)
        and len(value) <= len(DEFAULT_ORDER)
        and all(isinstance(each, str) or (is_whole(each) and 0 <= each < len(BY_NUMBER)) for each in value)
        and sorted(order_of(value)) == sorted(DEFAULT_ORDER)
    )
