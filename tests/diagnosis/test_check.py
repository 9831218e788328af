import json
import os
import shutil
import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from loadstone import LLM, LoadstoneError
from loadstone.checkpoint import StoredTensor, open_checkpoint
from loadstone.diagnosis.values import non_finite_tensors
from loadstone.progress import no_progress
from tests import tiny
from tests.checkpoint import mock_hub
from tests.checkpoint.adapters import save_adapter
from tests.checkpoint.quantised.test_models import GPTQ, IN_ORDER, save
from tests.cli.harness import loadstone


@pytest.fixture
def check(command, monkeypatch):
    """The JSON report, once the status and the text are seen to say the same."""
    for module in ("engine.in_process", "diagnosis.checking"):
        monkeypatch.setattr(f"loadstone.{module}.available_memory", lambda: 8 << 30)  # Messages quote it.

    def run(*words):
        status, output = command("check", *words, "--json")
        report, (text_status, text) = json.loads(output), command("check", *words)
        assert status == text_status == (0 if report["ok"] else 1)
        assert report["ok"] == (not report["problems"]) == ("It will load." in text)
        assert all(each["fix"] and each["cause"] in text and each["fix"] in text for each in report["problems"])
        return report

    return run


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "model")


def causes(report):
    return "\n".join(problem["cause"] for problem in report["problems"])


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_each_family_is_described_without_reading_a_weight(check, tmp_path, monkeypatch, family):
    net = tiny.network(family)
    tiny.save_folder(net, tmp_path)
    monkeypatch.delattr(StoredTensor, "_map")
    report, tied = check(tmp_path), net.lm_head.weight is net.get_input_embeddings().weight
    count = net.num_parameters() + sum(name.endswith("layer_scalar") for name, _ in net.named_buffers())
    assert (report["ok"], report["family"], report["parameters"]) == (True, family, count)
    assert report["tensor_types"]["F32"]["bytes"] == 4 * count
    assert report["head"].startswith("tied" if tied else "its own")
    assert report["template"] == "the model's own"
    assert 4 * net.num_parameters() <= report["memory"]["weights"] < report["memory"]["available"]


def test_a_draft_model_is_audited_and_takes_memory(check, tiny_folder, tmp_path):
    alone, drafted = check(tiny_folder), check(tiny_folder, "--speculative-model", tiny_folder)
    assert drafted["ok"]
    assert drafted["memory"]["available"] < alone["memory"]["available"] - alone["memory"]["weights"]
    tiny.save_folder(tiny.network("t5"), tmp_path)
    assert "In the draft model" in causes(check(tiny_folder, "--speculative-model", tmp_path))


def test_a_gguf_lists_its_types(check, tmp_path):
    net = tiny.network(**tiny.WIDE)
    report = check(tiny.save_gguf(net, tmp_path / "m.gguf", lambda name: "Q6_K" if "down" in name else "Q8_0"))
    assert {name: share["tensors"] for name, share in report["tensor_types"].items()} == {
        "Q8_0": 14,
        "Q6_K": 2,
        "F32": 5,
    }
    assert report["parameters"] == net.num_parameters()


FAULTS = {
    "none": lambda folder: None,
    "no head": lambda folder: tiny.edit_tensors(folder, {"lm_head.weight": None}),
    "stray tensor": lambda folder: tiny.edit_tensors(folder, {"extra": torch.ones(1)}),
    "other family": lambda folder: tiny.edit_json(folder / "config.json", model_type="bert"),
    "bad size": lambda folder: tiny.edit_json(folder / "config.json", hidden_size=-1),
    "cut short": lambda folder: os.truncate(folder / "model.safetensors", 9000),
    "bad tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "bad defaults": lambda folder: tiny.edit_json(folder / "generation_config.json", temperature=-1),
    "absent": shutil.rmtree,
}
SETTINGS = [
    {"max_model_len": 1025},
    {"max_model_len": 64},
    {"kv_cache_memory_bytes": 10},
    {"quantization": "awq"},
    {"quantization": "q9"},
    {"kv_cache_dtype": "q9"},
    {"speculative_config": {"method": "eagle"}},
    {"speculative_config": {"model": "./absent"}},
    {"threads": 0},
    {"tokenizer": "./absent"},
    {"hf_overrides": {"num_hidden_layers": 1}},
]


@pytest.mark.parametrize(
    ("fault", "settings"), [*((fault, {}) for fault in FAULTS), *(("none", each) for each in SETTINGS)], ids=str
)
def test_check_says_what_loading_says(check, folder, fault, settings):
    FAULTS[fault](folder)
    flags = [f"--{key}={json.dumps(value) if isinstance(value, dict) else value}" for key, value in settings.items()]
    report = check(folder, *flags)
    if fault == "none" and settings in ({}, {"max_model_len": 64}):
        assert report["ok"]
        assert report["context"] == LLM(folder, **settings)._engine.max_model_len
        return
    with pytest.raises(LoadstoneError) as caught:
        LLM(folder, **settings)
    assert len(report["problems"]) == len(getattr(caught.value, "problems", [caught.value]))
    assert all(problem["cause"] in str(caught.value) for problem in report["problems"])


