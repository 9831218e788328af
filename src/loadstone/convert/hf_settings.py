"""A GGUF's settings as config.json, in the oldest spelling that transformers has for the family."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.convert.errors import unconvertible
from loadstone.convert.matching import radians, same_values
from loadstone.convert.original import Original
from loadstone.convert.sizes import attentions, inner_sizes, key_heads, recurrent_layers, sizes, tidy, windows
from loadstone.convert.translation import as_read_by, config_of, sketch
from loadstone.convert.turning import STANDING_STILL, Turning
from loadstone.families.registry import FAMILIES, Family
from loadstone.model.spec import Experts, FeedForward, Frequencies, Rotary, parts_of

CLASSES = {
    "gemma2": "Gemma2ForCausalLM",
    "gemma3_text": "Gemma3ForCausalLM",
    "gemma4_text": "Gemma4ForCausalLM",
    "glm4": "Glm4ForCausalLM",
    "gpt2": "GPT2LMHeadModel",
    "gpt_neox": "GPTNeoXForCausalLM",
    "gpt_oss": "GptOssForCausalLM",
    "granite": "GraniteForCausalLM",
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "olmo2": "Olmo2ForCausalLM",
    "opt": "OPTForCausalLM",
    "phi3": "Phi3ForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen2_moe": "Qwen2MoeForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_5_moe_text": "Qwen3_5MoeForCausalLM",
    "qwen3_5_text": "Qwen3_5ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "smollm3": "SmolLM3ForCausalLM",
    "starcoder2": "Starcoder2ForCausalLM",
    "t5": "T5ForConditionalGeneration",
}
SINCE_TRANSFORMERS_5 = ("gemma4", "qwen35", "qwen35moe")
"""These architectures have only ever had rope_parameters, and their experts stacked."""


def hf_settings(original: Original) -> dict[str, Any]:
    spec, family = original.spec, _family(original)
    attention, dense, lengths = attentions(spec)[0], next(parts_of(spec, FeedForward)), windows(spec)
    table, head = (original.values[weight] for weight in (spec.embedding.table, spec.head.linear.weight))
    values = sizes(spec) | {
        "tie_word_embeddings": spec.head.scale != 1 if spec.encoder else same_values(table, head),
        **dict.fromkeys(["attention_bias", "qkv_bias", "use_bias"], attention.query.bias is not None),
        "mlp_bias": dense.up.bias is not None,
        "sliding_window": max(filter(None, lengths), default=None),
        "query_pre_attn_scalar": round(attention.scale**-2),
        "norm_topk_prob": all(experts.normalised for experts in parts_of(spec, Experts)),
        "no_rope_layers": [int(each.rotary is not None) for each in attentions(spec)],
        "use_parallel_residual": spec.layers[0][-1].beside,
        "feed_forward_proj": "gated-gelu" if dense.gate else "relu",
        "n_positions": spec.context_length,
    }
    if any(parts_of(spec, Rotary)):
        turning = Turning.of(original)
        is_gemma4 = original.family == "gemma4"
        values |= _gemma4(original, turning) if is_gemma4 else _rotary(original, turning, attention.head_size)
        if family.model_type.startswith(("gemma", "gpt_oss")):
            kinds = ["sliding_attention" if slides else "full_attention" for slides in turning.sliding_layers]
            values |= {"layer_types": kinds, "sliding_window": values["sliding_window"] or spec.context_limit}
    if any(recurrent := recurrent_layers(spec)):
        values["layer_types"] = ["linear_attention" if each else "full_attention" for each in recurrent]
    settings = as_read_by(family, "hf", original, values)
    if family.model_type in ("mixtral", "gpt_oss"):  # Only newer versions of transformers know the other name.
        settings["num_local_experts"] = settings.pop("num_experts")
    ids = {f"{role}_token_id": original.vocabulary.named_id(f"{role}_token") for role in ("bos", "eos", "pad")}
    return {"architectures": [CLASSES[family.model_type]], "model_type": family.model_type} | settings | ids


def _family(original: Original) -> Family:
    """GGUF's llama also stands for Mistral and Mixtral."""
    name = next(each.model_type for each in reversed(FAMILIES) if each.gguf_architecture == original.family)
    if original.family == "llama":
        has_experts = any(parts_of(original.spec, Experts))
        name = "mixtral" if has_experts else "mistral" if any(windows(original.spec)) else "llama"
    return next(each for each in FAMILIES if each.model_type == name)


