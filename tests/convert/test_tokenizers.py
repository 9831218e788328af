"""Tokenizers and chat templates, on their way to GGUF and back."""

import json
import shutil

import gguf
import pytest
import sentencepiece
import transformers
from huggingface_hub import snapshot_download
from tokenizers import Regex, Tokenizer, normalizers, pre_tokenizers

from loadstone import CheckpointError, load_tokenizer
from loadstone.text.word_splits import WORD_SPLITS
from tests import tiny
from tests.convert.cases import converted
from tests.text.samples import T5_MODEL, trained_pieces, write_json

TEXTS = ["Hello there, other 12345 café 語🦙 it's.", "then  he\nend.\tlot   hell", "I'LL pay $1,000 (really!)"]


def model_for(folder, rows):
    sizes = {"hidden_size": 12, "intermediate_size": 8, "num_hidden_layers": 1}
    tiny.network(vocab_size=rows, eos_token_id=None, **sizes).save_pretrained(folder)
    return folder


def key_of(path, name):
    return gguf.GGUFReader(path).fields[f"tokenizer.ggml.{name}"].contents()


def assert_survives(model, tokenizer, tmp_path):
    theirs = transformers.AutoTokenizer.from_pretrained(tokenizer)
    path = converted(model, tmp_path / "model.gguf", tokenizer=tokenizer)
    back = transformers.AutoTokenizer.from_pretrained(converted(path, tmp_path / "back"))
    for ours in (load_tokenizer(path), back):
        assert (ours.bos_token, ours.eos_token) == (theirs.bos_token, theirs.eos_token)
        assert theirs.chat_template in (None, ours.chat_template)
        for text in TEXTS:
            assert ours.encode(text) == (ids := theirs.encode(text))
            assert ours.decode(ids, skip_special_tokens=True) == theirs.decode(ids, skip_special_tokens=True)
    return path


def test_unigram(tmp_path):
    files = snapshot_download(T5_MODEL, allow_patterns=["config.json", "tokenizer*.json", "special_tokens_map.json"])
    assert_survives(model_for(tmp_path / "model", 32128), files, tmp_path)


def test_byte_pairs(tmp_path, folder):
    assert_survives(folder, folder, tmp_path)


