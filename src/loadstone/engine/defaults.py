"""The model's own sampling defaults and end tokens."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoint import printable
from loadstone.checks import FLAG, is_whole
from loadstone.engine.settings import EngineSettings
from loadstone.errors import Problem, SettingsError
from loadstone.sampling.params import RULES

logger = logging.getLogger(__name__)

# generation_config.json's names, and SamplingParams'.
_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_new_tokens": "max_tokens",
}
# Defaults that transformers or llama.cpp would apply and we cannot, with the value that means "off".
_NOT_APPLIED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "min_new_tokens": 0,
    "mirostat": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "stop_strings": [],
    "suppress_tokens": [],
    "typical_p": 1,
    "xtc_probability": 0,
}


@dataclass(frozen=True)
class ModelDefaults:
    sampling: Mapping[str, Any]
    """Arguments for SamplingParams."""
    end_ids: frozenset[int]
    problems: tuple[Problem, ...]


def model_defaults(generation: Mapping[str, Any], settings: EngineSettings) -> ModelDefaults:
    overrides = settings.override_generation_config or {}
    known = [*_NAMES, "do_sample", "eos_token_id"]
    if unknown := [name for name in overrides if name not in known]:
        raise SettingsError(f"override_generation_config cannot set {unknown[0]}. It can set: {', '.join(known)}.")
    own = generation if settings.generation_config == "auto" else {}
    for name, off in _NOT_APPLIED.items():
        if own.get(name) not in (None, off):
            logger.warning("The model's default for %s is not applied, as that sampler is not implemented.", name)

    sampling: dict[str, Any] = {}
    for layer in (own, overrides):
        sampling |= {_NAMES[name]: value for name, value in layer.items() if name in _NAMES and value is not None}
    do_sample = overrides.get("do_sample", None if "temperature" in overrides else own.get("do_sample"))
    if do_sample is False:
        sampling["temperature"] = 0.0
    faults = [fault for name, value in sampling.items() if (fault := RULES[name].fault(name, value))]
    if fault := FLAG.or_none().fault("do_sample", do_sample):
        faults.append(fault)

    ends = {**generation, **overrides}.get("eos_token_id")
    end_ids = ends if isinstance(ends, list) else [] if ends is None else [ends]
    if not all(map(is_whole, end_ids)):
        faults.append(f"eos_token_id must be a token id or a list of them, but is {ends!r}.")
        end_ids = []
    fix = "Correct it there, or give a good value with --override-generation-config."
    problems = tuple(Problem(f"In the generation config, {printable(fault)}", fix) for fault in faults)
    return ModelDefaults(sampling, frozenset(end_ids), problems)
