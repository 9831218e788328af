"""Models written as GGUF, and from there as a folder again."""

import json
import re

import gguf
import numpy as np
import pytest
import torch
import transformers
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from loadstone import LLM, CheckpointError
from loadstone.convert import stream
from tests import tiny
from tests.convert.cases import EXACT, GATED, LLAMA3, ORIGINAL, WITH_GGUF_FORM, converted, network, reloaded, rope

TEXT = tiny.prompt(70)["prompt_token_ids"]


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    """They end inside heads, experts and the parts of fused tensors."""
    monkeypatch.setattr(stream, "CHUNK_VALUES", 96 * 37)


def tensors_of(path):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def keys_of(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def difference(one, other):
    before, after = (tiny.answer_logprobs(net, TEXT[:40], TEXT[40:]) for net in (one, other))
    return np.abs(before - after).max()


@pytest.mark.parametrize("name", WITH_GGUF_FORM)
def test_there_and_back(tmp_path, name, caplog):
    net = network(name)
    path = converted(tiny.save_folder(net, tmp_path / "model"), tmp_path / "model.gguf")
    assert tiny.worst_error(LLM(path, threads=1), net) < EXACT
    known = gguf.MODEL_TENSORS[gguf.MODEL_ARCH[keys_of(path)["general.architecture"].upper().replace("-", "_")]]
    patterns = {gguf.TENSOR_NAMES[kind] for kind in known} | {"rope_factors_long", "rope_factors_short"}
    assert {re.sub(r"\.(weight|bias|scale)$", "", name) for name in tensors_of(path)} <= {
        p.format(bid=i) for p in patterns for i in range(7)
    }
    again = converted(path, tmp_path / "again.gguf")
    assert (keys_of(again), again.stat().st_size) == (keys_of(path), path.stat().st_size)
    assert "Loadstone alone" not in caplog.text
    if name != "llama yarn tuned":
        assert difference(reloaded(converted(path, tmp_path / "back")), net) < 1e-3


@pytest.mark.parametrize("name", ["llama", "qwen2", "gemma2", "gpt2"])
def test_transformers_reads_the_gguf(tmp_path, name):
    net = network(name)
    converted(tiny.save_folder(net, tmp_path / "model"), tmp_path / "model.gguf")
    weights = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, gguf_file="model.gguf").state_dict()
    for key, weight in net.state_dict().items():
        torch.testing.assert_close(weights[key], weight, rtol=0, atol=1e-6)


@pytest.mark.parametrize("factor", [8.0, 32.0])
def test_published_llama_3_scaling_is_recovered_from_its_divisors(tmp_path, factor):
    scaling = {"factor": factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192, "rope_theta": 5e5}
    net = tiny.network(head_dim=128, max_position_embeddings=131072, **rope("llama3", **scaling))
    plain = 1 / 5e5 ** (torch.arange(0, 128, 2) / 128)
    divisors = {"rope_freqs.weight": (plain / net.model.rotary_emb.inv_freq).numpy()}
    back = converted(tiny.save_gguf(net, tmp_path / "model.gguf", tensors=divisors), tmp_path / "back")
    assert transformers.AutoConfig.from_pretrained(back).rope_parameters == pytest.approx(net.config.rope_parameters)


@pytest.mark.parametrize(
    ("family", "settings", "named"),
    [
        ("opt", {}, "no form for the opt family"),
        ("mistral", {}, "sliding_window"),
        ("phi3", {"sliding_window": 24}, "sliding_window"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 24, "max_window_layers": 1}, "sliding_window"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen3", LLAMA3, "rope_scaling"),
        ("qwen3", rope("yarn", factor=4.0, beta_fast=4.0), "rope_scaling"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen2_moe", {"norm_topk_prob": True}, "norm_topk_prob"),
        ("qwen3_5_text", {}, "linear_key_head_dim"),
        ("gemma4_text", {"final_logit_softcapping": None}, "final_logit_softcapping"),
        ("gemma4_text", {"num_kv_shared_layers": 1}, "num_kv_shared_layers"),
        ("gpt_oss", {"attention_bias": False}, "attention_bias"),
        ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}, "no_rope_layers"),
        ("starcoder2", {"use_bias": False}, "use_bias"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act"),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("gemma3_text", {"layer_types": ["sliding_attention"] * 2}, "at least one layer without"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping"),
        ("t5", {"relative_attention_max_distance": 64}, "relative_attention_max_distance"),
        ("t5", {"tie_word_embeddings": False}, "tie_word_embeddings"),
        ("t5", GATED | {"num_decoder_layers": 3}, "num_decoder_layers"),
    ],
)
def test_what_llama_cpp_would_drop_is_refused_by_name(tmp_path, family, settings, named):
    folder = tiny.save_folder(tiny.network(family, **settings), tmp_path / "model")
    with pytest.raises(CheckpointError, match=f"(?s)^Cannot convert .*{named}"):
        converted(folder, tmp_path / "model.gguf")
    assert list(tmp_path.iterdir()) == [folder]


