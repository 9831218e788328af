import json
import os
from dataclasses import replace

import pytest
from hypothesis import given
from tokenizers import Tokenizer, processors

from loadstone.checkpoint import open_checkpoint
from loadstone.errors import CheckpointError
from loadstone.text import end_token_ids, load_tokenizer, tokenizer_of
from tests.text.reference import assert_agrees_with_transformers
from tests.text.samples import (
    BYTE_MERGES,
    BYTE_TOKENS,
    CHATML,
    byte_level_description,
    quick,
    texts_of,
    write_folder,
    write_json,
)

NEW_TOKEN = {"content": "<new>", "lstrip": True, "rstrip": True, "normalized": False, "special": False}
OPT = {
    "tokenizer_class": "GPT2Tokenizer",
    "add_bos_token": True,
    "bos_token": {"content": "<|im_end|>", "normalized": True, "__type": "AddedToken"},
}
ASK = [{"role": "user", "content": "Hi"}]


def write_merges(folder, family, **other_files):
    write_json(folder, vocab=byte_level_description()["model"]["vocab"], config={"model_type": family}, **other_files)
    (folder / "merges.txt").write_text("\n".join(["#version: 0.2", *BYTE_MERGES, ""]))
    return folder


def adding(description, template, **special_ids):
    tokenizer = Tokenizer.from_str(json.dumps(description))
    adder = processors.TemplateProcessing(single=template, special_tokens=list(special_ids.items()))
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), adder])
    return json.loads(tokenizer.to_str())


@quick
@given(text=texts_of("<|im_start|>", "<|im_end|>", "<|im_"))
def test_a_hub_model_agrees_with_transformers(smollm, smollm_reference, text):
    assert (ids := smollm.encode(text)) == smollm_reference.encode(text)
    for skip in (False, True):
        assert smollm.decode(ids, skip_special_tokens=skip) == smollm_reference.decode(ids, skip_special_tokens=skip)


def test_a_class_that_overrules_the_files_word_split_is_logged_and_can_be_left_out(tmp_path, caplog):
    caplog.set_level("INFO", "loadstone")
    published = open_checkpoint("HuggingFaceTB/SmolLM2-135M-Instruct", weights=False).path
    load_tokenizer("openai-community/gpt2")
    assert "tokenizer.json says otherwise" not in caplog.text
    load_tokenizer(published)
    assert "tokenizer.json says otherwise" in caplog.text

    (tmp_path / "tokenizer.json").symlink_to(published / "tokenizer.json")
    write_json(tmp_path, tokenizer_config={"tokenizer_class": "PreTrainedTokenizerFast"})
    text = "Add:\n\n1. ½ cup"
    assert (
        load_tokenizer(tmp_path).encode(text) == Tokenizer.from_file(str(published / "tokenizer.json")).encode(text).ids
    )


def test_a_hub_model_knows_its_end(smollm, smollm_reference):
    assert end_token_ids(smollm) == {smollm_reference.eos_token_id}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3_moe", "opt", "mistral"])
@pytest.mark.parametrize("name", [None, "PreTrainedTokenizerFast", "Qwen2Tokenizer", "GPT2Tokenizer", "LlamaTokenizer"])
def test_byte_level_classes(tmp_path, family, name):
    config = {"eos_token": "<|im_end|>", "add_bos_token": True, "additional_special_tokens": ["<extra>"]}
    config |= {"added_tokens_decoder": {"1": {"content": "<|im_start|>", "special": True}, "262": NEW_TOKEN}}
    config |= {"tokenizer_class": name} if name else {}
    assert_agrees_with_transformers(write_folder(tmp_path, tokenizer_config=config, config={"model_type": family}))


def test_llama_3_style(tmp_path):
    description = adding(byte_level_description(), "first $A last", first=1, last=0)
    description["model"]["ignore_merges"] = True
    description["truncation"] = {"max_length": 2, "strategy": "LongestFirst", "stride": 0}
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|endoftext|>"}
    special = {"eos_token": {"content": "<|im_end|>"}, "bos_token": "<|im_start|>"}
    assert_agrees_with_transformers(
        write_folder(tmp_path, description, tokenizer_config=config, special_tokens_map=special)
    )


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("opt", OPT),
        ("opt", OPT | {"add_prefix_space": True, "add_eos_token": True}),
        ("gpt2", {}),
        ("qwen3_moe", {"eos_token": "<|im_end|>"}),
    ],
)
def test_a_vocabulary_with_merges(tmp_path, family, config):
    write_merges(tmp_path, family, tokenizer_config=config, added_tokens={"<new>": 262, "<extra>": 263})
    (tmp_path / "special_tokens_map.json").write_text(json.dumps({"pad_token": "<extra>"}))
    assert_agrees_with_transformers(tmp_path)


def test_merges_as_an_editor_saves_them(tmp_path):
    ids = load_tokenizer(write_merges(tmp_path, "gpt2")).encode("he 12")
    (tmp_path / "merges.txt").write_bytes("#version: 0.2\r\nh e \r\n\r\n1 2".encode("utf-8-sig"))
    assert load_tokenizer(tmp_path).encode("he 12") == ids == [259, BYTE_TOKENS.index("Ġ"), 260]


