"""Rotary tables and their scalings."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.families.config import Config, shown
from loadstone.families.rotary_settings import RotarySettings
from loadstone.model.spec import Frequencies, Rotary, Source, Weight

logger = logging.getLogger(__name__)

Radians = NDArray[np.float64]

_KEYS_OF_ALL = {"type", "rope_type", "rope_theta", "partial_rotary_factor", "original_max_position_embeddings"}


@dataclass(frozen=True)
class _Scaling:
    """The rotary settings, under transformers' names."""

    config: Config
    values: Mapping[str, Any]

    def number(self, name: str, fallback: float | None = None) -> float:
        return self.config.positive(f"{name} (of the rotary scaling)", self.values.get(name), fallback)


@dataclass(frozen=True)
class _Kind:
    apply: Callable[[Radians, _Scaling, float], tuple[Radians, float]]
    keys: set[str]
    """Its settings, beside those that all kinds have."""


def rotary(config: Config, settings: RotarySettings, head_size: int) -> tuple[Rotary, int, int]:
    """The table, the context length (which YaRN may stretch), and the longest that a user may ask for."""
    context, kind = config.size("max_position_embeddings"), settings.kind
    scaling = _Scaling(config, {"original_max_position_embeddings": context, **settings.values})
    theta = config.positive(config.key("rope_theta"), settings.values.get("rope_theta"), 10000.0)
    if theta <= 1:
        config.invalid(f"The setting {config.key('rope_theta')} is {theta}, and must be above 1.")
        theta = 10000.0
    turning = head_size if kind == "proportional" else _turning_values(config, settings, head_size)
    frequencies, scale = theta ** -(np.arange(0, turning, 2) / turning), 1.0

    if isinstance(kind, str) and kind in _SCALINGS:
        frequencies, scale = _SCALINGS[kind].apply(frequencies, scaling, theta)
    elif kind is not None:
        config.refuse(
            f"The rotary scaling {shown(kind)} is not implemented.",
            f"Use a version of the model that has no scaling, or one of: {', '.join(_SCALINGS)}.",
        )
    if config.is_gguf:
        scale *= config.number("rope.scaling.attn_factor", 1.0)
    else:
        _report_unknown(settings)
    if kind == "yarn" and settings.values.get("factor"):
        context = max(context, int(scaling.number("original_max_position_embeddings") * scaling.number("factor")))
    # Some linearly scaled models give their length before scaling, and some after it, so only the user can know.
    limit = max(context, int(context * scaling.number("factor"))) if kind == "linear" else context

    divisors = "rope_freqs.weight" if settings.takes_divisors else ""
    table = Rotary(_divided(config, frequencies, divisors, optional=True), scale, settings.adjacent)
    return (_with_two_lengths(table, frequencies, scaling) if kind == "longrope" else table), context, limit


def _turning_values(config: Config, settings: RotarySettings, head_size: int) -> int:
    """How many of a head's values turn."""
    if config.is_gguf:
        key, given = config.key("rope.dimension_count"), config.raw("rope.dimension_count")
        count = config.size("rope.dimension_count", head_size)
    else:
        key, given = "partial_rotary_factor", settings.values.get("partial_rotary_factor")
        count = int(head_size * config.positive(key, given, 1.0))
    if count == head_size or (settings.may_be_partial and 0 < count < head_size and count % 2 == 0):
        return count
    if config.describes_tensors:
        config.unimplemented(key, given)
    return head_size


def _divided(config: Config, frequencies: Radians, name: str, optional: bool = False) -> Frequencies:
    """With the GGUF tensor of this name as divisors."""
    stored = config.is_gguf and (name in config.tensors or not optional)
    divisors = Weight(Source(""), Source(name), frequencies.shape) if stored else None
    return Frequencies(tuple(frequencies.tolist()), divisors)


