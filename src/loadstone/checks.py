"""Checks of the values that users give as settings. A bool is not a number here, though Python says so."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Rule:
    expected: str
    """Completes "must be ..."."""
    holds: Callable[[Any], bool]

    def or_none(self) -> "Rule":
        return Rule(self.expected, lambda value: value is None or self.holds(value))

    def fault(self, name: str, value: Any) -> str | None:
        return None if self.holds(value) else f"{name} must be {self.expected}, but is {value!r:.80}."


def plain(value: Any) -> Any:
    """A numpy scalar as Python's own, whose arithmetic neither wraps round nor loses its sign."""
    return value.item() if isinstance(value, np.generic) else value


def is_whole(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    # Within float32, in which logits are kept. NaN fails the comparison.
    return (is_whole(value) or isinstance(value, float | np.floating)) and bool(abs(value) < 1e38)


def whole(least: int, most: float = math.inf) -> Rule:
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    return Rule(f"a whole number {span}", lambda value: is_whole(value) and least <= value <= most)


def number(least: float, most: float = math.inf) -> Rule:
    span = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    return Rule(f"a number {span}", lambda value: is_number(value) and least <= value <= most)


def one_of(*choices: str) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: isinstance(value, str) and value in choices)


def list_of(items: str, holds: Callable[[Any], bool], most: int) -> Rule:
    return Rule(
        f"a list of at most {most} {items}",
        lambda value: isinstance(value, list | tuple) and len(value) <= most and all(map(holds, value)),
    )


FLAG = Rule("true or false", lambda value: isinstance(value, bool))
TEXT = Rule("text", lambda value: isinstance(value, str))
