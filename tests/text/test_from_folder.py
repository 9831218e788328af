import json
import os

import pytest
from hypothesis import given
from tokenizers import Tokenizer, decoders, processors
from transformers import AutoTokenizer

from loadstone.errors import CheckpointError
from loadstone.text import end_token_ids, load_tokenizer
from tests.text.samples import CHATML, byte_level_description, quick, texts_of, write_folder

TEXTS = ["", " the", "Hello  12 the\n", "e\u0301語🦙", "<s>the</s> he<|im_end|> <new> the<extra>", "<|endoftext|>"]
NEW_TOKEN = {"content": "<new>", "lstrip": True, "rstrip": True, "normalized": False, "special": False}
ASK = [{"role": "user", "content": "Hi"}]


def assert_agrees_with_transformers(folder):
    ours, theirs = load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)
    assert len(ours) == len(theirs)
    for name in ("bos_token", "eos_token", "bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(ours, name) == getattr(theirs, name), name
    every_id = list(range(len(ours) + 1))
    tokens = ours.convert_ids_to_tokens(every_id)
    assert tokens == theirs.convert_ids_to_tokens(every_id)
    tokens[-1] = "no such token"
    assert ours.convert_tokens_to_ids(tokens) == theirs.convert_tokens_to_ids(tokens)
    for text in TEXTS:
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False), text
        assert (ids := ours.encode(text)) == theirs.encode(text), text
        for skip in (False, True):
            assert ours.decode(ids, skip_special_tokens=skip) == theirs.decode(ids, skip_special_tokens=skip)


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


def test_a_hub_model_knows_its_end(smollm, smollm_reference):
    assert end_token_ids(smollm) == {smollm_reference.eos_token_id}


@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3"])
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
    "config",
    [
        {"tokenizer_class": "LlamaTokenizer"},
        {"tokenizer_class": "LlamaTokenizerFast", "legacy": True},
        {"tokenizer_class": "LlamaTokenizer", "add_prefix_space": False},
        {"tokenizer_class": "PreTrainedTokenizerFast"},
    ],
)
def test_llama_2_style(tmp_path, pieces, config):
    tokenizer = Tokenizer.from_str(pieces._vocabulary.encoder.to_str())
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    description = json.loads(tokenizer.to_str())
    assert_agrees_with_transformers(
        write_folder(tmp_path, description, tokenizer_config=config, config={"model_type": "llama"})
    )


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


@pytest.mark.parametrize("name", ["tokenizer.model", "vocab.json"])
def test_other_sources_are_refused_by_name(tmp_path, name):
    (tmp_path / name).write_text("{}")
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(CheckpointError, match=rf"(?s){name}.*--tokenizer"):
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
