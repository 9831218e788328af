"""Qwen2, Qwen2.5 and Qwen3, dense and with experts."""

from collections.abc import Callable
from typing import Any

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.experts import experts, shared_expert
from loadstone.families.windows import layer_windows, window_size
from loadstone.model.spec import Attention, Layer, ModelSpec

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
    decoder = Decoder(config)
    windows = _windows(decoder)

    def layer(index: int) -> Layer:
        attention = decoder.attention(index, window=windows[index], input_biases=True)
        return decoder.layer(index, attention, decoder.feed_forward(index))

    return decoder.model(layer)


def qwen3(config: Config) -> ModelSpec:
    """Llama with a norm on each query and key head."""
    config.default_to(**_DEFAULTS, head_dim=128)
    decoder = Decoder(config)
    windows = _windows(decoder)
    return decoder.model(lambda i: decoder.layer(i, _normed_attention(decoder, i, windows[i]), decoder.feed_forward(i)))


def qwen3_moe(config: Config) -> ModelSpec:
    sizes = {"hidden_size": 2048, "intermediate_size": 6144, "num_hidden_layers": 24, "num_key_value_heads": 4}
    config.default_to(**_DEFAULTS | sizes, moe_intermediate_size=768, num_local_experts=128, num_experts_per_tok=8)
    decoder, window = Decoder(config), _window(config)
    has_experts, normalised = _layers_with_experts(config), config.flag("norm_topk_prob", config.is_gguf)

    def layer(index: int) -> Layer:
        attention = _normed_attention(decoder, index, window)
        if not has_experts(index):
            return decoder.layer(index, attention, decoder.feed_forward(index))
        return decoder.layer(
            index, attention, experts(decoder, index, config.size("moe_intermediate_size"), normalised)
        )

    return decoder.model(layer)


def qwen2_moe(config: Config) -> ModelSpec:
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 24, "moe_intermediate_size": 1408}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 16, "shared_expert_intermediate_size": 5632}
    config.default_to(**_DEFAULTS | sizes, num_local_experts=60, num_experts_per_tok=4)
    decoder, has_experts, last = Decoder(config), _layers_with_experts(config), config.count("max_window_layers", 28)
    windows = layer_windows(config, decoder.depth, _window(config), lambda index: index % 2 == 0 and index < last)
    dense, normalised = config.size("intermediate_size"), config.flag("norm_topk_prob")
    inner = config.size("moe_intermediate_size", max(1, dense // config.size("num_experts_per_tok")))
    shared = config.size("shared_expert_intermediate_size", dense)

    def layer(index: int) -> Layer:
        attention = decoder.attention(index, window=windows[index], input_biases=config.flag("qkv_bias", True))
        if not has_experts(index):
            return decoder.layer(index, attention, decoder.feed_forward(index))
        bodies = experts(decoder, index, inner, normalised), shared_expert(decoder, index, shared)
        return decoder.layer(index, attention, *bodies)

    return decoder.model(layer)


def _layers_with_experts(config: Config) -> Callable[[int], bool]:
    config.spell(num_local_experts="num_experts")
    none: list[Any] = []
    dense = config.checked("mlp_only_layers", config.raw("mlp_only_layers"), none, _is_list, "a list", none)
    step = config.size("decoder_sparse_step", 1)
    config.raw("intermediate_size")  # GGUF has it even where no layer is dense.
    return lambda index: index not in dense and (index + 1) % step == 0 and config.raw("num_local_experts") != 0


def _normed_attention(decoder: Decoder, index: int, window: int | None) -> Attention:
    biased = decoder.config.flag("attention_bias")
    return decoder.attention(index, window=window, input_biases=biased, output_bias=biased, head_norms=True)


def _window(config: Config) -> int | None:
    """Most Qwen configs name a sliding window and leave it switched off."""
    return window_size(config) if config.flag("use_sliding_window") else None


def _windows(decoder: Decoder) -> list[int | None]:
    config, first = decoder.config, decoder.config.count("max_window_layers", 28)
    return layer_windows(config, decoder.depth, _window(config), lambda index: index >= first)


def _is_list(value: object) -> bool:
    return isinstance(value, list)
