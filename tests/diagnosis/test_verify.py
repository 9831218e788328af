import json
import re
import shutil

import gguf
import pytest
import torch

from loadstone.checkpoint import open_checkpoint
from tests import tiny, tiny_gguf
from tests.checkpoint.adapters import save_adapter
from tests.families import test_published as published


@pytest.fixture
def verify(command):
    def run(*words):
        status, output = command("verify", *words, "--threads", 1, *([] if "--tokens" in words else ["--tokens", 48]))
        assert (status == 0) == ("Loadstone agrees" in output)
        return status, output

    return run


def differing(output):
    return re.findall(r"^(\S+) +DIFFER", output, re.MULTILINE)


def disturbed(net, pattern, folder, by=0.1):
    """Save `net` with noise in the first parameter whose name matches, and leave it as it was."""
    weight = next(weight for name, weight in net.named_parameters() if re.search(pattern, name))
    original = weight.clone()
    weight.add_(by * weight.square().mean().sqrt() * torch.randn_like(weight))
    tiny.save_folder(net, folder)
    weight.copy_(original)
    return folder


@pytest.mark.parametrize("family", [*tiny.FAMILIES, *tiny.WRAPPERS])
def test_each_family_agrees_and_a_fault_is_traced_to_its_layer(verify, tmp_path, family):
    net = tiny.network(family)
    model = tiny.save_folder(net, tmp_path / "model")
    status, output = verify(model)
    assert status == 0, output
    assert len(re.findall(" agree ", output)) == 4
    stacks = (
        {r"encoder\.block": "encoder ", r"decoder\.block": ""}
        if family == "t5"
        else {r"^(?!.*(vis|audio)).*(layers|h)": ""}
    )
    for stack, name in stacks.items():
        for layer in (0, 1):
            other = disturbed(
                net, rf"{stack}\.{layer}\..*(o_proj|c_proj|out_proj|dense|\.o)\.weight", tmp_path / "other"
            )
            status, output = verify(model, "--reference", other)
            assert status == 1
            assert f"DIFFER   {name}layer {layer} is the first" in output


def test_layers_that_run_only_for_the_positions_that_are_compared(verify, tmp_path):
    status, output = verify(tiny.save_folder(tiny.network("gemma4"), tmp_path), "--tokens", 400)
    assert status == 0, output


@pytest.mark.parametrize("save", [published.gpt_oss, published.qwen3_5, published.gemma4])
def test_folders_as_they_are_published(verify, tmp_path, save):
    save(tmp_path)
    status, output = verify(tmp_path)
    assert status == 0, output


@pytest.mark.parametrize(
    ("pattern", "words"), [("embed_tokens", "the embedding is the first"), ("lm_head", "the final norm and the head")]
)
def test_a_fault_outside_the_layers(verify, tiny_folder, tmp_path, pattern, words):
    status, output = verify(tiny_folder, "--reference", disturbed(tiny.network("qwen2"), pattern, tmp_path))
    assert status == 1
    assert words in output


def test_a_window_shows_only_in_a_text_that_outgrows_it(verify, tmp_path):
    model = tiny.save_folder(tiny.network("mistral", sliding_window=300), tmp_path / "model")
    other = tiny.save_folder(tiny.network("mistral", sliding_window=None), tmp_path / "other")
    assert verify(model, "--reference", other, "--tokens", 300)[0] == 0
    assert "layer 0 is the first" in verify(model, "--reference", other, "--tokens", 400)[1]
    assert verify(model, "--tokens", 400)[0] == 0


def test_another_tokenizer_and_another_template_are_told_apart(verify, tiny_folder, tmp_path):
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    (other / "chat_template.jinja").write_text(tiny.TEMPLATE.replace("assistant", "model"))
    assert differing(verify(tiny_folder, "--reference", other)[1]) == ["template"]
    model = json.loads((other / "tokenizer.json").read_text())["model"]
    tiny.edit_json(other / "tokenizer.json", model=model | {"merges": []})
    assert "tokens" in differing(verify(tiny_folder, "--reference", other)[1])


