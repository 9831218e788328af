"""Rotary settings, brought from transformers' older and newer spellings and from GGUF's into one."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from loadstone.families.config import Config

logger = logging.getLogger(__name__)

_LAYER_KINDS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class RotarySettings:
    kind: Any
    """The scaling's name, or None."""
    values: Mapping[str, Any]
    """Under transformers' names, unchecked."""
    adjacent: bool = False
    may_be_partial: bool = False
    """Whether the family lets only part of each head turn."""
    is_paired_anew: bool = False
    """Whether pairs are adjacent only because GGUF's converter has reordered the rows."""
    takes_divisors: bool = True
    """Whether a GGUF's rope_freqs.weight is for this table."""


def rotary_settings(config: Config, layers: str | None = None) -> RotarySettings:
    """`layers` is the kind of layer, in a family whose settings differ by it."""
    if config.is_gguf:
        return _from_gguf(config)
    newer, older = _newer(config, layers), _object(config, "rope_scaling", config.raw("rope_scaling"))
    values = dict(older or newer)
    # Scaling that is added in the older spelling must not lose a base that was saved in the newer one.
    for key in ("rope_theta", "partial_rotary_factor"):
        given = config.raw(key)
        values.setdefault(key, given if config.gives(key) else newer.get(key, given))
    if (original := config.raw("original_max_position_embeddings")) is not None:
        values["original_max_position_embeddings"] = original
    return _named(values)


def llama_rotary_settings(config: Config) -> RotarySettings:
    return replace(rotary_settings(config), adjacent=config.is_gguf, is_paired_anew=config.is_gguf)


def local_rotary_settings(config: Config) -> RotarySettings:
    """For sliding layers that have a base of their own, and that the model's scaling passes by."""
    if config.is_gguf:
        return RotarySettings(None, {"rope_theta": config.raw("rope.freq_base_swa")}, takes_divisors=False)
    return _named({"rope_theta": config.raw("rope_local_base_freq"), **_newer(config, "sliding_attention")})


def _named(values: Mapping[str, Any]) -> RotarySettings:
    kind = values.get("rope_type", values.get("type"))
    return RotarySettings(None if kind == "default" else kind, values)


def _newer(config: Config, layers: str | None) -> Mapping[str, Any]:
    given = config.raw("rope_parameters")
    if layers and isinstance(given, dict):
        if given.keys() & _LAYER_KINDS:
            return _object(config, f"rope_parameters.{layers}", given.get(layers))
        if layers == "sliding_attention":
            return {}
    return _object(config, "rope_parameters", given)


def _object(config: Config, key: str, value: Any) -> Mapping[str, Any]:
    def fits(value: Any) -> bool:
        return isinstance(value, dict) and not any(isinstance(item, dict) for item in value.values())

    empty: dict[str, Any] = {}
    return config.checked(key, value, empty, fits, "an object of plain values", empty)


def _from_gguf(config: Config) -> RotarySettings:
    config.raw("rope.scaling.finetuned")  # Says how the model was trained, not how it runs.
    newer, older = config.raw("rope.scaling.factor"), config.raw("rope.scale_linear")
    kind = config.raw("rope.scaling.type") or "linear"
    if "rope_factors_long.weight" in config.tensors and kind in ("linear", "none") and (newer or older or 1) == 1:
        kind = "longrope"  # Phi-3's files say so by their tensors alone.
    if config.raw("rope.scaling.yarn_attn_factor") not in (None, 1):
        logger.warning("The setting rope.scaling.yarn_attn_factor has no effect, as in llama.cpp.")
    values = {
        "rope_theta": config.raw("rope_theta"),
        "factor": newer or older or 1.0,
        "beta_fast": config.raw("rope.scaling.yarn_beta_fast"),
        "beta_slow": config.raw("rope.scaling.yarn_beta_slow"),
        "truncate": config.flag("rope.scaling.yarn_truncate", True),
    }
    if original := config.raw("rope.scaling.original_context_length"):
        values["original_max_position_embeddings"] = original
    return RotarySettings(None if kind == "none" else kind, values)