@pytest.mark.parametrize("as_json", [False, True], ids=["tokenizer.model", "tokenizer.json"])
def test_sentencepiece(tmp_path, as_json):
    folder = write_json(model_for(tmp_path / "model", 330), tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
    (folder / "tokenizer.model").write_bytes(trained_pieces())
    if as_json:
        transformers.AutoTokenizer.from_pretrained(folder, add_bos_token=True).save_pretrained(folder)
        (folder / "tokenizer.model").unlink()
    path = assert_survives(folder, folder, tmp_path)
    pieces = sentencepiece.SentencePieceProcessor(model_proto=trained_pieces())
    assert key_of(path, "model") == "llama"
    assert key_of(path, "token_type") == [2, 3, 3, *[6] * 256, *[1] * (len(pieces) - 259), *[5] * (330 - len(pieces))]


def test_gemma_4_keeps_its_merges(tmp_path):
    pieces = write_json(model_for(tmp_path / "pieces", 330), tokenizer_config={"tokenizer_class": "LlamaTokenizer"})
    (pieces / "tokenizer.model").write_bytes(trained_pieces())
    model = json.loads(transformers.AutoTokenizer.from_pretrained(pieces).backend_tokenizer.to_str())["model"]
    roles = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>", "mask_token": "</s>", "add_bos_token": True}
    tokenizer = transformers.GemmaTokenizer(model["vocab"], list(map(tuple, model["merges"])), **roles)
    tiny.network("gemma4_text", vocab_size=330, vocab_size_per_layer_input=330, eos_token_id=None).save_pretrained(
        folder := tmp_path / "model"
    )
    tokenizer.save_pretrained(folder)
    assert key_of(assert_survives(folder, folder, tmp_path), "model") == "gemma4"


def with_steps(folder, **steps):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, step in steps.items():
        setattr(tokenizer, name, step)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture
def folder(tmp_path):
    return tiny.save_folder(tiny.network(), tmp_path / "model")


@pytest.mark.parametrize("name", ["gpt-2", "smollm", "llama-bpe", "dbrx", "qwen2", "tekken", "gpt-4o", "deepseek-v3"])
def test_the_word_split_is_named(tmp_path, folder, name):
    with_steps(folder, pre_tokenizer=WORD_SPLITS[name].pre_tokenizer())
    description = json.loads((folder / "tokenizer.json").read_text())
    description["model"]["ignore_merges"] = WORD_SPLITS[name].ignore_merges
    write_json(folder, tokenizer=description)
    assert key_of(converted(folder, tmp_path / "model.gguf"), "pre") == name


BY_LETTER = [pre_tokenizers.Split(Regex("."), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]


@pytest.mark.parametrize(
    ("steps", "named"),
    [
        ({"pre_tokenizer": pre_tokenizers.Sequence(BY_LETTER)}, "tokenizer.ggml.pre"),
        ({"normalizer": normalizers.Lowercase()}, "would get other tokens"),
    ],
)
def test_a_tokenizer_that_gguf_cannot_describe_is_refused(tmp_path, folder, steps, named):
    with pytest.raises(CheckpointError, match=named):
        converted(with_steps(folder, **steps), tmp_path / "model.gguf")
    assert load_tokenizer(converted(folder, tmp_path / "new")).encode("The") == load_tokenizer(folder).encode("The")


def test_files_saved_on_windows_are_made_readable_for_transformers(tmp_path, folder):
    for path in folder.glob("*.json"):
        path.write_text(path.read_text("utf-8"), "utf-8-sig", newline="\r\n")
    theirs = transformers.AutoTokenizer.from_pretrained(converted(folder, tmp_path / "new"))
    assert theirs.encode(TEXTS[0]) == load_tokenizer(folder).encode(TEXTS[0])


def test_another_familys_tokenizer_keeps_its_class_and_ends_answers(tmp_path, folder):
    """As GPT-2's files do, these leave the class and the special tokens to config.json's model_type."""
    write_json(folder, config={"model_type": "gpt2"})
    (folder / "tokenizer_config.json").write_text("{}")
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    out = converted(model_for(tmp_path / "llama", 300), tmp_path / "new", tokenizer=folder)
    ours = transformers.AutoTokenizer.from_pretrained(out)
    assert (type(ours), ours.special_tokens_map) == (type(theirs), theirs.special_tokens_map)
    assert transformers.GenerationConfig.from_pretrained(out).eos_token_id == [theirs.eos_token_id]


def test_a_tokenizer_does_not_ask_for_code_that_is_left_behind(tmp_path, folder):
    expected = transformers.AutoTokenizer.from_pretrained(folder).encode(TEXTS[0])
    own = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    tiny.edit_json(folder / "tokenizer_config.json", **own)
    theirs = transformers.AutoTokenizer.from_pretrained(converted(folder, tmp_path / "new"), trust_remote_code=False)
    assert theirs.encode(TEXTS[0]) == expected


def test_named_templates_carry_over_and_a_stand_in_does_not(tmp_path, folder):
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text("{{ messages }}é", encoding="utf-8")
    back = converted(converted(folder, tmp_path / "model.gguf"), tmp_path / "back")
    templates = transformers.AutoTokenizer.from_pretrained(back).chat_template
    assert templates == {"default": tiny.TEMPLATE, "tool_use": "{{ messages }}é"}
    shutil.rmtree(folder / "additional_chat_templates")
    (folder / "chat_template.jinja").unlink()
    assert "tokenizer.chat_template" not in gguf.GGUFReader(converted(folder, tmp_path / "plain.gguf")).fields


def test_a_template_cannot_name_a_file_elsewhere(tmp_path, folder):
    path = converted(folder, tmp_path / "model.gguf")
    with pytest.raises(CheckpointError, match="name that no file can have"):
        converted(path, tmp_path / "back", hf_overrides={"tokenizer.chat_template.../../x": "{{ messages }}"})


def test_a_gguf_with_fewer_tokens_than_rows_is_padded(tmp_path, folder):
    path = converted(folder, tmp_path / "model.gguf")
    short = {f"tokenizer.ggml.{name}": key_of(path, name)[:260] for name in ("tokens", "token_type")}
    assert key_of(converted(path, tmp_path / "new.gguf", hf_overrides=short), "tokens") == key_of(path, "tokens")
