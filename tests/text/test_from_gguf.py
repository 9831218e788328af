import json
import subprocess
import sys

import gguf
import pytest
from hypothesis import given

from loadstone.errors import CheckpointError
from loadstone.text import end_token_ids, load_tokenizer, token_bytes
from loadstone.text.word_splits import WORD_SPLITS
from tests.text.calling import GEMMA4_TOKENS, HARMONY_TOKENS
from tests.text.samples import BYTE_MERGES, BYTE_TOKENS, CHATML, from_gguf, gguf_settings, quick, texts_of

KINDS = gguf_settings()["tokenizer.ggml.token_type"]


def with_tokens(extra: dict[str, int], **changes):
    return from_gguf(gguf_settings(tokens=[*BYTE_TOKENS, *extra], token_type=[*KINDS, *extra.values()], **changes))


@quick
@given(text=texts_of("then", "other", "   ", "café", "<s"))
def test_sentencepiece_agrees_with_the_library(pieces, pieces_reference, text):
    ids = pieces.encode(text)
    assert ids == pieces_reference.encode(text, add_bos=True)
    assert pieces.decode(ids, skip_special_tokens=True) == text


def test_sentencepiece_puts_a_space_after_a_control_token(pieces, pieces_reference):
    word = pieces_reference.encode("the")
    assert pieces.encode("the</s>the", add_special_tokens=False) == [*word, 2, *word]


def test_sentencepiece_without_a_space_prefix(pieces_settings):
    tokenizer = from_gguf(pieces_settings | {"tokenizer.ggml.add_space_prefix": False})
    assert token_bytes(tokenizer, tokenizer.encode("the")[1]).startswith(b"t")
    assert tokenizer.decode(tokenizer.encode(" the", add_special_tokens=False)) == " the"


def test_sentencepiece_with_neither_scores_nor_merges_is_refused(pieces_settings):
    with pytest.raises(CheckpointError, match="merges"):
        from_gguf(pieces_settings | {"tokenizer.ggml.scores": [-1000.0] * 320})


def test_sentencepiece_with_merges_in_place_of_scores(pieces_settings):
    changes = {"tokenizer.ggml.scores": [-1000.0] * 320, "tokenizer.ggml.merges": ["h e"]}
    tokenizer = from_gguf(pieces_settings | changes)
    assert tokenizer.convert_ids_to_tokens(tokenizer.encode("the")) == ["<s>", "▁", "t", "he"]


@quick
@given(text=texts_of("ﬁ", "Ａ", "\u00a0", "\x01", "\0", "①", "{", "[PAD32000]", "translate"))
def test_unigram_agrees_with_the_library(t5_gguf, t5_reference, text):
    ids = t5_gguf.encode(text)
    assert ids == t5_reference.encode(text, add_eos=True)
    if t5_reference.unk_id() not in ids:
        assert t5_gguf.decode([*ids, 32100], skip_special_tokens=True) == t5_reference.decode(ids)


def test_a_table_of_replacements_may_be_signed_but_not_damaged(t5_settings, t5_gguf):
    key = "tokenizer.ggml.precompiled_charsmap"
    signed = [byte - 256 * (byte > 127) for byte in t5_settings[key]]
    assert from_gguf(t5_settings | {key: signed}).encode("ﬁne") == t5_gguf.encode("fine")
    with pytest.raises(CheckpointError, match="SentencePiece vocabulary cannot be used"):
        from_gguf(t5_settings | {key: signed[:1000]})


@pytest.fixture(scope="module")
def smollm_as_gguf(smollm_reference):
    stored = json.loads(smollm_reference.backend_tokenizer.to_str())
    tokens = sorted(stored["model"]["vocab"], key=stored["model"]["vocab"].get)
    kinds = [3 if index < len(stored["added_tokens"]) else 1 for index in range(len(tokens))]
    merges = [" ".join(pair) for pair in stored["model"]["merges"]]
    return from_gguf(gguf_settings(pre="gpt-2", tokens=tokens, token_type=kinds, merges=merges))


