"""A model's own defaults for generation, where it has no generation_config.json."""

from collections.abc import Mapping
from typing import Any

# Those of transformers' GenerationConfig that decide which token comes next, or when to stop.
_GENERATION_KEYS = (
    *("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"),
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "stop_strings"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff"),
    *("repetition_penalty", "no_repeat_ngram_size", "num_beams", "length_penalty", "early_stopping"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"),
)

GGUF_SAMPLING = "general.sampling."
GGUF_SAMPLING_RENAMED = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}


def generation_in_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """What stands in for generation_config.json. As in transformers, a wrapped text model fills the gaps."""
    wrapped = (config.get(key) for key in ("decoder", "generator", "text_config"))
    inner = next((part for part in wrapped if part and isinstance(part, dict)), {})
    return {key: part[key] for part in (inner, config) for key in _GENERATION_KEYS if part.get(key) is not None}


def generation_in_gguf(metadata: Mapping[str, Any]) -> dict[str, Any]:
    sampling = {key.removeprefix(GGUF_SAMPLING): metadata[key] for key in metadata if key.startswith(GGUF_SAMPLING)}
    return {GGUF_SAMPLING_RENAMED.get(key, key): value for key, value in sampling.items()}
