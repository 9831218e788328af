"""The model's own sampling defaults and end tokens."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoint import printable
from loadstone.checks import FLAG, is_whole
from loadstone.engine.settings import EngineSettings
from loadstone.errors import Problem, RequestError, SettingsError
from loadstone.sampling import llama_cpp
from loadstone.sampling.params import RULES

logger = logging.getLogger(__name__)

# generation_config.json's names, and SamplingParams'.
_NAMES = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")},
    **{name: name for name in ("repetition_penalty", "presence_penalty", "frequency_penalty", "no_repeat_ngram_size")},
    **{name: name for name in ("xtc_probability", "xtc_threshold", "mirostat_tau", "mirostat_eta")},
    "exponential_decay_length_penalty": "exponential_decay_length_penalty",
    "suppress_tokens": "custom_token_bans",
    "max_new_tokens": "max_tokens",
}
# GGUF's and Ollama's names, and those of llama.cpp's server.
_LLAMA_CPP = {
    "mirostat": "mirostat",
    "penalty_last_n": "repeat_last_n",
    "repeat_last_n": "repeat_last_n",
    "sequence": "samplers",
}
# Defaults that transformers would apply and we cannot, with the value that means "off".
_NOT_APPLIED = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "min_new_tokens": 0,
    "num_beams": 1,
    "stop_strings": [],
}


@dataclass(frozen=True)
class ModelDefaults:
    sampling: Mapping[str, Any]
    """Arguments for SamplingParams."""
    end_ids: frozenset[int]
    problems: tuple[Problem, ...]

    def sampling_within(self, vocab_size: int) -> Mapping[str, Any]:
        """As in transformers, suppressing a token that the model lacks is no fault."""
        if not (banned := self.sampling.get("custom_token_bans")):
            return self.sampling
        return {**self.sampling, "custom_token_bans": [token for token in banned if 0 <= token < vocab_size]}


def model_defaults(generation: Mapping[str, Any], settings: EngineSettings) -> ModelDefaults:
    overrides = settings.override_generation_config or {}
    known = [*_NAMES, *_LLAMA_CPP, "do_sample", "eos_token_id"]
    if unknown := [name for name in overrides if name not in known]:
        raise SettingsError(f"override_generation_config cannot set {unknown[0]}. It can set: {', '.join(known)}.")
    own = generation if settings.generation_config == "auto" else {}
    for name, off in _NOT_APPLIED.items():
        if own.get(name) not in (None, off):
            logger.warning("The model's default for %s is not applied, as that is not implemented.", name)

    sampling = _sampling(overrides, _sampling(own, {}, _warn_of), _refuse)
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


def _sampling(
    config: Mapping[str, Any], beneath: Mapping[str, Any], faulty: Callable[[str, str], None]
) -> dict[str, Any]:
    sampling = {**beneath} | {_NAMES[name]: config[name] for name in _NAMES if config.get(name) is not None}
    for name, theirs in _LLAMA_CPP.items():
        try:
            sampling = llama_cpp.translated({theirs: config.get(name)}, sampling)
        except RequestError as error:
            faulty(name, printable(str(error), 300))
    return sampling


def _warn_of(name: str, fault: str) -> None:
    """A default such as Mirostat 1 is no reason to refuse the model."""
    logger.warning("The model's default for %s is not applied: %s", name, fault)


def _refuse(name: str, fault: str) -> None:
    raise SettingsError(f"override_generation_config cannot set that {name}: {fault}")