def test_the_fix_for_a_window_gives_an_exact_model(tmp_path):
    net = tiny.network("mistral", sliding_window=80)
    folder = tiny.save_folder(net, tmp_path / "model")
    with pytest.raises(CheckpointError, match='"max_position_embeddings": 80'):
        converted(folder, tmp_path / "model.gguf")
    path = converted(folder, tmp_path / "model.gguf", hf_overrides={"max_position_embeddings": 80})
    assert keys_of(path)["llama.context_length"] == 80
    assert tiny.worst_error(LLM(path, threads=1), net) < EXACT


@pytest.mark.parametrize("window", [None, 24, 4096])
def test_starcoder2s_window_is_always_stated(tmp_path, caplog, window):
    net = tiny.network("starcoder2", sliding_window=window, max_position_embeddings=16384)
    path = converted(tiny.save_folder(net, tmp_path / "model"), tmp_path / "model.gguf")
    assert keys_of(path)["starcoder2.attention.sliding_window"] == (window or 0)
    assert ("ignores StarCoder2's sliding window" in caplog.text) == bool(window)
    assert tiny.worst_error(LLM(path, threads=1), net) < EXACT
    assert reloaded(converted(path, tmp_path / "back")).config.sliding_window == window


def test_a_starcoder2_gguf_without_a_window_has_the_published_one(tmp_path):
    net = tiny.network("starcoder2", sliding_window=4096, max_position_embeddings=16384)
    old = tiny.save_gguf(net, tmp_path / "old.gguf", metadata={"attention.sliding_window": None})
    assert reloaded(converted(old, tmp_path / "back")).config.sliding_window == 4096
    assert keys_of(converted(old, tmp_path / "new.gguf"))["starcoder2.attention.sliding_window"] == 4096


def test_a_scale_given_as_a_whole_number_is_written_as_a_float(tmp_path):
    scales = [f"granite.{name}" for name in ("logit_scale", "embedding_scale", "residual_scale", "attention.scale")]
    old = tiny.save_gguf(tiny.network("granite"), tmp_path / "old.gguf")
    fields = gguf.GGUFReader(converted(old, tmp_path / "new.gguf", hf_overrides=dict.fromkeys(scales, 2))).fields
    assert {fields[key].types[0].name for key in scales} == {"FLOAT32"}


def test_divisors_that_no_scaling_gives_are_refused(tmp_path):
    divisors = {"rope_freqs.weight": np.array([1, 3, 2, 5, 1, 1, 4, 2], np.float32)}
    with pytest.raises(CheckpointError, match="rope_scaling"):
        converted(tiny.save_gguf(tiny.network(), tmp_path / "model.gguf", tensors=divisors), tmp_path / "back")


