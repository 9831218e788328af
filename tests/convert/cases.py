"""The tiny models that are converted, and a way to convert them. bench/converted.py gives them to llama.cpp."""

import copy

import numpy as np
import transformers

from loadstone.convert import ConvertSettings, convert
from loadstone.engine.settings import EngineSettings
from tests import tiny

EXACT = 0.02  # The cache is 16-bit.


def rope(kind, **values):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **values}}


def longrope(pairs, **values):
    factors = {"short_factor": np.linspace(1, 2, pairs).tolist(), "long_factor": np.linspace(1, 9, pairs).tolist()}
    return rope("longrope", **factors, **values)


ORIGINAL = "original_max_position_embeddings"
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **{ORIGINAL: 64}) | {"head_dim": 32}
YARN = rope("yarn", factor=4.0, **{ORIGINAL: 256})
GEMMA3_ROTARY = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e5},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
EVEN_STATE = {"linear_key_head_dim": 32}
GATED = {"feed_forward_proj": "gated-gelu"}

WITH_GGUF_FORM = {
    "llama": ("llama", {"tie_word_embeddings": True, "head_dim": 24}),
    "llama with biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "llama linear": ("llama", rope("linear", factor=3.0)),
    "llama dynamic": ("llama", rope("dynamic", factor=3.0)),
    "llama 3": ("llama", LLAMA3),
    "llama yarn tuned": ("llama", rope("yarn", factor=4.0, beta_fast=8.0, truncate=False, attention_factor=0.8)),
    "llama longrope": ("llama", longrope(8, factor=32.0, **{ORIGINAL: 32})),
    "mistral": ("mistral", {"sliding_window": None}),
    "mixtral": ("mixtral", {}),
    "qwen2": ("qwen2", {}),
    "qwen2 yarn": ("qwen2", YARN),
    "qwen3 yarn with a gain": ("qwen3", rope("yarn", factor=4.0, attention_factor=0.8, **{ORIGINAL: 256})),
    "qwen3_moe": ("qwen3_moe", {}),
    "phi3": ("phi3", {}),
    "phi3 longrope": ("phi3", longrope(6, partial_rotary_factor=0.75) | {ORIGINAL: 32}),
    "gemma2": ("gemma2", {}),
    "gemma2 with its own scale": ("gemma2", {"query_pre_attn_scalar": 9, "num_hidden_layers": 3}),
    "gemma2 with its own base": ("gemma2", rope("linear", factor=3.0)),
    "gemma2 with a window that hides nothing": ("gemma2", {"sliding_window": 4096}),
    "gemma3 without windows": ("gemma3_text", {"layer_types": ["full_attention"] * 2}),
    "gemma3": ("gemma3_text", {"num_hidden_layers": 7, "layer_types": None, "rope_parameters": GEMMA3_ROTARY}),
    "gemma3 with its own scale": ("gemma3_text", {"query_pre_attn_scalar": 256, "final_logit_softcapping": 4.0}),
    "gemma3 with a window that hides nothing": ("gemma3_text", {"sliding_window": 4096}),
    "qwen2_moe": ("qwen2_moe", {"tie_word_embeddings": True}),
    "qwen3.5": ("qwen3_5_text", EVEN_STATE | {"linear_num_value_heads": 6, "tie_word_embeddings": True}),
    "qwen3.5 with experts": ("qwen3_5_moe_text", EVEN_STATE | YARN),
    "gemma4": ("gemma4_text", {}),
    "gemma4 with experts": ("gemma4_text", tiny.GEMMA4_WITH_EXPERTS),
    "gemma4 with a window that hides nothing": ("gemma4_text", {"sliding_window": 4096}),
    "gpt-oss": ("gpt_oss", {}),
    "gpt-oss with a rounded ramp": ("gpt_oss", YARN | {"tie_word_embeddings": True}),
    "smollm3": ("smollm3", {}),
    "olmo2": ("olmo2", {"tie_word_embeddings": True}),
    "granite": ("granite", {"attention_bias": True, "mlp_bias": True}),
    "starcoder2": ("starcoder2", {"sliding_window": None}),
    "glm4": ("glm4", {}),
    "gpt-neox": ("gpt_neox", {}),
    "gpt-neox in turn": ("gpt_neox", rope("default", partial_rotary_factor=1.0) | {"use_parallel_residual": False}),
    "gpt2": ("gpt2", {}),
    "gpt2 fading by layer": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "tie_word_embeddings": False}),
    "t5": ("t5", {}),
    "t5 1.1": ("t5", GATED | {"tie_word_embeddings": False, "num_decoder_layers": 1}),
    "t5 gated and tied": ("t5", GATED),
}


def network(name):
    family, settings = WITH_GGUF_FORM[name]
    net = tiny.network(family, **copy.deepcopy(settings))  # transformers fills in the rotary settings.
    net.set_attn_implementation("eager")  # The others leave out Gemma 2's soft cap.
    return net


def converted(model, out, type=None, overwrite=False, max_shard_size=None, **source):
    settings = EngineSettings(model=model, threads=2, **source)
    convert(ConvertSettings(settings, str(out), type=type, overwrite=overwrite, max_shard_size=max_shard_size))
    return out


def reloaded(folder):
    """By transformers, which must find each weight that it needs and no other."""
    is_t5 = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM
    net, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not any(report.values()), report
    net.requires_grad_(False)
    return net
