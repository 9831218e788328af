"""Whole models on the torch back end, against transformers and the native back end."""

import logging
from dataclasses import replace

import pytest
import torch

from loadstone import LoRARequest, SamplingParams
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.precision import suited_to
from tests import tiny
from tests.checkpoint.adapters import choosing, save_adapter
from tests.gpu.engines import EXACT, SCORED, TOLERANCES, answers, assert_alike, load, natively
from tests.gpu.hardware import ON_GPU
from tests.gpu.weights import random_tensor

PROMPTS = [tiny.prompt(length) for length in (1, 5, 33, 150)]
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
VARIANTS = {
    "odd sizes": ("llama", {"hidden_size": 90, "intermediate_size": 101, "head_dim": 22, "mlp_bias": True}),
    "a tied head": ("qwen2", {"tie_word_embeddings": True}),
    "long frequencies": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 40}),
    "norms after sums": ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 64}),
    "experts beside a dense block": ("gemma4_text", tiny.GEMMA4_WITH_EXPERTS),
    "a gated encoder": ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
}
MIXED_TYPES = {
    "token_embd": "Q6_K",
    "attn_q": "Q4_K",
    "attn_k": "Q4_K",
    "attn_v": "Q5_K",
    "attn_output": "Q4_0",
    "ffn_gate": "Q2_K",
    "ffn_up": "Q3_K",
    "ffn_down": "Q5_0",
    "output": "Q8_0",
}
ADAPTERS = {
    "plain": {"target_modules": "all-linear"},
    "tables": {"target_modules": ["embed_tokens", "lm_head", "k_proj"]},
    "whole": {"modules_to_save": ["embed_tokens", "lm_head", "norm", "gate_proj"], "bias": "all"},
    "dora": {"target_modules": ["v_proj", "up_proj"], "use_dora": True},
}


def replaced_kernels(caplog):
    return [record.getMessage() for record in caplog.records if "plain torch" in record.msg and record.levelno > 20]


@pytest.mark.parametrize("name", [*tiny.FAMILIES, *VARIANTS])
def test_every_family_gives_transformers_numbers(tmp_path, name, caplog):
    family, settings = VARIANTS.get(name, (name, {}))
    net = tiny.network(family, **settings, attn_implementation="eager")  # Older releases' default drops soft caps.
    folder = tiny.save_folder(net, tmp_path)
    assert tiny.worst_error(load(folder), net) < 2 * EXACT
    assert tiny.worst_error(load(folder, gpu_layers=1, kernels="torch"), net) < 2 * EXACT
    assert not replaced_kernels(caplog)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("family", ["qwen2", "opt", "t5", "qwen3_5_text", "gemma4_text"])
def test_16_bit_types(tmp_path, family, dtype):
    net = tiny.network(family)
    assert tiny.worst_error(load(tiny.save_folder(net, tmp_path), dtype=dtype), net) < TOLERANCES[dtype]


def test_a_gguf_whose_float_matrices_have_their_columns_in_another_order(tmp_path):
    net = tiny.network("qwen3_5_text")
    assert tiny.worst_error(load(tiny.save_gguf(net, tmp_path / "m.gguf")), net) < 2 * EXACT


def test_a_gguf_that_mixes_types_in_triton(tmp_path, caplog, few_programs):
    """It has few rows and steps, since the interpreter is slow."""
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
    net = tiny.network("qwen3", **heads, hidden_size=256, intermediate_size=32, num_hidden_layers=1)
    path = tiny.save_gguf(net, tmp_path / "m.gguf", lambda name: MIXED_TYPES[name.split(".")[-2]])
    llm, prompt = load(path, "triton", dtype="float16", max_num_seqs=1, max_num_batched_tokens=12), tiny.prompt(12)
    (answer,) = answers(llm, prompt, params=replace(SCORED, max_tokens=2))
    expected = tiny.answer_logprobs(net, prompt["prompt_token_ids"], answer.token_ids)
    for ours, theirs in zip(answer.logprobs, expected, strict=True):
        assert max(abs(entry.logprob - theirs[token]) for token, entry in ours.items()) < TOLERANCES["float16"]
    assert not replaced_kernels(caplog)


def _magnified_t5():
    net = tiny.network("t5", feed_forward_proj="gated-gelu")
    return net, [(".wi_0.", 30), (".wi_1.", 30000), (".o.", 30000)]


def _magnified_gemma():
    return tiny.network("gemma3_text"), [("post_feedforward_layernorm", 1e6), ("up_proj", 50000)]


