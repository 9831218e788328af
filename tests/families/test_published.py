"""What published checkpoints have, and those that transformers saves of a tiny model lack."""

import json
from functools import partial

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from loadstone import LLM, CheckpointError, SamplingParams
from tests import tiny
from tests.checkpoint.adapters import choosing, save_adapter
from tests.checkpoint.quantised import exports
from tests.checkpoint.quantised.test_models import save as save_quantised
from tests.model.parts import ROUNDED, Model, assert_close, logits

EXACT = 0.02
TEXT = "model.language_model."


def stored(folder):
    return load_file(folder / "model.safetensors")


def edit_text_config(folder, drop=(), **changes):
    inner = json.loads((folder / "config.json").read_text())["text_config"] | changes
    tiny.edit_json(folder / "config.json", text_config={key: inner[key] for key in inner if key not in drop})


def shard(folder, names):
    tensors = stored(folder)
    (folder / "model.safetensors").unlink()
    places = {key: names[index % len(names)] for index, key in enumerate(tensors)}
    for name in names:
        save_file({key: value for key, value in tensors.items() if places[key] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))


def qwen3_5(folder, family="qwen3_5", **settings):
    """With the layer that predicts further tokens, and experts stacked."""
    net = tiny.network(family, **settings)
    tensors, layer = {name: each.clone() for name, each in net.state_dict().items()}, f"{TEXT}layers.1."
    further = {name.replace(layer, "mtp.layers.0."): each.clone() for name, each in tensors.items() if layer in name}
    save_file(tensors | further, tiny.save_folder(net, folder) / "model.safetensors")
    rotary = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
    rotary |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1]}
    unread = {"mamba_ssm_dtype": "float32", "mlp_only_layers": [], "mtp_num_hidden_layers": 1}
    edit_text_config(folder, ["partial_rotary_factor"], rope_parameters=rotary, attn_output_gate=True, **unread)
    return net


def gemma4(folder):
    """With keys and values that its last layers do not use, and the sizes of heads in their first spelling."""
    net = tiny.network("gemma4")
    own = {name: each for name, each in stored(tiny.save_folder(net, folder)).items() if name.startswith(TEXT)}
    unused = {
        name.replace(f".{index}.", f".{index + 2}."): torch.randn_like(each)
        for index in (0, 1)
        for name, each in own.items()
        if f".{index}.self_attn.k_" in name or f".{index}.self_attn.v_" in name
    }
    assert len(unused) == 6
    tiny.edit_tensors(folder, unused)
    edit_text_config(
        folder, ["per_layer_config"], global_head_dim=32, num_global_key_value_heads=None, num_experts=None
    )
    return net