def test_a_tokenizer_that_tidies_spaces_agrees(verify, tmp_path):
    tiny.network("t5", vocab_size=32128, eos_token_id=1).save_pretrained(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(open_checkpoint("google-t5/t5-small", weights=False).path / name, tmp_path / name)
    status, output = verify(tmp_path)
    assert status == 0, output


def test_a_gguf_is_held_to_the_word_split_that_the_files_name(verify, tmp_path, monkeypatch):
    """Before a digit, SmolLM2's split keeps two line ends together. GPT-2's, which transformers takes, does not."""
    net, keys = tiny.network(), gguf.Keys.Tokenizer
    monkeypatch.setattr(tiny_gguf, "TOKENS", ["ĊĊ" if token == "th" else token for token in tiny.TOKENS])
    monkeypatch.setattr(gguf.GGUFWriter, "add_token_merges", lambda self, _: self.add_array(keys.MERGES, ["Ċ Ċ"]))
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda self, _: self.add_string(keys.PRE, "smollm"))
    model = tiny.save_gguf(net, tmp_path / "model.gguf")
    assert re.search("tokens +agree .* as the GGUF says", verify(model)[1])

    monkeypatch.undo()
    original = tiny.save_folder(net, tmp_path / "original")
    tiny.edit_json(original / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    stored = json.loads((original / "tokenizer.json").read_text())
    stored["model"]["vocab"]["ĊĊ"] = stored["model"]["vocab"].pop("th")
    tiny.edit_json(original / "tokenizer.json", model=stored["model"] | {"merges": [["Ċ", "Ċ"]]})
    assert differing(verify(model, "--reference", original)[1]) == ["tokens"]
    steps = [{"type": "Digits", "individual_digits": True}, stored["pre_tokenizer"]]
    tiny.edit_json(original / "tokenizer.json", pre_tokenizer={"type": "Sequence", "pretokenizers": steps})
    status, output = verify(model, "--reference", original)
    assert status == 0, output
    assert "as tokenizer.json says" in output


@pytest.mark.parametrize("options", [{"bias": "all"}, {"modules_to_save": ["h.1.attn"]}], ids=str)
def test_an_adapter_need_not_hold_the_masks_that_gpt2_was_published_with(verify, tmp_path, options):
    base = tiny.save_folder(net := tiny.network("gpt2"), tmp_path / "base")
    tiny.edit_tensors(base, {"transformer.h.1.attn.bias": torch.ones(1, 1, 8, 8).tril()})
    save_adapter(net, tmp_path / "adapter", base, target_modules=["c_fc"], **options)
    status, output = verify(tmp_path / "adapter")
    assert status == 0, output


def test_a_reference_of_another_shape(verify, tiny_folder, tmp_path):
    other = tiny.save_folder(tiny.network("qwen2", num_hidden_layers=3), tmp_path)
    status, output = verify(tiny_folder, "--reference", other)
    assert status == 1
    assert "3 layers" in output


def test_nan_never_agrees(verify, tiny_folder, tmp_path):
    model = shutil.copytree(tiny_folder, tmp_path / "model")
    tiny.edit_tensors(model, {"model.layers.1.input_layernorm.weight": torch.full([96], torch.nan)})
    output = verify(model)[1]
    assert differing(output) == ["log-probabilities", "layers"]
    assert "layer 1 is the first" in output


def test_overrides_reach_both_sides(verify, tiny_folder):
    overrides = ["--hf-overrides", '{"rope_theta": 50.0}']
    assert verify(tiny_folder, *overrides)[0] == 0
    assert verify(tiny_folder, *overrides, "--reference", tiny_folder)[0] == 1


@pytest.mark.parametrize("encoding", ["Q8_0", "Q4_K"])
def test_quantised_weights_get_room_for_rounding_but_not_for_a_fault(verify, tmp_path, encoding):
    net = tiny.network(**tiny.WIDE)
    model = tiny.save_gguf(net, tmp_path / "model.gguf", lambda name: encoding)
    output = verify(model)[1]
    assert not {"log-probabilities", "layers"} & set(differing(output)), output
    assert "layers " in output
    assert verify(model, "--reference", tiny.save_folder(net, tmp_path / "same"))[0] == 0
    other = disturbed(net, r"layers\.1\.mlp\.down_proj", tmp_path / "other", by=2)
    assert "layer 1 is the first" in verify(model, "--reference", other)[1]


def test_no_agreement_is_claimed_where_rounding_would_hide_any_fault(verify, tmp_path):
    net = tiny.network(**tiny.WIDE)
    model = tiny.save_gguf(net, tmp_path / "model.gguf", lambda name: "Q2_K")
    status, output = verify(model, "--reference", tiny.save_folder(net, tmp_path / "same"))
    assert (status, differing(output)) == (1, [])
    assert "unclear" in output


def test_an_adapter_is_compared_with_peft(verify, tmp_path):
    net = tiny.network(tie_word_embeddings=True)
    base = tiny.save_folder(net, tmp_path / "base")
    net.resize_token_embeddings(tiny.VOCAB_SIZE + 8, mean_resizing=False)
    save_adapter(net, tmp_path / "adapter", base, save_embedding_layers=True)
    assert verify(tmp_path / "adapter")[0] == 0
    save_adapter(tiny.network(tie_word_embeddings=True), tmp_path / "late", base, layers_to_transform=[1])
    assert "layer 1 is the first" in verify(tmp_path / "late", "--reference", base)[1]


def test_no_code_that_a_checkpoint_names_is_run(verify, tmp_path, monkeypatch):
    base, mark = tiny.save_folder(tiny.network(), tmp_path / "base"), tmp_path / "ran"
    (base / "planted.py").write_text(f"open({str(mark)!r}, 'w').close()\n")
    monkeypatch.syspath_prepend(base)
    classes = dict.fromkeys(["AutoConfig", "AutoModelForCausalLM"], "planted.Model")
    tiny.edit_json(base / "config.json", auto_map=classes)
    tiny.edit_json(base / "tokenizer_config.json", auto_map={"AutoTokenizer": ["planted.Tokenizer", None]})
    save_adapter(tiny.network(), tmp_path / "adapter", base)
    tiny.edit_json(tmp_path / "adapter/adapter_config.json", megatron_config={"a": 1}, megatron_core="planted")
    assert verify(tmp_path / "adapter", "--trust-remote-code")[0] == 0
    assert not mark.exists()


@pytest.mark.parametrize("norm", [None, torch.ones(5)], ids=["missing", "misshapen"])
def test_what_transformers_cannot_load_is_not_verified(verify, tiny_folder, tmp_path, norm):
    other = shutil.copytree(tiny_folder, tmp_path / "other")
    tiny.edit_tensors(other, {"model.norm.weight": norm})
    status, output = verify(tiny_folder, "--reference", other)
    assert status == 1
    assert "model.norm.weight" in output
    assert "--reference" in output


def test_a_text_longer_than_the_context_is_refused(verify, tiny_folder):
    assert "context is 1024" in verify(tiny_folder, "--tokens", 1025)[1]


def test_the_extra_is_named_when_it_is_not_installed(verify, tiny_folder, monkeypatch):
    monkeypatch.setattr("loadstone.cli.verify.find_spec", lambda name: None)
    assert "loadstone[verify]" in verify(tiny_folder)[1]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_the_torch_back_end_agrees_and_a_fault_still_shows(verify, tmp_path, dtype):
    net, flags = tiny.network("qwen2"), ("--backend", "torch", "--device", "cpu", "--dtype", dtype)
    model = tiny.save_folder(net, tmp_path / "model")
    assert verify(model, *flags)[0] == 0
    _, output = verify(disturbed(net, r"layers\.1\.mlp\.down", tmp_path / "faulty"), "--reference", model, *flags)
    assert "layer 1 is the first to depart" in output
    assert "the CPU would run the first layer" in verify(model, "--gpu-layers", 1, *flags)[1]
