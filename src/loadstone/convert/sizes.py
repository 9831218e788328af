"""What a spec says of its settings, under transformers' names. None is for a part that the model does not have."""

from typing import Any

import numpy as np

from loadstone.model.spec import Attention, Experts, FeedForward, GatedDelta, ModelSpec, Norm, parts_of


def sizes(spec: ModelSpec) -> dict[str, Any]:
    """Where layers differ, those of the first."""
    attention, epsilon = attentions(spec)[0], tidy(next(parts_of(spec, Norm)).epsilon)
    bias, inputs = attention.position_bias, spec.embedding.layer_inputs
    borrowers = [each for each in attentions(spec) if each.sharing_role == "borrows"]
    return {
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": spec.context_length,
        "hidden_size": spec.embedding.table.shape[1],
        "intermediate_size": inner_sizes(spec)[0],
        "num_hidden_layers": len(spec.encoder.layers if spec.encoder else spec.layers),
        "num_decoder_layers": len(spec.layers),
        "num_attention_heads": attention.query.weight.shape[0] // attention.head_size,
        "num_key_value_heads": key_heads(attention),
        "head_dim": attention.head_size,
        "rms_norm_eps": epsilon,
        "layer_norm_epsilon": epsilon,
        "relative_attention_num_buckets": bias and bias.table.shape[0],
        "attn_logit_softcapping": attention.soft_cap,
        "final_logit_softcapping": spec.head.soft_cap,
        "decoder_start_token_id": spec.encoder and spec.encoder.start_token,
        "num_kv_shared_layers": len(borrowers),
        "hidden_size_per_layer_input": inputs.embedding.table.shape[1] // len(spec.layers) if inputs else 0,
        "attention_multiplier": tidy(attention.scale),
        "embedding_multiplier": tidy(spec.embedding.scale),
        "residual_multiplier": tidy(spec.layers[0][0].scale),
        "logits_scaling": tidy(1 / spec.head.scale),
        **_of_experts(spec),
        **_of_recurrence(spec),
    }


def _of_experts(spec: ModelSpec) -> dict[str, int]:
    if (experts := next(parts_of(spec, Experts), None)) is None:
        return {}
    shared = next((body for body in spec.bodies if isinstance(body, FeedForward) and body.share), None)
    return {
        "num_local_experts": len(experts.experts),
        "num_experts_per_tok": experts.active,
        "moe_intermediate_size": experts.experts[0].up.weight.shape[0],
    } | ({"shared_expert_intermediate_size": shared.up.weight.shape[0]} if shared else {})


def _of_recurrence(spec: ModelSpec) -> dict[str, int]:
    for group in spec.cache_groups:
        if state := group.recurrence:
            return {
                "linear_num_key_heads": group.kv_heads,
                "linear_num_value_heads": group.kv_heads * state.sharers,
                "linear_key_head_dim": group.head_size,
                "linear_value_head_dim": state.value_size,
                "linear_conv_kernel_dim": state.taps,
            }
    return {}


def attentions(spec: ModelSpec) -> list[Attention]:
    return list(parts_of(spec, Attention))


def key_heads(attention: Attention) -> int:
    return attention.key.weight.shape[0] // attention.head_size


def inner_sizes(spec: ModelSpec) -> list[int]:
    return [next(parts_of(layer, FeedForward)).up.weight.shape[0] for layer in spec.layers]


def windows(spec: ModelSpec) -> list[int | None]:
    return [spec.cache_groups[attention.cache.group].window for attention in attentions(spec)]


def recurrent_layers(spec: ModelSpec) -> list[bool]:
    return [isinstance(layer[0].body, GatedDelta) for layer in spec.layers]


def tidy(number: float) -> float:
    """1e-05, for the 9.999999747e-06 that 32 bits make of it."""
    return float(str(np.float32(number)))