def test_a_mix_holds_the_models_values_and_can_be_requantised(tmp_path, caplog):
    net = tiny.network("llama", **tiny.WIDE)
    exact = tensors_of(tiny.save_gguf(net, tmp_path / "exact.gguf"))
    first = converted(tiny.save_folder(net, tmp_path / "model"), tmp_path / "model-q8_0.gguf")
    assert "quantised already" not in caplog.text
    second = converted(first, tmp_path / "second.gguf", "q4_k_m")
    assert "quantised already" in caplog.text
    for path, file_type, types, error in [(first, 7, {"Q8_0"}, 0.006), (second, 15, {"Q4_K", "Q6_K"}, 0.075)]:
        tensors = tensors_of(path)
        assert keys_of(path)["general.file_type"] == file_type
        assert {tensor.tensor_type.name for tensor in tensors.values()} == types | {"F32"}
        for name, tensor in exact.items():
            values = gguf.quants.dequantize(tensors[name].data, tensors[name].tensor_type)
            assert np.linalg.norm(values - tensor.data) <= error * np.linalg.norm(tensor.data)
    decoded = tensors_of(tiny.save_gguf(reloaded(converted(second, tmp_path / "back")), tmp_path / "decoded.gguf"))
    for name, tensor in tensors_of(second).items():
        np.testing.assert_array_equal(decoded[name].data, gguf.quants.dequantize(tensor.data, tensor.tensor_type))


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("qwen3.5", "Q8_0"), ("qwen3.5", "BF16"), ("gpt-oss", "MXFP4"), ("gemma4 with experts", "Q4_0")],
)
def test_blocks_are_decoded_into_their_places(tmp_path, name, encoding):
    path = tiny.save_gguf(net := network(name), tmp_path / "model.gguf", lambda name: encoding)
    weights = reloaded(converted(path, tmp_path / "back", "F32")).state_dict()
    torch.testing.assert_close(weights, net.state_dict(), rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "name", ["qwen3.5 with experts", "gemma4", "gemma4 with experts", "gpt-oss", "smollm3", "gpt-neox"]
)
def test_the_tensors_are_those_of_llama_cpps_converter(tmp_path, name):
    net = network(name)
    ours = tensors_of(converted(tiny.save_folder(net, tmp_path / "model"), tmp_path / "model.gguf"))
    theirs = tensors_of(tiny.save_gguf(net, tmp_path / "theirs.gguf"))
    assert ours.keys() == theirs.keys()
    for key, tensor in theirs.items():
        np.testing.assert_allclose(ours[key].data, tensor.data, rtol=1e-6, err_msg=key)


def test_mxfp4_experts_stay_packed(tmp_path):
    net, rng = network("gpt-oss"), torch.Generator().manual_seed(0)
    folder, changes = tiny.save_folder(net, tmp_path / "model"), {}
    for name, weight in net.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            count, columns, rows = weight.shape
            blocks = torch.randint(256, (count, rows, columns // 32, 16), generator=rng, dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], generator=rng, dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    tiny.edit_tensors(folder, changes)
    tiny.edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    ours = tensors_of(path := converted(folder, tmp_path / "model.gguf"))
    assert keys_of(path)["general.file_type"] == gguf.LlamaFileType.MOSTLY_MXFP4_MOE
    for name, tensor in tensors_of(tiny.save_gguf(net, tmp_path / "floats.gguf")).items():
        assert (ours[name].tensor_type.name == "MXFP4") == name.endswith("_exps.weight")
        np.testing.assert_array_equal(gguf.quants.dequantize(ours[name].data, ours[name].tensor_type), tensor.data)
    torch.testing.assert_close(reloaded(converted(folder, tmp_path / "new")).state_dict(), net.state_dict())


def test_a_gguf_is_copied_with_its_blocks_and_the_types_that_llama_cpp_needs(tmp_path):
    old = tiny.save_gguf(tiny.network("qwen3", **tiny.WIDE), tmp_path / "old.gguf", lambda name: "Q3_K")
    new = converted(old, tmp_path / "new.gguf", hf_overrides={"qwen3.rope.freq_base": 10000})
    before, after = (gguf.GGUFReader(path).fields for path in (old, new))
    for key in before.keys() - {"GGUF.kv_count"}:
        assert after[key].contents() == before[key].contents()
    types = {"qwen3.rope.freq_base": "FLOAT32", "qwen3.block_count": "UINT32", "tokenizer.ggml.token_type": "INT32"}
    assert {key: after[key].types[-1].name for key in types} == types
    before, after = ({name: each.data.tobytes() for name, each in tensors_of(path).items()} for path in (old, new))
    assert before == after


def test_a_window_is_written_only_with_layers_on_both_sides_of_it(tmp_path):
    """llama.cpp aborts otherwise, and also for a Gemma 2 without one."""
    for family, expected in [("gemma2", [1024]), ("gemma3_text", [])]:
        folder = tiny.save_folder(tiny.network(family, layer_types=["full_attention"] * 2), tmp_path / family)
        keys = keys_of(converted(folder, tmp_path / f"{family}.gguf"))
        assert [value for key, value in keys.items() if "sliding_window" in key] == expected


def test_what_ollama_leaves_unsaid_is_spelled_out_for_llama_cpp(tmp_path, monkeypatch):
    bases = {"rope.global.freq_base": 1e5, "rope.local.freq_base": 300.0, "vision.block_count": 1}
    unsaid = dict.fromkeys(["rope.freq_base", "rope.freq_base_swa", "attention.layer_norm_rms_epsilon"])
    net = tiny.network("gemma3_text", max_position_embeddings=131072)
    blobs = {"model": tiny.save_gguf(net, tmp_path / "old.gguf", metadata=bases | unsaid).read_bytes()}
    blobs["params"] = b'{"temperature": 0.5, "top_k": -1, "num_predict": 9}'
    (tags := tmp_path / "manifests/registry.ollama.ai/library/gem").mkdir(parents=True)
    (tmp_path / "blobs").mkdir()
    layers = []
    for digit, (kind, content) in enumerate(blobs.items()):
        (tmp_path / f"blobs/sha256-{digit:064}").write_bytes(content)
        layers.append({"mediaType": f"application/vnd.ollama.image.{kind}", "digest": f"sha256:{digit:064}"})
    (tags / "latest").write_text(json.dumps({"layers": layers}))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path))

    keys = keys_of(converted("gem", tmp_path / "new.gguf"))
    expected = {"rope.freq_base": 1e5, "rope.freq_base_swa": 300, "rope.scaling.factor": 8}
    expected |= {"attention.layer_norm_rms_epsilon": pytest.approx(1e-6), "vision.block_count": None}
    assert {key: keys.get(f"gemma3.{key}") for key in expected} == expected
    assert keys["general.sampling.temp"] == 0.5
    defaults = transformers.GenerationConfig.from_pretrained(converted("gem", tmp_path / "new"))
    assert (defaults.temperature, defaults.top_k, defaults.max_new_tokens) == (0.5, 0, 9)


