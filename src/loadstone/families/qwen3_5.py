"""The text models of Qwen3.5, dense and with experts: gated delta layers, and between them gated attention."""

from collections.abc import Callable
from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.experts import experts, shared_expert
from loadstone.families.gated_delta import gated_delta
from loadstone.families.rotary_settings import rotary_settings
from loadstone.families.scope import from_one
from loadstone.families.windows import all_but_every
from loadstone.model.spec import Experts, FeedForward, Layer, Mixer, ModelSpec

_DEFAULTS = {
    "vocab_size": 248320,
    "num_attention_heads": 16,
    "head_dim": 256,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 1e-6,
    "partial_rotary_factor": 0.25,
    "linear_conv_kernel_dim": 4,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
}


def qwen3_5(config: Config) -> ModelSpec:
    config.default_to(
        **_DEFAULTS, hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_key_value_heads=4
    )
    return _hybrid(config, lambda decoder, index: [decoder.feed_forward(index)])


def qwen3_5_moe(config: Config) -> ModelSpec:
    sizes = {"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "hidden_size": 2048}
    sizes |= {"num_hidden_layers": 40, "num_key_value_heads": 2, "num_local_experts": 256, "num_experts_per_tok": 8}
    config.default_to(**_DEFAULTS, **sizes)
    config.spell(num_local_experts="num_experts")
    config.require("norm_topk_prob", True)
    config.require("mlp_only_layers", [])
    config.raw("intermediate_size")  # GGUF may have it, though no layer is dense.
    inner, shared = config.size("moe_intermediate_size"), config.size("shared_expert_intermediate_size")
    return _hybrid(config, lambda decoder, i: [experts(decoder, i, inner, True), shared_expert(decoder, i, shared)])


def _hybrid(config: Config, feeding: Callable[[Decoder, int], list[FeedForward | Experts]]) -> ModelSpec:
    # Sections give images' tokens three positions. For text those are one and the same.
    turning = rotary_settings(config)
    config.raw("rope.dimension_sections")
    values = {key: value for key, value in turning.values.items() if key not in ("mrope_section", "mrope_interleaved")}
    with config.with_own(_from_ollama(config) if config.is_gguf else {}):
        decoder = Decoder(config, replace(turning, values=values, may_be_partial=True))
    is_recurrent, biased = _recurrent_layers(config, decoder.depth), config.flag("attention_bias")
    config.require("attn_output_gate", True)
    config.require("output_gate_type", "silu", "swish")

    def mixer(index: int) -> Mixer:
        if is_recurrent[index]:
            return gated_delta(decoder, index)
        plain = decoder.attention(index, input_biases=biased, output_bias=biased, head_norms=True, gated=True)
        return replace(plain, query_norm=from_one(plain.query_norm), key_norm=from_one(plain.key_norm))

    def layer(index: int) -> Layer:
        blocks = decoder.layer(index, mixer(index), *feeding(decoder, index), second_norm="post_attention_norm")
        return tuple(replace(block, input_norm=from_one(block.input_norm)) for block in blocks)

    spec = decoder.model(layer)
    return replace(spec, final_norm=from_one(spec.final_norm))


def _from_ollama(config: Config) -> dict[str, int]:
    """Its files also describe the vision tower, and list each layer's key-value heads, with 0 for a recurrent one."""
    config.pass_over("vision", "image_token_id", "mrope_", "rope.mrope_")
    config.require("ssm.v_head_reordered", True)
    listed = config.raw("num_key_value_heads")
    counts = [count for count in listed if count] if isinstance(listed, list) else []
    return {"num_key_value_heads": counts[0]} if counts and counts.count(counts[0]) == len(counts) else {}


def _recurrent_layers(config: Config, depth: int) -> list[bool]:
    key, kinds = "layer_types", ("full_attention", "linear_attention")
    if config.is_gguf:
        listed = config.each_layer("attention.recurrent_layers", config.size("num_hidden_layers"), (False, True))
    else:
        listed = (types := config.each_layer(key, depth, kinds)) and [kind == kinds[1] for kind in types]
    usual = all_but_every(config.size("full_attention_interval", 4))
    is_recurrent = listed[:depth] if listed else list(map(usual, range(depth)))
    if all(is_recurrent):
        config.unimplemented(key, [kinds[1]] * depth)
    return is_recurrent
