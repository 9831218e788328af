"""The refusal of an unknown architecture names the nearest known one, and the tensors that differ."""

import itertools
import shutil
from dataclasses import replace

import pytest
import torch
import transformers

from loadstone import LLM, CheckpointError
from loadstone.checkpoint import open_checkpoint
from loadstone.families import describe
from tests import tiny
from tests.checkpoint import mock_hub


def refusal(model, **overrides):
    with pytest.raises(CheckpointError) as caught:
        LLM(model, hf_overrides=overrides)
    return str(caught.value)


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "qwen3_5", "gemma4_text", "granite", "gpt2", "t5"])
def test_a_known_family_under_another_name(tmp_path, family):
    said = refusal(tiny.save_folder(tiny.network(family), tmp_path), model_type="zebra")
    assert f"The nearest is {family}. No tensor differs" in said


def test_the_families_that_are_tried_leave_no_notes(tmp_path, caplog):
    assert "nearest is gpt_oss" in refusal(tiny.save_folder(tiny.network("gpt_oss"), tmp_path), model_type="zebra")
    assert "has no effect" not in caplog.text


@pytest.mark.parametrize(
    ("unknown", "words"),
    [
        (
            "stablelm",
            "It has these, which llama lacks: model.layers.N.input_layernorm.bias, "
            "model.layers.N.post_attention_layernorm.bias, model.norm.bias.",
        ),
        ("cohere", "It lacks these, which llama has: model.layers.N.post_attention_layernorm.weight."),
        ("olmoe", "otherwise than qwen3_moe would have them: model.layers.N.mlp.experts.N.down_proj.weight"),
        ("olmo3", "The nearest is olmo2."),
        ("bert", "not named like those of any of them"),
    ],
)
def test_architectures_that_transformers_has(tmp_path, unknown, words):
    config = transformers.AutoConfig.for_model(unknown, **tiny.SIZES, vocab_size=tiny.VOCAB_SIZE, num_experts=8)
    assert words in refusal(tiny.save_folder(transformers.AutoModelForCausalLM.from_config(config), tmp_path))


def unknown_gguf(path):
    tiny.save_gguf(tiny.network("qwen3"), path, tensors={"blk.1.stripes.weight": torch.ones(4).numpy()})
    path.write_bytes(path.read_bytes().replace(b"qwen3", b"zebra"))
    return path


def test_a_gguf(tmp_path):
    said = refusal(unknown_gguf(tmp_path / "model.gguf"))
    assert "The nearest is qwen3. It has these, which qwen3 lacks: blk.N.stripes.weight.\n" in said


def test_a_hub_models_weights_are_not_downloaded(tiny_folder, tmp_path, monkeypatch):
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        unknown_gguf(hub.folder / "model.gguf")
        assert "The nearest is qwen3." in refusal(mock_hub.REPO)
        (hub.folder / "model.gguf").unlink()
        shutil.copytree(tiny_folder, hub.folder, dirs_exist_ok=True)
        assert "The nearest is qwen2." in refusal(mock_hub.REPO, model_type="zebra")
        assert not [name for name in hub.sent if name.startswith("model.")]

        monkeypatch.setattr(mock_hub.Hub, "serves_ranges", False)
        (hub.folder / "model.safetensors").write_bytes(b"nonsense")
        assert '"zebra", and Loadstone runs these' in refusal(mock_hub.REPO, model_type="zebra")


def test_no_setting_keeps_the_families_from_being_compared(tmp_path):
    checkpoint = open_checkpoint(tiny.save_folder(tiny.network("qwen3_moe"), tmp_path))
    keys = [*tiny.SIZES, "head_dim", "num_experts", "layer_types", "rope_parameters", "text_config", "model_type"]
    for key, value in itertools.product(keys, [None, 1, 2**70, [[1], {}]]):
        with pytest.raises(CheckpointError, match="The nearest is"):
            describe(replace(checkpoint, settings={**checkpoint.settings, "model_type": "zebra", key: value}))
