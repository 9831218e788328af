"""A folder's own config.json, respelled wherever transformers would refuse it or read it otherwise than Loadstone."""

from typing import Any

from loadstone.checkpoint.overrides import ROTARY_BESIDE_SCALING, ROTARY_KEYS
from loadstone.convert.hf_settings import CLASSES, SINCE_TRANSFORMERS_5
from loadstone.convert.original import Original
from loadstone.convert.translation import config_of, family_of, sketch
from loadstone.convert.turning import full_and_local, given_values
from loadstone.families.config import Config
from loadstone.families.registry import Family
from loadstone.families.rotary_settings import RotarySettings

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
# They describe the old files: how those are packed, where they were, and code that is not copied.
_OF_THE_FILES = (
    *("quantization_config", "compression_config", "auto_map", "_name_or_path", "transformers_weights"),
    *("_attn_implementation", "attn_implementation"),
)
_FLOATS = ("rms_norm_eps", "layer_norm_epsilon", "attn_logit_softcapping", "final_logit_softcapping")


def kept_config(original: Original) -> dict[str, Any]:
    family, settings = family_of(original), dict(original.checkpoint.settings)
    read, silent = config_of(family, original.checkpoint), config_of(family, sketch(original, "hf", {}, {}))
    if family.naming.has_vision:  # Its towers are not written, so the text model leaves its wrapper.
        outer = {key: settings[key] for key in TOKEN_IDS if settings.get(key) is not None}
        settings = {**(settings.get("text_config") or {}), **outer, "model_type": f"{family.model_type}_text"}
        settings["tie_word_embeddings"] = read.flag("tie_word_embeddings")
    # A saved model may have been a base model, or a class of a trainer's.
    settings["architectures"] = [CLASSES[settings["model_type"]]]
    if settings.get("rope_parameters") and "rope_parameters" in read.keys_read:
        others = {key: value for key, value in settings.items() if key not in map(read.key, ROTARY_KEYS)}
        settings = others | _rotary(family, read)

    def is_unset(key: str) -> bool:
        """transformers refuses most nulls, so one stays only where it switches a default off."""
        return settings[key] is None and (key in ROTARY_KEYS or (key in read.keys_read and silent.raw(key) is None))

    settings = {key: value for key, value in settings.items() if key not in _OF_THE_FILES and not is_unset(key)}
    return settings | _corrected(settings, original)


def _rotary(family: Family, config: Config) -> dict[str, Any]:
    """In one spelling alone, as readers rank the two differently. Every version of transformers knows the older."""
    full, local = full_and_local(family, config)
    values = _named(full)
    if family.gguf_architecture in SINCE_TRANSFORMERS_5 or (local and local.kind):  # The older cannot scale those.
        return {"rope_parameters": {"full_attention": values, "sliding_attention": _named(local)} if local else values}
    keys = {config.key(key): values[key] for key in ROTARY_BESIDE_SCALING if key in values}
    if full.kind or family.model_type == "gpt_oss":  # Its default is YaRN.
        keys["rope_scaling"] = {key: value for key, value in values.items() if key not in ROTARY_BESIDE_SCALING}
    return keys | ({"rope_local_base_freq": local.values.get("rope_theta")} if local else {})


def _named(settings: RotarySettings) -> dict[str, Any]:
    return given_values(settings) | {"rope_type": settings.kind or "default"}


def _corrected(settings: dict[str, Any], original: Original) -> dict[str, Any]:
    """transformers insists on each number's type, on a padding token that has a row, and on T5's first token."""
    corrected: dict[str, Any] = {key: float(settings[key]) for key in _FLOATS if type(settings.get(key)) is int}
    if type(scalar := settings.get("query_pre_attn_scalar")) is float:
        corrected["query_pre_attn_scalar"] = max(1, round(scalar))  # The rest goes into the query's weights.
    if type(padding := settings.get("pad_token_id")) is int and padding >= original.spec.vocab_size:
        corrected["pad_token_id"] = None
    if "mtp_num_hidden_layers" in settings:  # Layers that predict further tokens are not written.
        corrected["mtp_num_hidden_layers"] = 0
    if encoder := original.spec.encoder:
        corrected["decoder_start_token_id"] = encoder.start_token
    return corrected