def gpt_oss(folder):
    """With its experts in MXFP4, whose values transformers unpacks."""
    net, packed = tiny.network("gpt_oss", num_experts_per_tok=4), {}
    for name, weight in net.named_parameters():
        if name.endswith(("gate_up_proj", "down_proj")):
            experts, columns, rows = weight.shape
            blocks = torch.randint(256, (experts, rows, columns // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
            weight.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
            packed |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": scales}
    tiny.edit_tensors(tiny.save_folder(net, folder), packed)
    scheme = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    scaling = {"rope_type": "yarn", "factor": 32.0, "beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
    scaling["original_max_position_embeddings"] = 4096
    older = {"rope_scaling": scaling, "rope_theta": 150000, "experts_per_token": 4, "swiglu_limit": 7.0}
    tiny.edit_json(folder / "config.json", drop=["rope_parameters"], quantization_config=scheme, **older)
    return net


@pytest.mark.parametrize("save", [qwen3_5, partial(qwen3_5, family="qwen3_5_moe"), gemma4])
def test_wrappers(tmp_path, save, caplog):
    net = save(tmp_path)
    shard(tmp_path, [f"model.safetensors-0000{number}-of-00002.safetensors" for number in (1, 2)])
    with caplog.at_level("INFO"):
        assert tiny.worst_error(LLM(tmp_path), net) < EXACT
    assert "Images and sound are not served" in caplog.text
    assert {each.levelname for each in caplog.records if each.name.startswith("loadstone")} == {"INFO"}


def test_an_end_token_that_only_the_text_model_names(tmp_path):
    qwen3_5(tmp_path, eos_token_id=7)
    (tmp_path / "generation_config.json").unlink()
    answer = LLM(tmp_path).generate(tiny.prompt(3), SamplingParams(logit_bias={7: 100}))[0].outputs[0]
    assert (answer.token_ids, answer.finish_reason) == ([7], "stop")


def test_mxfp4_has_transformers_values_and_stays_packed(tmp_path):
    net = gpt_oss(tmp_path)
    shard(tmp_path, [f"model-0000{number}-of-00002.safetensors" for number in range(3)])  # As published, from 0.
    model, theirs = Model.at(tmp_path), net.model.layers[1].mlp.experts
    for index, expert in enumerate(model.spec.bodies[3].experts):
        gate, up = theirs.gate_up_proj[index, :, ::2], theirs.gate_up_proj[index, :, 1::2]
        for linear, values in ((expert.gate, gate), (expert.up, up), (expert.down, theirs.down_proj[index])):
            tensor = model.tensors[linear.weight]
            assert (tensor.encoding, tensor.nbytes) == ("MXFP4", values.numel() * 17 // 32)
            np.testing.assert_array_equal(tensor.to_float32(), values.T)
    assert tiny.worst_error(LLM(tmp_path), net) < 0.1
    with model.spread(ranks=2) as spread:
        assert_close(logits(spread, model.spec), logits(model.whole(), model.spec), ROUNDED)


PACKED = partial(exports.packed, symmetric=True)
SCHEMES = {
    "fp8": ({"quant_method": "fp8", "weight_block_size": [128, 128]}, partial(exports.float8, block=(128, 128))),
    "gptq": (
        {"quant_method": "gptq", "group_size": 64, "desc_act": True},
        partial(exports.gptq, group=64, shuffled=True),
    ),
    "awq": ({"quant_method": "awq"}, exports.awq),
    "compressed": (exports.compressed(num_bits=4, strategy="group", group_size=128), PACKED),
}


@pytest.mark.parametrize("scheme", SCHEMES)
def test_quantised_qwen3_5_with_a_tensor_for_each_expert(tmp_path, scheme):
    sizes = {"hidden_size": 256, "num_attention_heads": 4, "head_dim": 64, "linear_key_head_dim": 32}
    sizes |= {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts": 3}
    net = tiny.network("qwen3_5_moe_text", **sizes)
    reference = save_quantised(net, tmp_path, *SCHEMES[scheme], ("_proj", "in_proj_qkv", "in_proj_z"))
    assert any(".experts.2.up_proj." in name for name in stored(tmp_path))
    assert np.median(tiny.errors(LLM(tmp_path), reference)) < (EXACT if scheme == "fp8" else 0.25)
    model = Model.at(tmp_path)
    with model.spread(ranks=2) as spread:
        assert_close(logits(spread, model.spec), logits(model.whole(), model.spec), ROUNDED)


def test_pythias_buffers_and_older_settings(tmp_path):
    net = tiny.network("gpt_neox", rope_parameters={"rope_theta": 500.0, "partial_rotary_factor": 0.5})
    tensors = {name.replace("lm_head.", "embed_out."): each for name, each in net.state_dict().items()}
    for at in (f"gpt_neox.layers.{index}.attention." for index in (0, 1)):
        tensors[f"{at}bias"] = torch.ones(1, 1, 8, 8, dtype=torch.bool).tril()
        tensors |= {f"{at}masked_bias": torch.tensor(-1e9), f"{at}rotary_emb.inv_freq": torch.ones(4)}
    save_file(tensors, tiny.save_folder(net, tmp_path) / "model.safetensors")
    tiny.edit_json(tmp_path / "config.json", drop=["rope_parameters"], rotary_emb_base=500, rotary_pct=0.5)
    assert tiny.worst_error(LLM(tmp_path), net) < EXACT


def plainly(family, folder):
    tiny.save_folder(net := tiny.network(family), folder)
    return net


@pytest.mark.parametrize(
    ("save", "targets"),
    [
        (qwen3_5, "all-linear"),
        (partial(qwen3_5, family="qwen3_5_moe"), ["q_proj", "in_proj_qkv", "out_proj", "shared_expert_gate"]),
        (gemma4, r".*language_model.*(_proj|_gate|_projection|embed_tokens_per_layer)"),
        (gemma4, ["self_attn.k_proj", "mlp.up_proj"]),
        (gpt_oss, ["q_proj", "v_proj", "o_proj"]),
        (partial(plainly, "gpt_neox"), ["embed_in", "query_key_value", "dense_4h_to_h"]),
        (partial(plainly, "glm4"), "all-linear"),
    ],
)
def test_adapters_as_the_model_and_per_request(tmp_path, save, targets):
    base, adapter, tolerance = tmp_path / "base", tmp_path / "adapter", 0.1 if save is gpt_oss else EXACT
    net = save(base)
    towers = r".*(vision|audio)_tower.*" if save is gemma4 else None  # PEFT does not know their layers.
    save_adapter(net, adapter, base, False, target_modules=targets, exclude_modules=towers)
    llm = LLM(base, enable_lora=True)
    assert tiny.worst_error(llm, net) > 3 * tolerance
    assert tiny.worst_error(choosing(llm, adapter), net) < tolerance
    assert tiny.worst_error(LLM(adapter), net) < tolerance


@pytest.mark.parametrize(
    ("family", "overrides", "words"),
    [
        ("qwen3_5_text", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3_5_text", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3_5_text", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen3_5_moe_text", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("gemma4_text", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4_text", {"per_layer_config": {"1": {"sliding_window": 3}}}, "per_layer_config.1.sliding_window"),
        ("gemma4_text", {"per_layer_config": {"1": {"head_dim": 32}}}, "Layer 3 shares the keys"),
        ("gpt_oss", {"swiglu_limit": 9.0}, "swiglu_limit"),
    ],
    ids=str,
)
def test_settings_that_are_refused_by_name(tmp_path, family, overrides, words):
    with pytest.raises(CheckpointError, match=words):
        LLM(tiny.save_folder(tiny.network(family), tmp_path), hf_overrides=overrides)


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "gpt_oss", "smollm3", "granite", "glm4", "gpt_neox"])
def test_an_adapter_over_a_gguf_whose_converter_has_moved_rows(tmp_path, family):
    path = tiny.save_gguf(net := tiny.network(family), tmp_path / "model.gguf")
    save_adapter(net, tmp_path / "adapter", "", False, target_modules="all-linear")
    assert tiny.worst_error(choosing(LLM(path, enable_lora=True), tmp_path / "adapter"), net) < EXACT


def test_an_adapter_for_keys_that_gemma_4_no_longer_has(tmp_path):
    base, adapter = tmp_path / "base", tmp_path / "adapter"
    net = save_adapter(plainly("gemma4_text", base), adapter, base, False, target_modules=["k_proj"])
    factors = load_file(path := adapter / "adapter_model.safetensors")
    save_file(factors | {name.replace(".1.", ".3."): each.clone() for name, each in factors.items()}, path)
    assert tiny.worst_error(LLM(adapter), net) < EXACT
