"""The GGUF keys and tensors of Qwen3.5, Gemma 4 and gpt-oss models. Those with experts are cut to a few layers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bench.shapes import EPSILON

Sizes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Published:
    architecture: str
    keys: Mapping[str, Any]
    ends: Sizes
    layers: Sequence[Sizes]

    @property
    def vocab_size(self) -> int:
        return self.ends["token_embd.weight"][0]

    def settings(self) -> dict[str, Any]:
        common = {"block_count": len(self.layers), "embedding_length": self.ends["token_embd.weight"][1]}
        return {**common, "attention.layer_norm_rms_epsilon": EPSILON, **self.keys}

    def tensors(self) -> Sizes:
        numbered = enumerate(self.layers)
        return self.ends | {f"blk.{index}.{name}": size for index, layer in numbered for name, size in layer.items()}


def weights(**sizes: int | tuple[int, ...]) -> Sizes:
    return {f"{name}.weight": (size,) if isinstance(size, int) else size for name, size in sizes.items()}


def ends(vocab_size: int, width: int, tied: bool) -> Sizes:
    head = {} if tied else weights(output=(vocab_size, width))
    return weights(token_embd=(vocab_size, width), output_norm=width) | head


def attention(width: int, queries: int, keys: int) -> Sizes:
    return weights(attn_q=(queries, width), attn_k=(keys, width), attn_v=(keys, width), attn_output=(width, queries))


def feed_forward(width: int, inner: int, suffix: str = "", *stack: int) -> Sizes:
    sizes = {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    return {f"ffn_{role}{suffix}.weight": (*stack, *size) for role, size in sizes.items()}


def head_keys(heads: int, kv_heads: int | list[int], size: int) -> dict[str, Any]:
    counts = {"attention.head_count": heads, "attention.head_count_kv": kv_heads}
    return counts | {"attention.key_length": size, "attention.value_length": size}


def qwen3_5(layers: int, heads: int, value_heads: int, has_experts: bool) -> Published:
    width, values = 2048, value_heads * 128
    channels = 2 * 16 * 128 + values
    keys = head_keys(heads, 2, 256) | {"context_length": 262144, "full_attention_interval": 4}
    keys |= {"rope.freq_base": 1e7, "rope.dimension_count": 64, "rope.dimension_sections": [11, 11, 10, 0]}
    keys |= {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 16}
    keys |= {"ssm.time_step_rank": value_heads, "ssm.inner_size": values}
    common = weights(attn_norm=width, post_attention_norm=width)
    if has_experts:
        keys |= {"expert_count": 256, "expert_used_count": 8}
        keys |= {"expert_feed_forward_length": 512, "expert_shared_feed_forward_length": 512}
        common |= feed_forward(width, 512, "_exps", 256) | feed_forward(width, 512, "_shexp")
        common |= weights(ffn_gate_inp=(256, width), ffn_gate_inp_shexp=width)
    else:
        keys["feed_forward_length"] = 6144
        common |= feed_forward(width, 6144)
    full = attention(width, heads * 256, 2 * 256)
    full |= weights(attn_q=(2 * heads * 256, width), attn_q_norm=256, attn_k_norm=256)
    recurrent = weights(attn_qkv=(channels, width), attn_gate=(values, width), ssm_out=(width, values), ssm_norm=128)
    recurrent |= weights(ssm_conv1d=(channels, 4), ssm_alpha=(value_heads, width), ssm_beta=(value_heads, width))
    recurrent |= {"ssm_a": (value_heads,), "ssm_dt.bias": (value_heads,)}
    each = [common | (full if index % 4 == 3 else recurrent) for index in range(layers)]
    return Published("qwen35moe" if has_experts else "qwen35", keys, ends(248320, width, not has_experts), each)


def gemma4(
    keys: dict[str, Any], width: int, heads: int, kv_heads: list[int], period: int, more: Sizes, own: list[Sizes]
) -> Published:
    """`own` has what each layer holds beside its attention, and `more` what belongs to no layer."""
    slides = [(index + 1) % period != 0 for index in range(len(own))]
    keys |= head_keys(heads, kv_heads, 512) | {"attention.key_length_swa": 256, "attention.value_length_swa": 256}
    keys |= {"rope.freq_base": 1e6, "rope.freq_base_swa": 1e4, "rope.dimension_count": 512}
    keys |= {"rope.dimension_count_swa": 256, "attention.sliding_window_pattern": slides}
    keys |= {"final_logit_softcapping": 30.0, "feed_forward_length": [each["ffn_up.weight"][0] for each in own]}
    norms = weights(attn_norm=width, post_attention_norm=width, ffn_norm=width, post_ffw_norm=width)

    def layer(index: int) -> Sizes:
        size = 256 if slides[index] else 512
        sizes = attention(width, heads * size, kv_heads[index] * size) | norms | own[index]
        if "expert_count" in keys and not slides[index]:  # Its keys are its values too.
            del sizes["attn_v.weight"]
        return sizes | weights(attn_q_norm=size, attn_k_norm=size, layer_output_scale=1)

    others = ends(262144, width, tied=True) | weights(rope_freqs=256) | more
    return Published("gemma4", keys, others, list(map(layer, range(len(own)))))


def gemma4_e2b() -> Published:
    width, layers, shared, inputs = 1536, 35, 20, 256
    keys = {"context_length": 131072, "attention.sliding_window": 512, "attention.shared_kv_layers": shared}
    keys["embedding_length_per_layer_input"] = inputs
    more = weights(per_layer_token_embd=(262144, layers * inputs), per_layer_model_proj=(layers * inputs, width))
    taking = weights(inp_gate=(inputs, width), proj=(width, inputs), post_norm=width)
    own = [feed_forward(width, 6144 if index < layers - shared else 12288) | taking for index in range(layers)]
    return gemma4(keys, width, 8, [1] * layers, 5, more | weights(per_layer_proj_norm=inputs), own)


def gemma4_26b(layers: int) -> Published:
    width, count, inner = 2816, 128, 704
    keys = {"context_length": 262144, "attention.sliding_window": 1024, "attention.shared_kv_layers": 0}
    keys |= {"expert_count": count, "expert_used_count": 8, "expert_feed_forward_length": inner}
    keys["embedding_length_per_layer_input"] = 0
    own = feed_forward(width, 2112) | weights(pre_ffw_norm_2=width, post_ffw_norm_1=width, post_ffw_norm_2=width)
    own |= weights(ffn_gate_up_exps=(count, 2 * inner, width), ffn_down_exps=(count, width, inner))
    own |= weights(ffn_gate_inp=(count, width)) | {"ffn_gate_inp.scale": (width,), "ffn_down_exps.scale": (count,)}
    return gemma4(keys, width, 16, [2 if index % 6 == 5 else 8 for index in range(layers)], 6, {}, [own] * layers)


def gpt_oss_20b(layers: int) -> Published:
    width, count = 2880, 32
    keys = head_keys(64, 8, 64) | {"context_length": 131072, "attention.sliding_window": 128}
    keys |= {"expert_count": count, "expert_used_count": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    keys |= {"feed_forward_length": width, "expert_feed_forward_length": width, "rope.freq_base": 150000.0}
    keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": 32.0, "rope.scaling.original_context_length": 4096}
    layer = attention(width, 64 * 64, 8 * 64) | feed_forward(width, width, "_exps", count)
    layer |= weights(ffn_gate_inp=(count, width))
    layer |= {name.replace(".weight", ".bias"): size[:-1] for name, size in layer.items()}
    layer |= weights(attn_norm=width, post_attention_norm=width, attn_sinks=64)
    return Published("gpt-oss", keys, ends(201088, width, tied=False), [layer] * layers)


RECENT_SHAPES = {
    "qwen3.5_2b": qwen3_5(24, heads=8, value_heads=16, has_experts=False),
    "qwen3.5_35b_cut": qwen3_5(8, heads=16, value_heads=32, has_experts=True),
    "gemma4_e2b": gemma4_e2b(),
    "gemma4_26b_cut": gemma4_26b(6),
    "gpt_oss_20b_cut": gpt_oss_20b(6),
}