def test_a_refusal_keeps_what_is_known_and_has_every_fault(check, folder):
    FAULTS["no head"](folder)
    report = check(folder)
    assert (report["family"], report["head"], report["memory"]) == ("qwen2", "missing (lm_head.weight)", None)
    FAULTS["other family"](folder)
    FAULTS["bad tokenizer"](folder)
    report = check(folder)
    assert (len(report["problems"]), list(report["tensor_types"])) == (2, ["F32"])


def test_a_model_too_large_for_the_machine(check, folder, monkeypatch):
    monkeypatch.setattr("loadstone.diagnosis.checking.available_memory", lambda: 1000)
    report = check(folder)
    assert "is available" in causes(report)
    assert report["memory"]["weights"] > report["memory"]["available"] == 1000


def test_warnings_are_notes(check, folder):
    assert "not_a_key" in "".join(check(folder, "--hf-overrides", '{"not_a_key": 1}')["notes"])


def test_a_hub_model_is_downloaded_only_for_deep(check, tiny_folder, tmp_path, monkeypatch):
    with mock_hub.serving(tmp_path, monkeypatch) as hub:
        shutil.copytree(tiny_folder, hub.folder, dirs_exist_ok=True)
        remote, local = check(mock_hub.REPO), check(tiny_folder)
        assert all(remote[key] == local[key] for key in ("ok", "parameters", "tensor_types", "head", "template"))
        assert "model.safetensors" not in hub.sent
        monkeypatch.setattr("loadstone.cli.console.note", lambda _: None)
        assert check(mock_hub.REPO, "--deep")["non_finite"] == []


def test_deep_names_each_tensor_that_is_not_finite(check, folder):
    stored = load_file(folder / "model.safetensors")
    broken = {"lm_head.weight": torch.nan, "model.layers.1.self_attn.k_proj.bias": -torch.inf}
    for name, value in broken.items():
        stored[name].view(-1)[-1] = value
    tiny.edit_tensors(folder, {name: stored[name].bfloat16() for name in broken})
    assert check(folder)["ok"]
    report = check(folder, "--deep")
    assert sorted(report["non_finite"]) == sorted(broken)
    assert all(name in causes(report) for name in broken)


def test_deep_sees_into_blocks_and_adapters(check, tiny_folder, tmp_path):
    path = tiny.save_gguf(tiny.network(), tmp_path / "m.gguf", lambda name: "Q8_0")
    with path.open("r+b") as file:
        file.seek(open_checkpoint(path).tensors["blk.1.ffn_up.weight"].offset)
        file.write(np.float16("inf").tobytes())
    assert check(path, "--deep")["non_finite"] == ["blk.1.ffn_up.weight"]

    save_adapter(tiny.network("qwen2"), tmp_path / "adapter", tiny_folder)
    stored = load_file(tmp_path / "adapter/adapter_model.safetensors")
    name = next(iter(stored))
    save_file(stored | {name: stored[name] * torch.nan}, tmp_path / "edited")
    (tmp_path / "edited").replace(tmp_path / "adapter/adapter_model.safetensors")
    assert check(tmp_path / "adapter", "--deep")["non_finite"] == [name]


def test_only_deep_finds_a_bad_activation_order(check, command, tmp_path):
    save(tiny.network(**tiny.WIDE), tmp_path, GPTQ, IN_ORDER, ("o_proj",))
    tiny.edit_tensors(tmp_path, {"model.layers.1.self_attn.o_proj.g_idx": torch.full((256,), 9, dtype=torch.int32)})
    assert "not read; --deep" in command("check", tmp_path)[1]
    assert "g_idx" in causes(check(tmp_path, "--deep"))


def test_a_large_tensor_is_read_to_its_end_in_little_memory(tmp_path):
    size = 128 << 20
    with (tmp_path / "sparse").open("wb") as file:
        file.seek(size - 2)
        file.write(np.float16("nan").tobytes())
    tracemalloc.start()
    found = non_finite_tensors(
        [StoredTensor("t", (size >> 13, 4096), "F16", size, tmp_path / "sparse", 0)], no_progress
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == ["t"]
    assert peak < size / 4


def test_a_name_that_is_not_text_still_gives_a_report():
    name = b"./absent\xff\x1b[2J"
    assert json.loads(loadstone("check", name, "--json").stdout)["ok"] is False
    assert loadstone("check", name).returncode == 1
