"""Qwen2, Qwen2.5 and the dense Qwen3 models."""

from loadstone.families.config import Config
from loadstone.families.decoder import ATTENTION, QUERY_KEY_VALUE, llama_like
from loadstone.model.spec import ModelSpec

_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 4096,
    "intermediate_size": 22016,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
}


def qwen2(config: Config) -> ModelSpec:
    """Llama with biases on the query, key and value projections."""
    config.default_to(**_DEFAULTS)
    return _without_windows(config, llama_like(config, biased=QUERY_KEY_VALUE))


def qwen3(config: Config) -> ModelSpec:
    """Llama with a norm on each query and key head."""
    config.default_to(**_DEFAULTS, head_dim=128)
    biased = ATTENTION if config.flag("attention_bias") else ()
    return _without_windows(config, llama_like(config, biased=biased, head_norms=True))


def _without_windows(config: Config, spec: ModelSpec) -> ModelSpec:
    """Most Qwen configs name a sliding window and leave it switched off."""
    if config.is_gguf:
        return spec
    kinds = config.raw("layer_types")
    if kinds is not None:
        windowed = not isinstance(kinds, list) or any(kind != "full_attention" for kind in kinds)
    else:
        first = config.checked("max_window_layers", config.raw("max_window_layers"), 28, _is_int, "a whole number", 0)
        windowed = config.flag("use_sliding_window") and bool(config.raw("sliding_window")) and first < len(spec.layers)
    if windowed and not _spans_context(config, kinds, spec):
        config.refuse(
            "Some layers use a sliding window (use_sliding_window, layer_types), which Loadstone does not implement.",
            "Within the window the answers are the same without it: set --max-model-len to the sliding_window, "
            'and pass --hf-overrides \'{"use_sliding_window": false, "layer_types": null}\'.',
        )
    return spec


def _spans_context(config: Config, kinds: object, spec: ModelSpec) -> bool:
    """Whether the window is so long that it hides nothing."""
    window, known = config.raw("sliding_window"), ("full_attention", "sliding_attention")
    plain = kinds is None or (isinstance(kinds, list) and all(kind in known for kind in kinds))
    return plain and _is_int(window) and window >= spec.context_limit


def _is_int(value: object) -> bool:
    return type(value) is int
