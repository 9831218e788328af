"""Rotary tables, with their scaling in transformers' older and newer spelling and in GGUF's."""

import logging
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.families.config import Config, shown
from loadstone.model.spec import Rotary, Weight

logger = logging.getLogger(__name__)

Frequencies = NDArray[np.float64]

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
    apply: Callable[[Frequencies, _Scaling, float], tuple[Frequencies, float]]
    keys: set[str]
    """Its settings, beside those that all kinds have."""


def rotary(config: Config, head_size: int, context: int, adjacent: bool) -> tuple[Rotary, int, int]:
    """The table, the context length (which YaRN may stretch), and the longest that a user may ask for."""
    values = _gguf_values(config, head_size) if config.is_gguf else _hf_values(config)
    scaling = _Scaling(config, {"original_max_position_embeddings": context, **values})
    theta = config.positive(config.key("rope_theta"), values["rope_theta"], 10000.0)
    if theta <= 1:
        config.invalid(f"The setting {config.key('rope_theta')} is {theta}, and must be above 1.")
        theta = 10000.0
    frequencies, scale = theta ** -(np.arange(0, head_size, 2) / head_size), 1.0

    kind = values["rope_type"]
    if isinstance(kind, str) and kind in _SCALINGS:
        frequencies, scale = _SCALINGS[kind].apply(frequencies, scaling, theta)
    elif kind not in (None, "default"):
        config.refuse(
            f"The rotary scaling {shown(kind)} is not implemented.",
            f"Use a version of the model that has no scaling, or one of: {', '.join(_SCALINGS)}.",
        )
    if kind == "yarn" and values.get("factor"):
        context = max(context, int(scaling.number("original_max_position_embeddings") * scaling.number("factor")))
    # Some linearly scaled models give their length before scaling, and some after it, so only the user can know.
    limit = max(context, int(context * scaling.number("factor"))) if kind == "linear" else context

    divisors = Weight("", "rope_freqs.weight", (head_size // 2,))
    stored = divisors if config.is_gguf and divisors.gguf_name in config.tensors else None
    if config.is_gguf:
        scale *= config.number("rope.scaling.attn_factor", 1.0)
    return Rotary(tuple(frequencies.tolist()), scale, adjacent, stored), context, limit


def _hf_values(config: Config) -> dict[str, Any]:
    older, newer = config.raw("rope_scaling"), config.raw("rope_parameters")
    key, given = ("rope_scaling", older) if older else ("rope_parameters", newer)
    empty: dict[str, Any] = {}
    values = dict(config.checked(key, given, empty, _is_flat_object, "an object of plain values", empty))
    values.setdefault("rope_type", values.get("type"))
    _report_unknown(values)
    # Scaling that is added in the older spelling must not lose a base that was saved in the newer one.
    values.setdefault("rope_theta", config.raw("rope_theta") or (newer["rope_theta"] if _has_base(newer) else None))
    if (original := config.raw("original_max_position_embeddings")) is not None:
        values["original_max_position_embeddings"] = original
    if (share := values.get("partial_rotary_factor", config.raw("partial_rotary_factor"))) not in (None, 1):
        config.unimplemented("partial_rotary_factor", share)
    return values


def _report_unknown(values: Mapping[str, Any]) -> None:
    """transformers ignores these too, but other engines obey some, such as attn_factor."""
    kind = values["rope_type"] or "default"
    unused = values.keys() - _KEYS_OF_ALL
    if isinstance(kind, str) and kind in _SCALINGS:
        unused -= _SCALINGS[kind].keys
    elif kind != "default":
        return  # The kind itself is refused.
    for key in sorted(unused, key=str):
        logger.warning("The rotary setting %s has no effect: %s scaling does not use it.", shown(key), kind)


def _is_flat_object(value: Any) -> bool:
    return isinstance(value, dict) and not any(isinstance(item, dict) for item in value.values())


def _has_base(parameters: Any) -> bool:
    return isinstance(parameters, dict) and "rope_theta" in parameters


def _gguf_values(config: Config, head_size: int) -> dict[str, Any]:
    config.require("rope.dimension_count", head_size)
    config.raw("rope.scaling.finetuned")  # Says how the model was trained, not how it runs.
    newer, older = config.raw("rope.scaling.factor"), config.raw("rope.scale_linear")
    kind = config.raw("rope.scaling.type") or "linear"
    values = {
        "rope_type": None if kind == "none" else kind,
        "rope_theta": config.raw("rope_theta"),
        "factor": newer or older or 1.0,
        "beta_fast": config.raw("rope.scaling.yarn_beta_fast"),
        "beta_slow": config.raw("rope.scaling.yarn_beta_slow"),
    }
    if original := config.raw("rope.scaling.original_context_length"):
        values["original_max_position_embeddings"] = original
    return values


def _dynamic(frequencies: Frequencies, scaling: _Scaling, theta: float) -> tuple[Frequencies, float]:
    """It changes nothing within the configured context, and no longer one is allowed."""
    return frequencies, 1.0


def _linear(frequencies: Frequencies, scaling: _Scaling, theta: float) -> tuple[Frequencies, float]:
    return frequencies / scaling.number("factor"), 1.0


def _llama3(frequencies: Frequencies, scaling: _Scaling, theta: float) -> tuple[Frequencies, float]:
    turns = frequencies * scaling.number("original_max_position_embeddings") / (2 * math.pi)
    low, high = scaling.number("low_freq_factor"), scaling.number("high_freq_factor")
    return _slowed(frequencies, scaling.number("factor"), 1 - _ramp(turns, low, high)), 1.0


def _yarn(frequencies: Frequencies, scaling: _Scaling, theta: float) -> tuple[Frequencies, float]:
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


def _ramp(values: Frequencies, start: float, end: float) -> Frequencies:
    return np.clip((values - start) / (end - start or 0.001), 0, 1)


def _slowed(frequencies: Frequencies, factor: float, share: Frequencies) -> Frequencies:
    return frequencies * (1 - share + share / factor)


_SCALINGS = {
    "dynamic": _Kind(_dynamic, {"factor"}),
    "linear": _Kind(_linear, {"factor"}),
    "llama3": _Kind(_llama3, {"factor", "low_freq_factor", "high_freq_factor"}),
    "yarn": _Kind(
        _yarn, {"factor", "attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}
    ),
}