@quick
@given(text=texts_of("<|im_end|>", "<|im_"))
def test_byte_level_agrees_with_transformers(smollm_as_gguf, smollm_reference, text):
    assert smollm_as_gguf.encode(text) == smollm_reference.encode(text)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("gpt-2", ["It", "'", "S", "Ġ12345", "!", "Ċ"]),
        ("smollm", ["It", "'", "S", "Ġ", *"12345", "!", "Ċ"]),
        ("qwen2", ["It", "'S", "Ġ", *"12345", "!Ċ"]),
        ("llama-bpe", ["It", "'S", "Ġ", "123", "45", "!Ċ"]),
        ("gpt-4o", ["It'S", "Ġ", "123", "45", "!Ċ"]),
        ("tekken", ["It", "'S", "Ġ", *"12345", "!Ċ"]),
    ],
)
def test_word_splits(name, words):
    assert [word for word, _ in WORD_SPLITS[name].pre_tokenizer().pre_tokenize_str("It'S 12345!\n")] == words


@pytest.mark.parametrize("name", ["tekken", "gpt-4o"])
def test_word_splits_that_go_by_letter_case(name):
    text = "getHTTPCode ŽlutýKůň e\u0301a.\n/x"
    spans = [span for _, span in WORD_SPLITS[name].pre_tokenizer().pre_tokenize_str(text)]
    assert [text[start:end] for start, end in spans] == ["get", "HTTPCode", " Žlutý", "Kůň", " e\u0301a", ".\n/", "x"]


@pytest.mark.parametrize(("name", "composed"), [("qwen2", True), ("qwen35", False), ("gpt-2", False)])
def test_accents_are_composed_where_the_publisher_does_so(name, composed):
    tokenizer = from_gguf(gguf_settings(pre=name))
    assert (tokenizer.encode("e\u0301") == tokenizer.encode("\u00e9")) == composed


def test_every_word_split_keeps_all_text():
    text = "  It's 12345 語🦙\r\n\n(é)  "
    for name in WORD_SPLITS:
        tokenizer = from_gguf(gguf_settings(pre=name))
        assert tokenizer.decode(tokenizer.encode(text), skip_special_tokens=True) == text, name


def test_llama_bpe_takes_known_words_whole_and_adds_bos(tiny):
    word = BYTE_TOKENS.index("Ġthe")
    assert from_gguf(gguf_settings(pre="llama-bpe")).encode(" the") == [1, word]
    assert from_gguf(gguf_settings(pre="llama-bpe", add_bos_token=False, add_eos_token=True)).encode(" the") == [
        word,
        0,
    ]
    assert len(tiny.encode(" the")) == 3


def test_padding_is_neither_written_nor_read():
    tokenizer = with_tokens({"[PAD262]": 5, "<tool>": 4, "[PAD264]": 4})
    assert tokenizer.decode([262, 263, 264, 265, 2**40, -1], skip_special_tokens=True) == "<tool>"
    assert max(tokenizer.encode("[PAD262][PAD264]")) < 262
    assert tokenizer.encode("<tool>") == [263]
    assert len(tokenizer) == 264


def test_end_tokens_come_from_ids_and_from_texts():
    tokenizer = with_tokens({"<|eot_id|>": 1, "<stop>": 3, "</s>": 1, "<other>": 3}, eom_token_id=263)
    assert end_token_ids(tokenizer) == {0, 2, 262, 263}
    assert tokenizer.encode("<|eot_id|>") == [262]


def test_gemmas_html_tag_is_text_and_not_an_end():
    tokenizer = with_tokens({"</s>": 4})
    assert end_token_ids(tokenizer) == {0, 2}
    assert tokenizer.decode([262], skip_special_tokens=True) == "</s>"


def test_harmony_goes_on_after_its_reasoning():
    assert end_token_ids(with_tokens({"<|end|>": 3})) == {0, 2, 262}
    assert end_token_ids(with_tokens({"<|end|>": 3, "<|return|>": 3, "<|call|>": 3})) == {0, 2, 263, 264}


def test_harmonys_end_of_a_message_is_no_end_even_if_the_file_names_it():
    tokenizer = with_tokens(dict.fromkeys(HARMONY_TOKENS, 4), eot_token_id=len(BYTE_TOKENS) + 4)
    ends = tokenizer.convert_ids_to_tokens(sorted(end_token_ids(tokenizer)))
    assert ends == ["<|endoftext|>", "<|im_end|>", "<|return|>", "<|call|>"]
    assert tokenizer.decode(tokenizer.encode("".join(HARMONY_TOKENS)), skip_special_tokens=True) == ""


