"""The layouts that published GGUFs of one family come in, from converters of several ages."""

import numpy as np
import pytest

from loadstone import LLM, CheckpointError
from tests import tiny
from tests.checkpoint.adapters import choosing, save_adapter
from tests.convert.cases import EVEN_STATE, converted
from tests.convert.test_gguf import keys_of, tensors_of
from tests.model.parts import ROUNDED, Model, assert_close, logits

EXACT = 0.02


def fusing(**fused):
    def edit(tensors):
        for layer in range(3):
            for name, parts in fused.items():
                if f"blk.{layer}.{parts[0]}.weight" in tensors:
                    arrays, kinds = zip(*(tensors.pop(f"blk.{layer}.{part}.weight") for part in parts), strict=True)
                    tensors[f"blk.{layer}.{name}.weight"] = np.concatenate(arrays, -2), kinds[0]

    return edit


def with_vectors_for_single_rows(tensors):
    tensors |= {name: (array[0], kind) for name, (array, kind) in tensors.items() if array.shape[:-1] == (1,)}


def with_a_further_layer(tensors):
    tensors |= {name.replace("blk.1.", "blk.3."): each for name, each in tensors.items()}
    tensors["blk.3.nextn.enorm.weight"] = tensors["output_norm.weight"]


def as_ollama_names_them(tensors):
    for layer in (0, 2):
        tensors[f"blk.{layer}.ssm_dt"] = tensors.pop(f"blk.{layer}.ssm_dt.bias")
    tensors |= dict.fromkeys(["v.pos_embed.weight", "mtp.norm.weight"], tensors["output_norm.weight"])


FUSED = fusing(attn_qkv_gate=("attn_qkv", "attn_gate"), ssm_beta_alpha=("ssm_beta", "ssm_alpha"))
FURTHER = {"block_count": 4, "nextn_predict_layers": 1, "attention.recurrent_layers": [True, False, True, False]}
OLLAMA = {
    "attention.head_count_kv": [0, 2, 0],
    "attention.recurrent_layers": None,
    "full_attention_interval": 2,
    "rope.dimension_sections": [11, 11, 10],
    "rope.mrope_interleaved": True,
    "ssm.v_head_reordered": True,
    "image_token_id": 5,
    "vision.block_count": 1,
}
LAYOUTS = {
    "fused inputs": ("qwen3_5_text", {"linear_num_value_heads": 6}, {"edit": FUSED}),
    "one value head for each key head": ("qwen3_5_text", {"linear_num_value_heads": 2}, {"edit": FUSED}),
    "a further layer": ("qwen3_5_text", {}, {"edit": with_a_further_layer, "metadata": FURTHER}),
    "Ollama's": ("qwen3_5_moe_text", {}, {"edit": as_ollama_names_them, "metadata": OLLAMA}),
    "fused experts": ("qwen3_5_moe_text", {}, {"edit": fusing(ffn_gate_up_exps=("ffn_gate_exps", "ffn_up_exps"))}),
    "after llama-quantize": ("qwen2_moe", {}, {"edit": with_vectors_for_single_rows}),
    "Gemma 4 with experts": ("gemma4_text", tiny.GEMMA4_WITH_EXPERTS, {}),
    "listed layers that turn": ("smollm3", {"no_rope_layers": [1, 0, 1, 1]}, {}),
    "unlisted layers that turn": ("smollm3", {}, {"metadata": {"attention.rope_pattern": None}}),
    "blocks in turn": ("gpt_neox", {"use_parallel_residual": False}, {}),
}


def saved(name, path):
    family, settings, options = LAYOUTS[name]
    net = tiny.network(family, **settings, **(EVEN_STATE if family.startswith("qwen3_5") else {}))
    return net, tiny.save_gguf(net, path, **options)


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_and_its_copy_answer_as_transformers(tmp_path, name):
    net, path = saved(name, tmp_path / "model.gguf")
    for each in (path, converted(path, tmp_path / "copy.gguf")):
        assert tiny.worst_error(LLM(each, threads=1), net) < EXACT


@pytest.mark.parametrize("name", ["a further layer", "Ollama's"])
def test_a_copy_has_the_form_that_llama_cpp_reads(tmp_path, name):
    net, path = saved(name, tmp_path / "model.gguf")
    copy, usual = converted(path, tmp_path / "copy.gguf"), tiny.save_gguf(net, tmp_path / "usual.gguf")
    assert tensors_of(copy).keys() == tensors_of(usual).keys()
    ours, theirs = (
        {key: value for key, value in keys_of(each).items() if key.startswith("qwen35") and "interval" not in key}
        for each in (copy, usual)
    )
    assert ours == theirs


@pytest.mark.parametrize("change", [{"ssm.v_head_reordered": False}, {"attention.head_count_kv": [0, 2, 1]}])
def test_what_ollama_could_say_otherwise_is_refused(tmp_path, change):
    path = tiny.save_gguf(tiny.network("qwen3_5_text"), tmp_path / "model.gguf", metadata=OLLAMA | change)
    with pytest.raises(CheckpointError, match=next(iter(change))):
        LLM(path)


QUANTISED = {
    "qwen3_5_text": ({}, lambda name: "Q5_0" if "ssm_out" in name else "F32"),
    "gpt_oss": ({"num_experts_per_tok": 4}, lambda name: "MXFP4" if "_exps" in name else "F32"),
}


@pytest.fixture(params=QUANTISED)
def quantised(request, tmp_path):
    settings, encoding_of = QUANTISED[request.param]
    net = tiny.network(request.param, **settings)
    return net, tiny.save_gguf(net, tmp_path / "model.gguf", encoding_of)


def test_reordered_columns_and_packed_experts_are_cut_by_tensor(quantised):
    model = Model.at(quantised[1])
    with model.spread(ranks=2) as spread:
        assert_close(logits(spread, model.spec), logits(model.whole(), model.spec), ROUNDED)


def test_reordered_columns_and_packed_experts_take_an_adapter(quantised, tmp_path):
    net, path = quantised
    llm = LLM(path, threads=1, enable_lora=True)
    assert np.median(tiny.errors(llm, net)) < 0.1
    save_adapter(
        net, tmp_path / "adapter", "", target_modules="all-linear" if "qwen" in net.config.model_type else ["q_proj"]
    )
    assert np.median(tiny.errors(choosing(llm, tmp_path / "adapter"), net)) < 0.1 < np.median(tiny.errors(llm, net)) / 3


@pytest.mark.parametrize("family", ["qwen3_5_text", "gemma4_text", "smollm3", "granite", "glm4", "gpt_neox"])
def test_an_adapter_finds_its_rows_and_columns(tmp_path, family):
    net = tiny.network(family)
    llm = LLM(tiny.save_gguf(net, tmp_path / "model.gguf"), threads=1, enable_lora=True)
    save_adapter(net, tmp_path / "adapter", "", target_modules="all-linear")
    assert tiny.worst_error(choosing(llm, tmp_path / "adapter"), net) < EXACT < tiny.worst_error(llm, net) / 3
