"""The keys and tensors that llama.cpp's converter makes of a transformers model. The names come from `gguf`."""

import gguf
import numpy as np
import torch

_ARCHITECTURES = {
    "gemma3_text": "gemma3",
    "gemma4_text": "gemma4",
    "gpt_neox": "gptneox",
    "gpt_oss": "gpt-oss",
    "mistral": "llama",
    "mixtral": "llama",
    "qwen2_moe": "qwen2moe",
    "qwen3_5_moe_text": "qwen35moe",
    "qwen3_5_text": "qwen35",
    "qwen3_moe": "qwen3moe",
}
_COPIED = {
    "attention.head_count_kv": "num_key_value_heads",
    "attention.layer_norm_epsilon": "norm_epsilon",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "embedding_scale": "embedding_multiplier",
    "expert_count": "num_experts",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_used_count": "num_experts_per_tok",
    "final_logit_softcapping": "final_logit_softcapping",
    "logit_scale": "logits_scaling",
    "residual_scale": "residual_multiplier",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_ODD_NAMES = {
    "A_log": "ssm_a",
    "dt_bias": "ssm_dt.bias",
    "layer_scalar": "layer_output_scale.weight",
    "per_expert_scale": "ffn_down_exps.scale",
    "scale": "ffn_gate_inp.scale",
    "sinks": "attn_sinks.weight",
}


def architecture_of(config):
    return _ARCHITECTURES.get(config.model_type, config.model_type)


def head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def gguf_settings(config):
    """None stands for a key that is not written."""
    family = config.model_type
    if family == "gemma4_text":
        return _gemma4_settings(config)
    common = {
        "embedding_length": config.hidden_size,
        "block_count": config.num_hidden_layers,
        "attention.head_count": config.num_attention_heads,
    }
    if family == "gpt2":
        own = {"feed_forward_length": 4 * config.n_embd, "attention.layer_norm_epsilon": config.layer_norm_epsilon}
        return common | own | {"context_length": config.n_positions}
    common |= dict.fromkeys(["attention.key_length", "attention.value_length"], head_size(config))
    if family == "t5":
        epsilons = ["attention.layer_norm_epsilon", "attention.layer_norm_rms_epsilon"]
        return common | {
            **dict.fromkeys(epsilons, config.layer_norm_epsilon),
            "context_length": 512,
            "feed_forward_length": config.d_ff,
            "decoder_block_count": config.num_decoder_layers,
            "attention.relative_buckets_count": config.relative_attention_num_buckets,
            "decoder_start_token_id": config.decoder_start_token_id,
        }
    rotary = config.rope_parameters.get("full_attention", config.rope_parameters)
    common |= {
        "context_length": config.max_position_embeddings,
        "rope.freq_base": float(rotary["rope_theta"]),
        "feed_forward_length": getattr(config, "intermediate_size", None),
    }
    if family in ("qwen3_5_text", "qwen3_5_moe_text", "glm4", "gpt_neox"):
        common["rope.dimension_count"] = int(head_size(config) * rotary["partial_rotary_factor"])
    if family == "gpt_neox":
        own = {"use_parallel_residual": config.use_parallel_residual, "attention.key_length": None}
        return common | own | {"attention.layer_norm_epsilon": config.layer_norm_eps, "attention.value_length": None}
    has_window = family in ("mistral", "phi3", "gemma2", "gemma3_text", "gpt_oss", "starcoder2")
    common |= {
        "attention.sliding_window": (config.sliding_window or 0) if has_window else None,
        "attention.sliding_window_pattern": config.num_hidden_layers if family == "gemma3_text" else None,
    }
    return common | {key: getattr(config, name, None) for key, name in _COPIED.items()} | _own_settings(config)


def _own_settings(config):
    if config.model_type.startswith("qwen3_5"):
        return {
            "ssm.inner_size": config.linear_num_value_heads * config.linear_value_head_dim,
            "attention.recurrent_layers": [kind == "linear_attention" for kind in config.layer_types],
            "full_attention_interval": 4,
            "rope.dimension_sections": [11, 11, 10, 0],
        }
    if config.model_type == "gpt_oss":
        return {
            "expert_feed_forward_length": config.intermediate_size,
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": config.rope_parameters["factor"],
            "rope.scaling.original_context_length": config.rope_parameters["original_max_position_embeddings"],
        }
    if config.model_type == "smollm3":
        return {"attention.rope_pattern": list(map(bool, config.no_rope_layers))}
    return {}


def _gemma4_settings(config):
    layers, rotary = list(config.per_layer_config), config.rope_parameters
    first_wide = len(layers) - config.num_kv_shared_layers * config.use_double_wide_mlp
    sizes = ("attention.key_length", "attention.value_length", "rope.dimension_count")
    return {
        **dict.fromkeys(sizes, layers[-1].head_dim),
        **dict.fromkeys((f"{key}_swa" for key in sizes), layers[0].head_dim),
        "block_count": len(layers),
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "embedding_length_per_layer_input": config.hidden_size_per_layer_input,
        "feed_forward_length": [config.intermediate_size * (1 + (i >= first_wide)) for i in range(len(layers))],
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": [layer.num_key_value_heads for layer in layers],
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "attention.shared_kv_layers": config.num_kv_shared_layers,
        "attention.sliding_window": config.sliding_window,
        "attention.sliding_window_pattern": [kind == "sliding_attention" for kind in config.layer_types],
        "rope.freq_base": rotary["full_attention"]["rope_theta"],
        "rope.freq_base_swa": rotary["sliding_attention"]["rope_theta"],
        "expert_count": config.num_experts,
        "expert_used_count": config.top_k_experts,
        "expert_feed_forward_length": config.moe_intermediate_size,
        "final_logit_softcapping": config.final_logit_softcapping,
    }


def rotary_divisors(config):
    """Gemma 4's stop the slower pairs."""
    if config.model_type != "gemma4_text":
        return {}
    pairs = list(config.per_layer_config)[-1].head_dim // 2
    turning = int(pairs * config.rope_parameters["full_attention"]["partial_rotary_factor"])
    return {"rope_freqs.weight": np.where(np.arange(pairs) < turning, 1, 1e30).astype(np.float32)}


def gguf_views(net):
    """Each GGUF tensor's name, the parameter that it comes from, and the place there of each of its values."""
    config, architecture = net.config, architecture_of(net.config)
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(kind, 8)
    scalars = [(name, buffer) for name, buffer in net.named_buffers() if name.endswith("layer_scalar")]
    for name, weight in [*net.named_parameters(), *scalars]:
        places, last = torch.arange(weight.numel()).view(weight.shape), name.rpartition(".")[2]
        layer = next((f"blk.{part}." for part in name.split(".") if part.isdigit()), None)
        if ".experts." in name:
            yield from ((layer + stored, weight, own) for stored, own in _stacks(architecture, last, places).items())
            continue
        name = "embed_out.weight" if (architecture, name) == ("gptneox", "lm_head.weight") else name
        stored = layer + _ODD_NAMES[last] if last in _ODD_NAMES else names.get_name(name, (".weight", ".bias"))
        is_conv1d = architecture == "gpt2" and ".c_" in name and weight.ndim == 2
        yield stored, weight, places.T if is_conv1d else _reordered(config, stored.removeprefix(layer or ""), places)


def _stacks(architecture, name, places):
    part = "bias" if name.endswith("_bias") else "weight"
    if architecture == "gpt-oss" and part == "weight":
        places = places.mT
    if name.startswith("down"):
        return {f"ffn_down_exps.{part}": places}
    if architecture == "gemma4":
        return {"ffn_gate_up_exps.weight": places}
    gate, up = (places[:, ::2], places[:, 1::2]) if architecture == "gpt-oss" else places.chunk(2, 1)
    return {f"ffn_gate_exps.{part}": gate, f"ffn_up_exps.{part}": up}


def _reordered(config, name, places):
    architecture, role = architecture_of(config), name.partition(".")[0]
    if architecture in ("llama", "granite", "smollm3") and role in ("attn_q", "attn_k"):
        return places.unflatten(0, (-1, 2, head_size(config) // 2)).transpose(1, 2).flatten(0, 2)
    if architecture == "gptneox" and role == "attn_qkv":
        return _swapped(places, config.num_attention_heads, 3)
    if not architecture.startswith("qwen35"):
        return places
    heads = config.linear_num_key_heads, config.linear_num_value_heads // config.linear_num_key_heads
    if role in ("attn_qkv", "ssm_conv1d"):
        places, values = places.squeeze(), 2 * config.linear_num_key_heads * config.linear_key_head_dim
        return torch.cat([places[:values], _swapped(places[values:], *heads)])
    if role == "ssm_out":
        return _swapped(places.T, *heads).T
    return _swapped(places, *heads) if role in ("attn_gate", "ssm_alpha", "ssm_beta", "ssm_a", "ssm_dt") else places


def _swapped(places, outer, inner):
    return places.unflatten(0, (outer, inner, -1)).transpose(0, 1).flatten(0, 2)