def test_a_scale_given_for_a_gguf_goes_into_its_weights(tmp_path):
    net = tiny.network("gemma2", query_pre_attn_scalar=9)
    old = tiny.save_gguf(net, tmp_path / "old.gguf")
    new = converted(old, tmp_path / "new.gguf", hf_overrides={"gemma2.query_pre_attn_scalar": 9})
    assert "gemma2.query_pre_attn_scalar" not in keys_of(new)
    assert tiny.worst_error(LLM(new, threads=1), net) < EXACT


def test_what_llama_cpp_will_do_otherwise_is_warned_of(tmp_path, caplog):
    old = converted(tiny.save_folder(network("phi3 longrope"), tmp_path / "model"), tmp_path / "old.gguf")
    assert "run it with -c 32" in caplog.text
    converted(old, tmp_path / "new.gguf", hf_overrides={"phi3.attention.sliding_window": 24})
    assert "(sliding_window, layer_types) of this model. The setting is kept, for Loadstone alone" in caplog.text


def test_sampling_defaults_and_end_tokens_carry_over(tmp_path):
    folder = tiny.save_folder(tiny.network(), tmp_path / "model")
    defaults = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.1}
    tiny.edit_json(folder / "generation_config.json", eos_token_id=[tiny.END, 5], **defaults)
    keys = keys_of(converted(folder, tmp_path / "model.gguf"))
    assert (keys["tokenizer.ggml.eot_token_id"], keys["general.sampling.top_k"]) == (5, 20)
    back = transformers.GenerationConfig.from_pretrained(converted(tmp_path / "model.gguf", tmp_path / "back"))
    assert {name: getattr(back, name) for name in defaults} == defaults
    assert {5, tiny.END} <= set(back.eos_token_id)


@pytest.mark.parametrize(("value", "kind", "named"), [(1e6, "F16", "F16 cannot hold"), (np.nan, "Q8_0", "NaN")])
def test_values_that_the_type_cannot_hold_are_refused(tmp_path, value, kind, named):
    net = tiny.network()
    net.model.layers[1].mlp.up_proj.weight[150, 3] = value
    folder = tiny.save_folder(net, tmp_path / "model")
    with pytest.raises(CheckpointError, match=rf"blk\.1\.ffn_up\.weight.*{named}"):
        converted(folder, tmp_path / "model.gguf", kind)
    assert list(tmp_path.iterdir()) == [folder]