@pytest.mark.parametrize("repository", ["openai-community/gpt2", "google-t5/t5-small", "google/flan-t5-small"])
@pytest.mark.parametrize("left_out", [None, "tokenizer.json"])
def test_published_tokenizers(tmp_path, repository, left_out):
    for path in open_checkpoint(repository, weights=False).path.iterdir():
        if path.name != left_out:
            (tmp_path / path.name).symlink_to(path)
    assert_agrees_with_transformers(tmp_path)


def test_the_template_can_lie_in_another_folder(tmp_path):
    (base := tmp_path / "base").mkdir()
    write_json(base, tokenizer_config={"chat_template": CHATML})
    checkpoint = replace(open_checkpoint(write_folder(tmp_path), weights=False), template_folder=base)
    assert tokenizer_of(checkpoint).chat_template == CHATML


def test_template_sources_in_order_of_priority(tmp_path):
    assert load_tokenizer(write_folder(tmp_path)).chat_template is None
    write_folder(tmp_path, chat_template={"chat_template": "{{ 1 }}"})
    assert load_tokenizer(tmp_path).chat_template == "{{ 1 }}"

    named = [{"name": name, "template": f"{{{{ '{name}' }}}}"} for name in ("default", "tool_use", "rag")]
    render = load_tokenizer(write_folder(tmp_path, tokenizer_config={"chat_template": named})).apply_chat_template
    choices = [{}, {"tools": [{}]}, {"chat_template": "rag"}]
    assert [render(ASK, tokenize=False, **choice) for choice in choices] == ["default", "tool_use", "rag"]

    (tmp_path / "chat_template.jinja").write_bytes(CHATML.replace("\n", "\r\n").encode("utf-8-sig"))
    assert load_tokenizer(tmp_path).chat_template == CHATML


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": None}, "no vocabulary"),
        ({"model": {"vocab": {"a": 0, "b": 1}, "merges": [["a", "b"]]}}, "'ab'"),
        ({"model": {"vocab": {"a": 0, "b": 0}, "merges": []}}, "one id"),
        ({"model": {"vocab": {"a": -1}, "merges": []}}, "malformed"),
        ({"pre_tokenizer": {"type": "Novel"}}, "malformed"),
        ({"decoder": {"type": "WordPiece"}}, "WordPiece"),
        ({"post_processor": {"type": "BertProcessing"}}, "BertProcessing"),
        ({"post_processor": adding(byte_level_description(), "x $A", x=999)["post_processor"]}, "adds an id"),
        ({"added_tokens": [{"id": 300, "content": "<far>"}]}, "'<far>' is listed with id 300"),
    ],
)
def test_a_bad_description_is_refused_without_a_panic(tmp_path, changes, words, capfd):
    with pytest.raises(CheckpointError, match=words):
        load_tokenizer(write_folder(tmp_path, byte_level_description() | changes))
    assert "panicked" not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("merges.txt", None, "not the merges.txt"),
        ("merges.txt", "h x", "'hx'"),
        ("vocab.json", "{}", "vocab.json holds no vocabulary"),
        ("vocab.json", None, "no tokenizer.json, tokenizer.model"),
        ("tokenizer_config.json", '{"tokenizer_class": "CLIPTokenizer"}', "'CLIPTokenizer' is not known"),
        ("added_tokens.json", '{"<far>": 300}', "'<far>' is listed with id 300"),
    ],
)
def test_a_bad_vocabulary_with_merges_is_refused(tmp_path, name, content, words):
    path = write_merges(tmp_path, "gpt2") / name
    path.unlink() if content is None else path.write_text(content)
    with pytest.raises(CheckpointError, match=words):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize("config", [{"add_prefix_space": "false"}, {"legacy": "no"}, {"split_special_tokens": True}])
def test_a_switch_that_would_be_misread_is_refused(tmp_path, config):
    with pytest.raises(CheckpointError, match=next(iter(config))):
        load_tokenizer(write_folder(tmp_path, tokenizer_config=config))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (CHATML.encode("utf-16"), "is not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1", "is a Git LFS pointer"),
        (b"", "is empty"),
        (None, "is not a regular file"),
    ],
)
def test_a_damaged_template_file_is_refused_by_name(tmp_path, content, words):
    path = write_folder(tmp_path) / "chat_template.jinja"
    if content is None:
        os.mkfifo(path)
    else:
        path.write_bytes(content)
    with pytest.raises(CheckpointError, match=f"chat_template.jinja {words}"):
        load_tokenizer(tmp_path)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *[(family, "Qwen2Tokenizer") for family in ("qwen3_5", "qwen3_5_moe", "qwen2_moe")],
        *[(family, "GPT2Tokenizer") for family in ("granite", "olmo2", "glm4", "starcoder2")],
        *[(family, None) for family in ("qwen3_5_text", "qwen2_moe", "starcoder2")],
        ("gpt_neox", "GPTNeoXTokenizer"),
    ],
)
def test_newer_families_split_words_as_in_transformers(tmp_path, family, name):
    from transformers import AutoTokenizer

    description = byte_level_description()
    description["model"]["vocab"]["xÌ"] = len(BYTE_TOKENS)  # A letter and the start of an accent.
    description["model"]["merges"].append(["x", "Ì"])
    if family != "gpt_neox":
        digits = {"type": "Digits", "individual_digits": True}
        description["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [digits, description["pre_tokenizer"]]}
    write_folder(tmp_path, description, config={"model_type": family}, tokenizer_config={"tokenizer_class": name})
    text = "12 x\u0301 the"
    assert load_tokenizer(tmp_path).encode(text) == AutoTokenizer.from_pretrained(tmp_path).encode(text)