def _with_two_lengths(table: Rotary, frequencies: Radians, scaling: _Scaling) -> Rotary:
    """LongRoPE slows each pair by one factor within the original context, and by another beyond it."""
    config, pairs = scaling.config, len(frequencies)

    def fits(value: Any) -> bool:
        numbers = isinstance(value, list) and all(type(each) in (int, float) and 0 < each < 1e30 for each in value)
        return numbers and len(value) == pairs

    def slowed(length: str) -> Frequencies:
        if config.is_gguf:
            return _divided(config, frequencies, f"rope_factors_{length}.weight")
        key, kind = f"{length}_factor", f"a list of {pairs} numbers above 0"
        factors = config.checked(key, scaling.values.get(key), None, fits, kind, [1.0] * pairs)
        return Frequencies(tuple((frequencies / factors).tolist()))

    original = max(1, int(scaling.number("original_max_position_embeddings")))
    return replace(table, frequencies=slowed("short"), long_frequencies=slowed("long"), long_after=original)


def _report_unknown(settings: RotarySettings) -> None:
    """transformers ignores these too, but other engines obey some, such as attn_factor."""
    kind, unused = settings.kind, settings.values.keys() - _KEYS_OF_ALL
    if isinstance(kind, str) and kind in _SCALINGS:
        unused -= _SCALINGS[kind].keys
    elif kind is not None:
        return  # The kind itself is refused.
    for key in sorted(unused, key=str):
        logger.warning(
            "The rotary setting %s has no effect: %s scaling does not use it.", shown(key), kind or "default"
        )


def _longrope(frequencies: Radians, scaling: _Scaling, theta: float) -> tuple[Radians, float]:
    """Only the gain, which GGUF stores ready-made."""
    if scaling.config.is_gguf:
        return frequencies, 1.0
    original = max(2, scaling.number("original_max_position_embeddings"))
    factor = scaling.number("factor", scaling.config.size("max_position_embeddings") / original)
    return frequencies, scaling.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), original)))


def _dynamic(frequencies: Radians, scaling: _Scaling, theta: float) -> tuple[Radians, float]:
    """It changes nothing within the configured context, and no longer one is allowed."""
    return frequencies, 1.0


def _linear(frequencies: Radians, scaling: _Scaling, theta: float) -> tuple[Radians, float]:
    return frequencies / scaling.number("factor"), 1.0


def _proportional(frequencies: Radians, scaling: _Scaling, theta: float) -> tuple[Radians, float]:
    """The whole head is paired, and the slower pairs stand still."""
    turning = int(scaling.number("partial_rotary_factor", 1.0) * len(frequencies))
    return frequencies * (np.arange(len(frequencies)) < turning) / scaling.number("factor", 1.0), 1.0


def _llama3(frequencies: Radians, scaling: _Scaling, theta: float) -> tuple[Radians, float]:
    turns = frequencies * scaling.number("original_max_position_embeddings") / (2 * math.pi)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    return _slowed(frequencies, scaling.number("factor"), 1 - _ramp(turns, low, high)), 1.0


def _yarn(frequencies: Radians, scaling: _Scaling, theta: float) -> tuple[Radians, float]:
    original, pairs = scaling.number("original_max_position_embeddings"), len(frequencies)
    factor = scaling.number("factor", scaling.config.size("max_position_embeddings") / original)

    def pair_that_turns(times: float) -> float:
        return pairs * math.log(original / (2 * math.pi * times), theta)

    first, last = pair_that_turns(scaling.number("beta_fast", 32)), pair_that_turns(scaling.number("beta_slow", 1))
    if scaling.values.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    share = _ramp(np.arange(pairs, dtype=np.float64), max(first, 0), min(last, 2 * pairs - 1))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    weighted = scaling.values.get("mscale") and scaling.values.get("mscale_all_dim")
    usual = gain(scaling.number("mscale")) / gain(scaling.number("mscale_all_dim")) if weighted else gain(1)
    return _slowed(frequencies, factor, share), scaling.number("attention_factor", usual)


def _ramp(values: Radians, start: float, end: float) -> Radians:
    return np.clip((values - start) / (end - start or 0.001), 0, 1)


def _slowed(frequencies: Radians, factor: float, share: Radians) -> Radians:
    return frequencies * (1 - share + share / factor)


_SCALINGS = {
    "dynamic": _Kind(_dynamic, {"factor"}),
    "linear": _Kind(_linear, {"factor"}),
    "llama3": _Kind(_llama3, {"factor", "low_freq_factor", "high_freq_factor"}),
    "longrope": _Kind(_longrope, {"factor", "attention_factor", "short_factor", "long_factor"}),
    "proportional": _Kind(_proportional, {"factor"}),
    "yarn": _Kind(
        _yarn, {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
    ),
}
