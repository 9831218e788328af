import shutil

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import LLM
from loadstone.server.plain_text import cut_prompt
from loadstone.text.spans import token_spans
from tests import tiny

START = tiny.TOKENS.index("<|im_start|>")


@pytest.fixture(scope="module")
def engine(tiny_folder, tmp_path_factory):
    """Its tokenizer puts a token before a text, and one after."""
    folder = shutil.copytree(tiny_folder, tmp_path_factory.mktemp("framed") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<|im_start|> $A <|im_end|>", special_tokens=[("<|im_start|>", START), ("<|im_end|>", tiny.END)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    return LLM(folder, max_model_len=64, threads=1)._engine


@pytest.mark.parametrize(
    ("kept", "lasting", "expected"),
    [(20, "", "abcdef"), (8, "", "abcdef"), (4, "", "ef"), (5, "XY", "XYf"), (4, "WXYZ", "WX"), (20, "X", "Xabcdef")],
)
def test_a_cut_prompt_keeps_the_tokens_around_it(engine, kept, lasting, expected):
    assert cut_prompt(engine, "abcdef", kept, lasting).token_ids == engine.tokenizer.encode(expected)


@settings(max_examples=40)
@given(st.text(max_size=20))
def test_spans_count_bytes_and_cover_the_text(engine, text):
    first, *spans, last = token_spans(engine.tokenizer, text)
    assert [span.token_id for span in (first, *spans, last)] == engine.tokenizer.encode(text)
    assert first[1:] == last[1:] == (0, 0)
    assert "".join(text.encode()[start:end].decode() for start, end in sorted({span[1:] for span in spans})) == text
