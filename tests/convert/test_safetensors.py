"""Models written as folders, and loaded by transformers."""

import json
import warnings
from functools import partial

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

from loadstone import LLM, CheckpointError
from tests import tiny
from tests.checkpoint.quantised import exports
from tests.checkpoint.quantised.test_models import GPTQ, save
from tests.convert.cases import EVEN_STATE, EXACT, GATED, GEMMA3_ROTARY, converted, reloaded, rope


def assert_same_weights(folder, net, tolerance=0):
    loaded = reloaded(folder)
    assert loaded.dtype == net.dtype
    torch.testing.assert_close(loaded.state_dict(), net.state_dict(), rtol=0, atol=tolerance)


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_a_pickle_keeps_every_bit(tmp_path, family):
    net = tiny.network(family).to(torch.bfloat16)
    out = converted(tiny.save_pickle(net, tmp_path / "old"), tmp_path / "new")
    assert_same_weights(out, net)
    assert ("lm_head.weight" in load_file(out / "model.safetensors")) != net.config.tie_word_embeddings
    assert transformers.AutoTokenizer.from_pretrained(out).chat_template == tiny.TEMPLATE


def test_shards_have_an_index_and_the_chosen_type(tmp_path, tiny_net, tiny_folder):
    out = converted(tiny_folder, tmp_path / "new", "float16", max_shard_size=50_000)
    shards = {path.name: load_file(path) for path in out.glob("*.safetensors")}
    assert len(shards) > 5
    assert all(len(shard) == 1 or sum(each.nbytes for each in shard.values()) <= 50_000 for shard in shards.values())
    index = json.loads((out / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == {name: file for file, shard in shards.items() for name in shard}
    assert index["metadata"]["total_size"] == 2 * tiny_net.num_parameters()
    assert_same_weights(out, tiny.network("qwen2").half())


def test_a_head_that_differs_from_the_table_is_untied(tmp_path):
    net = tiny.network()
    folder = tiny.save_folder(net, tmp_path / "old")
    tiny.edit_json(folder / "config.json", tie_word_embeddings=True)
    assert not reloaded(converted(folder, tmp_path / "new")).config.tie_word_embeddings
    assert_same_weights(tmp_path / "new", net)


def test_overrides_are_written(tmp_path):
    net, scaling = tiny.network(**rope("linear", factor=3.0)), {"rope_type": "linear", "factor": 3.0}
    folder = tiny.save_folder(tiny.network(**rope("default")), tmp_path / "old")
    out = converted(folder, tmp_path / "new", hf_overrides={"rope_scaling": scaling})
    assert reloaded(out).config.rope_parameters == net.config.rope_parameters


LINEAR = {"rope_type": "linear", "factor": 3.0}
SCALED_TWICE = GEMMA3_ROTARY | {"sliding_attention": LINEAR | {"rope_theta": 300.0}}


@pytest.mark.parametrize(
    ("family", "edits"),
    [
        ("llama", rope("default") | {"rope_scaling": LINEAR}),
        ("gemma3_text", rope("linear", factor=3.0)),
        ("gemma3_text", {"rope_parameters": SCALED_TWICE}),
        ("gemma3_text", {"use_bidirectional_attention": None, "hidden_activation": None}),
        ("qwen2", {"head_dim": None, "use_sliding_window": None, "pad_token_id": tiny.VOCAB_SIZE}),
        ("gemma2", {"attn_logit_softcapping": None, "final_logit_softcapping": 2, "query_pre_attn_scalar": 1.4}),
        ("t5", {"decoder_start_token_id": None, "layer_norm_epsilon": 1}),
    ],
)
def test_transformers_reads_the_settings_as_loadstone_did(tmp_path, family, edits):
    folder = tiny.save_folder(tiny.network(family), tmp_path / "old")
    tiny.edit_json(folder / "config.json", **edits)
    assert tiny.worst_error(LLM(folder, threads=1), reloaded(converted(folder, tmp_path / "new"))) < EXACT


def test_the_rotary_base_is_where_transformers_4_looks(tmp_path):
    out = converted(tiny.save_folder(tiny.network(**rope("linear", factor=3.0)), tmp_path / "old"), tmp_path / "new")
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"], config.get("rope_parameters")) == (500, LINEAR, None)


def test_flan_t5_keeps_its_own_head_and_no_scale(tmp_path):
    net = tiny.network("t5", tie_word_embeddings=False, **GATED)
    out = converted(tiny.save_pickle(net, tmp_path / "old"), tmp_path / "new")
    assert_same_weights(out, net)
    assert tiny.worst_error(LLM(out, threads=1), net) < EXACT


def test_gemma_3_leaves_its_wrapper(tmp_path):
    net = tiny.network("gemma3_text")
    folder = tiny.save_folder(net, tmp_path / "old")
    wrapper = {"model_type": "gemma3", "text_config": json.loads((folder / "config.json").read_text())}
    (folder / "config.json").write_text(json.dumps(wrapper))
    stored = load_file(folder / "model.safetensors")
    moved = {f"language_model.{name}": each for name, each in stored.items()}
    tiny.edit_tensors(folder, dict.fromkeys(stored) | moved | {"vision_tower.patch.weight": torch.ones(2)})
    assert_same_weights(converted(folder, tmp_path / "new"), net)
    assert tiny.worst_error(LLM(converted(folder, tmp_path / "new.gguf"), threads=1), net) < EXACT


@pytest.mark.parametrize("family", ["gemma4", "qwen3_5", "qwen3_5_moe"])
def test_the_towers_of_a_multimodal_model_are_left_out(tmp_path, family):
    net = tiny.network(family, **(EVEN_STATE if family != "gemma4" else {}))
    folder = tiny.save_folder(net, tmp_path / "old")
    assert_same = partial(torch.testing.assert_close, rtol=0, atol=0)
    text_model = reloaded(converted(folder, tmp_path / "new"))
    assert_same(text_model.model.state_dict(), net.model.language_model.state_dict())
    assert_same(text_model.lm_head.weight, net.lm_head.weight)
    assert tiny.worst_error(LLM(converted(folder, tmp_path / "new.gguf"), threads=1), text_model) < EXACT


@pytest.mark.parametrize("family", ["llama", "phi3", "gpt2", "qwen3_5_text", "gpt_neox"])
def test_an_adapter_is_merged(tmp_path, family):
    net = tiny.network(family, **(EVEN_STATE if family == "qwen3_5_text" else {}))
    base = tiny.save_folder(net, tmp_path / "base")
    with warnings.catch_warnings(action="ignore"):
        adapted = peft.get_peft_model(net, peft.LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False))
        adapted.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", base_model_name_or_path=str(base))
    merged = adapted.merge_and_unload().eval()
    assert_same_weights(converted(tmp_path / "adapter", tmp_path / "merged"), merged, 1e-6)
    assert tiny.worst_error(LLM(converted(tmp_path / "adapter", tmp_path / "m.gguf"), threads=1), merged) < EXACT


def gptq_with_zero_biases(shape):
    tensors, values = exports.gptq(shape, group=64, shuffled=True)
    return tensors | {"bias": torch.zeros(shape[0], dtype=torch.float16)}, values


@pytest.mark.parametrize(
    ("family", "settings", "export"),
    [
        ("llama", GPTQ, gptq_with_zero_biases),
        ("phi3", GPTQ, gptq_with_zero_biases),
        ("qwen2", {"quant_method": "awq"}, exports.awq),
        ("qwen3_moe", {"quant_method": "fp8"}, partial(exports.float8, block=(128, 128))),
    ],
)
def test_quantised_weights_become_floats(tmp_path, family, settings, export):
    net = save(tiny.network(family, **tiny.WIDE), tmp_path / "old", settings, export)
    assert_same_weights(converted(tmp_path / "old", tmp_path / "new"), net)
    assert tiny.worst_error(LLM(converted(tmp_path / "old", tmp_path / "new.gguf"), threads=1), net) < 2 * EXACT


@pytest.mark.parametrize("out", ["new", "new.gguf"])
def test_a_model_that_fails_the_audit_is_refused(tmp_path, tiny_net, out):
    folder = tiny.save_folder(tiny_net, tmp_path / "old")
    tiny.edit_tensors(folder, {"model.norm.weight": None, "model.extra.weight": torch.ones(2)})
    with pytest.raises(CheckpointError, match=r"(?s)model\.norm\.weight is missing.*model\.extra\.weight"):
        converted(folder, tmp_path / out)
    assert list(tmp_path.iterdir()) == [folder]