def _rotary(original: Original, turning: Turning, head_size: int) -> dict[str, Any]:
    table, given, plain = turning.table, turning.given, turning.plain
    keys: dict[str, Any] = {"rope_theta": tidy(turning.base), "rope_scaling": None}
    keys["rope_local_base_freq"] = tidy(turning.local_base)
    silent = config_of(_family(original), sketch(original, "hf", {}, {}))
    if 2 * len(plain) != head_size or silent.raw("partial_rotary_factor"):
        keys["partial_rotary_factor"] = _share(2 * len(plain), head_size)

    def divisors(frequencies: Frequencies) -> list[float]:
        return [*map(tidy, plain / radians(frequencies, original.values))]

    if table.long_frequencies:
        factors = {"short_factor": divisors(table.frequencies), "long_factor": divisors(table.long_frequencies)}
        scaling = {"rope_type": "longrope", **factors, "attention_factor": tidy(table.scale)}
        keys |= {"rope_scaling": scaling, "original_max_position_embeddings": table.long_after}
    elif table.frequencies.divisors:
        keys["rope_scaling"] = _llama3(plain, divisors(table.frequencies), turning.context)
    elif turning.kind == "yarn":
        context = {"original_max_position_embeddings": turning.context}
        own = {key: value for key, value in given.items() if key != "rope_theta" and value is not True}
        keys["rope_scaling"] = {"rope_type": "yarn", **context, **own, "attention_factor": tidy(table.scale)}
    elif turning.kind == "linear" and given["factor"] != 1:
        keys["rope_scaling"] = {"rope_type": "linear", "factor": tidy(given["factor"])}
    if original.family == "phi3":
        keys.setdefault("original_max_position_embeddings", original.spec.context_length)
    return keys


def _share(count: int, total: int) -> float:
    """Its readers multiply by the total, and round down."""
    return count / total if count / total * total >= count else math.nextafter(count / total, 1)


def _gemma4(original: Original, turning: Turning) -> dict[str, Any]:
    """Its last layer stands for those without a window."""
    spec, last = original.spec, attentions(original.spec)[-1]
    divisors = turning.plain / radians(turning.table.frequencies, original.values)
    share = _share(int((divisors < STANDING_STILL / 2).sum()), len(divisors))
    full = {"rope_type": "proportional", "partial_rotary_factor": share, "rope_theta": tidy(turning.base)}
    full |= {} if math.isclose(divisors[0], 1) else {"factor": tidy(divisors[0])}
    local = {"rope_type": "default", "rope_theta": tidy(turning.local_base)}
    return {
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "global_head_dim": last.head_size,
        "num_global_key_value_heads": key_heads(last),
        "attention_k_eq_v": last.key == last.value,
        "enable_moe_block": any(parts_of(spec, Experts)),
        "use_double_wide_mlp": len(set(inner_sizes(spec))) > 1,
        "vocab_size_per_layer_input": spec.vocab_size,
    }


def _llama3(plain: NDArray[np.float64], divisors: list[float], longest: int) -> dict[str, Any]:
    """GGUF keeps only the divisors. Between two limits, Llama 3's rule is a straight line in a pair's turns."""
    factor, turns_per_token = max(divisors), plain / (2 * math.pi)
    kept = (factor / np.array(divisors) - 1) / ((factor - 1) or 1)
    between = (kept > 1e-6) & (kept < 1 - 1e-6)
    low, high, context = 1.0, 4.0, min(8192, longest // 2 or 1)  # As in the published models.
    if between.any():
        context = max(1, round((low + (high - low) * kept[between][0]) / turns_per_token[between][0]))
    turns = turns_per_token * context
    if between.sum() > 1 and not np.allclose(kept, np.clip((turns - low) / (high - low), 0, 1), 0, 1e-5):
        width, low = np.polyfit(kept[between], turns[between], 1)
        high = low + width
    elif not between.any() and factor > 1:
        low = turns[kept < 0.5].max()
        high = turns[kept > 0.5].min(initial=4 * turns.max())
    if not 0 < low < high:
        raise unconvertible(
            "Its rotary divisors (rope_freqs.weight) follow no rule that rope_scaling can state.",
            "Keep it as GGUF, or use its original folder.",
        )
    limits = {"low_freq_factor": tidy(low), "high_freq_factor": tidy(high)}
    return {"rope_type": "llama3", "factor": factor, **limits, "original_max_position_embeddings": context}
