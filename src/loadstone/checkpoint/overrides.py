"""Lays the user's overrides over a checkpoint's settings."""

import difflib
from collections.abc import Mapping
from typing import Any

from loadstone.checkpoint.messages import printable
from loadstone.errors import CheckpointError, Problem

ROTARY_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_FULL, _SLIDING, _SLIDING_BASE = "full_attention", "sliding_attention", "rope_local_base_freq"
ROTARY_KEYS = ("rope_parameters", "rope_scaling", _SLIDING_BASE, *ROTARY_BESIDE_SCALING)


def override_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides, also to the text model inside a multimodal wrapper."""
    merged = _overridden(config, overrides)
    inner, own = config.get("text_config"), overrides.get("text_config", {})
    if isinstance(inner, dict) and isinstance(own, Mapping):
        shared = {key: value for key, value in overrides.items() if key not in ("model_type", "text_config")}
        merged["text_config"] = _overridden(_overridden(inner, shared), own)
    return merged


def _overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Rotary settings have two spellings, and an override in either must win over both."""
    merged = {**config, **overrides}
    if overrides.keys().isdisjoint(ROTARY_KEYS):
        return merged
    if not (keyed := _by_layer_type(config) | _by_layer_type(overrides)):
        return merged | {"rope_parameters": None, **_older_rotary(config), **_older_rotary(overrides)}
    for kind in dict.fromkeys([*keyed, _FULL, _SLIDING]):
        older = _older_rotary(_seen_by(kind, config)) | _older_rotary(_seen_by(kind, overrides))
        scaling = older.pop("rope_scaling", None) or {}
        given = {key: value for key, value in older.items() if value is not None}
        # What is no object is passed on, for the family to refuse.
        is_object = isinstance(scaling, Mapping)
        keyed[kind] = {"rope_type": scaling.get("type", "default"), **scaling, **given} if is_object else scaling
    return {key: value for key, value in merged.items() if key not in ROTARY_KEYS} | {"rope_parameters": keyed}


def _by_layer_type(settings: Mapping[str, Any]) -> dict[str, Any]:
    """rope_parameters, if it has a part for each type of layer, as Gemma 3's has."""
    parameters = settings.get("rope_parameters")
    return dict(parameters) if isinstance(parameters, Mapping) and parameters.keys() & {_FULL, _SLIDING} else {}


def _seen_by(kind: str, settings: Mapping[str, Any]) -> dict[str, Any]:
    """The rotary settings of one type of layer. Those that name no type are the full layers'."""
    keyed = _by_layer_type(settings)
    seen = {key: settings[key] for key in ROTARY_KEYS if key in settings and kind == _FULL}
    if kind == _SLIDING and _SLIDING_BASE in settings:
        seen["rope_theta"] = settings[_SLIDING_BASE]
    if keyed:
        seen.pop("rope_parameters", None)
    return seen | ({"rope_parameters": keyed[kind]} if kind in keyed else {})


def _older_rotary(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those rotary settings that are given, with the base apart from the scaling. The last to be read wins."""
    older: dict[str, Any] = {}
    scaling_key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    for part in (settings.get("rope_parameters"), settings, settings.get(scaling_key)):
        if isinstance(part, Mapping):
            older |= {key: part[key] for key in ROTARY_BESIDE_SCALING if part.get(key) is not None}
    if "rope_scaling" in settings or "rope_parameters" in settings:
        scaling = settings.get(scaling_key)
        if isinstance(scaling, Mapping):
            scaling = {key: value for key, value in scaling.items() if key not in ROTARY_BESIDE_SCALING}
        older["rope_scaling"] = scaling
    return {key: None for key in ROTARY_BESIDE_SCALING if key in settings} | older


def override_gguf(metadata: Mapping[str, Any], overrides: Mapping[str, Any], model_name: str) -> dict[str, Any]:
    """Apply overrides, refusing those that nothing would read, such as config.json's names."""
    settings = {**metadata, **overrides}
    architecture = printable(settings.get("general.architecture", "<architecture>"))
    prefixes = (f"{architecture}.", "general.", "tokenizer.")
    problems = []
    for key in overrides:
        if key not in metadata and not key.startswith(prefixes):
            similar = difflib.get_close_matches(f"{architecture}.{key}", metadata, n=1, cutoff=0.85)
            problems.append(
                Problem(
                    f"The override {printable(key)} is not a key of this GGUF, so it would have no effect.",
                    f'Use GGUF\'s own keys, which start with "{architecture}.", "general." or "tokenizer."'
                    + (f", such as {printable(similar[0])}." if similar else "."),
                )
            )
    if problems:
        raise CheckpointError(model_name, problems)
    return settings