def _magnified_qwen2():
    """Keys that are mostly their bias, on a pair that hardly turns, make scores far beyond float16."""
    net = tiny.network("qwen2", rope_parameters={"rope_type": "default", "rope_theta": 1e12})
    for layer in net.model.layers:
        layer.self_attn.q_proj.bias[7::16] = layer.self_attn.k_proj.bias[7::16] = 1024
        layer.self_attn.k_proj.weight[7::16] = 0
    return net, [("up_proj", 50000)]


@pytest.mark.parametrize("kernels", ["torch", "triton"] if ON_GPU else ["torch"])
@pytest.mark.parametrize("make", [_magnified_t5, _magnified_gemma, _magnified_qwen2])
def test_activations_beyond_float16(tmp_path, make, kernels):
    net, factors = make()
    for name, weight in net.named_parameters():
        weight *= next((factor for part, factor in factors if part in name), 1)
    llm = load(tiny.save_folder(net, tmp_path), kernels, dtype="float16")
    assert tiny.worst_error(llm, net, length=40) < 0.15
    ids = torch.tensor([tiny.prompt(40)["prompt_token_ids"]])
    extra = {"decoder_input_ids": ids} if net.config.is_encoder_decoder else {}
    assert not net.half()(ids, **extra).logits.isfinite().all(), "these weights should overflow a naive float16"


@pytest.mark.parametrize("family", ["mistral", "mixtral", "t5"])
@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_batches_chunks_and_preemption_match_the_native_back_end(tmp_path, family, cache):
    folder = tiny.save_folder(tiny.network(family), tmp_path)
    expected = answers(natively(folder, kv_cache_dtype=cache), PROMPTS * 2)
    small = {"max_model_len": 160, "kv_cache_memory_bytes": 6 * (65536 if family == "t5" else 8192)}
    for settings in ({}, {"gpu_layers": 1}, small):
        assert_alike(answers(load(folder, kv_cache_dtype=cache, **settings), PROMPTS * 2), expected, 3 * EXACT)


@pytest.mark.parametrize("gpu_layers", [None, 1])
def test_adapters_in_one_batch(tiny_folder, tmp_path, gpu_layers):
    for name, options in ADAPTERS.items():
        save_adapter(tiny.network("qwen2"), tmp_path / name, "", **options)
    chosen = [None, *(LoRARequest(name, number, tmp_path / name) for number, name in enumerate(ADAPTERS, 1))]
    prompts = [tiny.prompt(30)] * len(chosen)
    expected = answers(natively(tiny_folder, enable_lora=True), prompts, chosen)
    assert len({str(each) for each in expected}) == len(chosen)
    llm = load(tiny_folder, enable_lora=True, gpu_layers=gpu_layers, lora_modules={"plain": tmp_path / "plain"})
    assert_alike(answers(llm, prompts, chosen), expected)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter_as_the_model(tiny_folder, tmp_path, name):
    net = save_adapter(tiny.network("qwen2"), tmp_path, tiny_folder, save_embedding_layers=False, **ADAPTERS[name])
    assert tiny.worst_error(load(tmp_path), net) < EXACT


def test_an_adapter_on_an_encoder(tmp_path):
    folder = tiny.save_folder(tiny.network("t5"), tmp_path / "base")
    net = save_adapter(tiny.network("t5"), tmp_path / "adapter", "", target_modules="all-linear")
    assert tiny.worst_error(choosing(load(folder, enable_lora=True), tmp_path / "adapter"), net) < EXACT


def test_a_draft_model_runs_on_the_device_too(tiny_folder, caplog):
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True, logprobs=5)
    with caplog.at_level(logging.INFO, "loadstone"):
        llm = load(tiny_folder, speculative_config={"model": str(tiny_folder), "num_speculative_tokens": 3})
    assert caplog.text.count("in float32, with") == 2
    assert_alike(answers(llm, PROMPTS, params=params), answers(natively(tiny_folder), PROMPTS, params=params))


@pytest.mark.parametrize(
    ("stored", "asked", "expected"),
    [
        ("F16", "auto", torch.float16),
        ("F32", "auto", torch.float16),
        ("BF16", "auto", torch.bfloat16),
        ("Q8_0", "auto", torch.bfloat16),
        ("F16", "bfloat16", torch.bfloat16),
    ],
)
def test_the_type_suits_the_checkpoint(place, rng, stored, asked, expected):
    tensors = [random_tensor(stored, 64, 64, rng), random_tensor("F32", 4, 64, rng)]
    assert suited_to(tensors, Device(place, torch.bfloat16), asked).dtype == expected