def test_gemma4_joins_by_its_merges_and_always_has_a_start_token():
    pieces = ["▁", "a", "b", "\n", "ab", "▁a", "\n\n", "<0xC3>", "<0xA9>"]
    tokens = ["<pad>", "<eos>", "<bos>", "<unk>", *pieces, *GEMMA4_TOKENS]
    kinds, scores = [3] * 4 + [1] * 7 + [6] * 2 + [4] * len(GEMMA4_TOKENS), [-float(at) for at in range(len(tokens))]
    values = {"model": "gemma4", "pre": None, "merges": ["▁ a", "a b", "\n \n"], "add_bos_token": False}
    values |= {"tokens": tokens, "token_type": kinds, "scores": scores, "bos_token_id": 2, "eos_token_id": 1}
    tokenizer = from_gguf(gguf_settings(**values))
    ids = tokenizer.encode('ab ab\n\né<|"|>')
    assert tokenizer.convert_ids_to_tokens(ids) == ["<bos>", "ab", "▁a", "b", "\n\n", "<0xC3>", "<0xA9>", '<|"|>']
    assert tokenizer.decode(ids, skip_special_tokens=True) == "ab ab\n\né"
    assert tokenizer.convert_ids_to_tokens(sorted(end_token_ids(tokenizer))) == ["<eos>", "<turn|>", "<|tool_response>"]


@pytest.mark.parametrize(
    ("family", "name", "numbers", "composed"),
    [
        ("gptneox", None, 1, True),
        ("starcoder2", None, 2, False),
        ("qwen35", "qwen35", 2, True),
        ("glm4", "glm4", 1, False),
    ],
)
def test_the_splits_of_some_families(family, name, numbers, composed):
    tokenizer = from_gguf(gguf_settings(pre=name) | {"general.architecture": family})
    assert (len(tokenizer.encode("12")), tokenizer.encode("e\u0301") == tokenizer.encode("é")) == (numbers, composed)


def test_ordinary_text_that_is_named_as_the_start_token_stays_text(tiny):
    tokenizer = from_gguf(gguf_settings(bos_token_id=BYTE_TOKENS.index("h")))
    assert tokenizer.encode("he hit") == tiny.encode("he hit")
    assert tokenizer.decode(tiny.encode("he hit"), skip_special_tokens=True) == "he hit"
    assert with_tokens({"<start>": 1}, bos_token_id=262).encode("<start>") == [262]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model": "bert"}, "'bert'"),
        ({"model": "t5"}, "tokenizer.ggml.scores"),
        ({"model": None}, "tokenizer.ggml.model"),
        ({"pre": "novel"}, "'novel'"),
        ({"pre": None}, "tokenizer.ggml.pre"),
        ({"tokens": "abc"}, "tokenizer.ggml.tokens"),
        ({"tokens": [], "token_type": []}, "no tokens"),
        ({"tokens": [*BYTE_TOKENS[:-1], "he"]}, "two ids"),
        ({"tokens": [*BYTE_TOKENS[:-1], 7]}, "malformed"),
        ({"token_type": [1]}, "1 entries for 262 tokens"),
        ({"token_type": [9] * 262}, "malformed"),
        ({"merges": ["h x"]}, "hx"),
        ({"merges": ["he"]}, "malformed"),
        ({"merges": ["<|im_start|> <|im_end|>"]}, "not in its vocabulary"),
        ({"eos_token_id": 262}, "eos_token_id is 262"),
        ({"add_bos_token": True, "bos_token_id": None}, "bos_token_id"),
        ({"add_bos_token": "no"}, "add_bos_token"),
    ],
)
def test_bad_metadata_is_refused_without_a_panic(changes, words, capfd):
    with pytest.raises(CheckpointError, match=words) as refusal:
        from_gguf(gguf_settings(**changes))
    assert "--tokenizer" in str(refusal.value)
    assert "panicked" not in capfd.readouterr().err


def test_a_file_loads_with_its_template_and_without_jinja(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "vocabulary.gguf", "qwen2")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(BYTE_TOKENS)
    writer.add_token_types(KINDS)
    writer.add_token_merges(BYTE_MERGES)
    writer.add_eos_token_id(2)
    writer.add_chat_template([{"name": "default", "template": CHATML}, {"name": "tool_use", "template": "{{ 1 }}"}])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()

    tokenizer = load_tokenizer(tmp_path / "vocabulary.gguf")
    assert (tokenizer.chat_template, tokenizer.bos_token_id, tokenizer.eos_token_id) == (CHATML, None, 2)
    assert tokenizer.apply_chat_template([{"role": "user", "content": ""}], tools=[], tokenize=False) == "1"
    script = (
        "import sys, loadstone.text as t; t.load_tokenizer(sys.argv[1]).encode('a'); print('jinja2' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "vocabulary.gguf"], text=True) == "False\n"
