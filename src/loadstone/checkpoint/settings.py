"""A checkpoint's settings with the user's overrides, and its own defaults for generation."""

import difflib
from collections.abc import Mapping
from typing import Any

from loadstone.checkpoint.messages import printable
from loadstone.errors import CheckpointError, Problem

# Those of transformers' GenerationConfig that decide which token comes next, or when to stop.
GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "num_beams", "length_penalty", "early_stopping"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)

_ROTARY_BESIDE_SCALING = ("rope_theta", "partial_rotary_factor")
_GGUF_SAMPLING = "general.sampling."
_GGUF_SAMPLING_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def generation_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What stands in for generation_config.json. As in transformers, a wrapped text model fills the gaps."""
    wrapped = (config.get(key) for key in ("decoder", "generator", "text_config"))
    inner = next((part for part in wrapped if part and isinstance(part, dict)), {})
    return {key: part[key] for part in (inner, config) for key in GENERATION_KEYS if part.get(key) is not None}


def generation_in_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {key.removeprefix(_GGUF_SAMPLING): metadata[key] for key in metadata if key.startswith(_GGUF_SAMPLING)}
    return {_GGUF_SAMPLING_RENAMED.get(key, key): value for key, value in sampling.items()}


def override_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Apply overrides. Rotary settings have two spellings, and an override in either must win over both."""
    merged = {**config, **overrides}
    if overrides.keys() & {"rope_parameters", "rope_scaling", *_ROTARY_BESIDE_SCALING}:
        merged |= {"rope_parameters": None, **_older_rotary(config), **_older_rotary(overrides)}
    return merged


def _older_rotary(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Those rotary settings that are given, with the base apart from the scaling. The last to be read wins."""
    older: dict[str, Any] = {}
    scaling_key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    for part in (settings.get("rope_parameters"), settings, settings.get(scaling_key)):
        if isinstance(part, Mapping):
            older |= {key: part[key] for key in _ROTARY_BESIDE_SCALING if part.get(key) is not None}
    if "rope_scaling" in settings or "rope_parameters" in settings:
        scaling = settings.get(scaling_key)
        if isinstance(scaling, Mapping):
            scaling = {key: value for key, value in scaling.items() if key not in _ROTARY_BESIDE_SCALING}
        older["rope_scaling"] = scaling
    return {key: None for key in _ROTARY_BESIDE_SCALING if key in settings} | older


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
