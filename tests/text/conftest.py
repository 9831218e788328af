import io
import random

import pytest
import sentencepiece

from loadstone.text import load_tokenizer
from tests.text.samples import CHAT_MODEL, from_gguf, gguf_settings


@pytest.fixture(scope="session")
def smollm():
    return load_tokenizer(CHAT_MODEL)


@pytest.fixture(scope="session")
def smollm_reference():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(CHAT_MODEL)


@pytest.fixture(scope="session")
def pieces_reference():
    """A small SentencePiece model, trained with Llama 2's options."""
    words = ["the", "he", "then", "Hello", "other", "there", "hell", "lot", "12", "it's", "café", "end.", " ", "<s"]
    draw = random.Random(0)
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(" ".join(draw.choices(words, k=8)) for _ in range(300)),
        model_writer=model,
        model_type="bpe",
        vocab_size=320,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        num_threads=1,
        minloglevel=2,
    )
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


@pytest.fixture(scope="session")
def pieces_settings(pieces_reference):
    model, ids = pieces_reference, range(len(pieces_reference))
    return gguf_settings(
        model="llama",
        tokens=[model.id_to_piece(i) for i in ids],
        scores=[model.get_score(i) for i in ids],
        token_type=[
            2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1 for i in ids
        ],
        **dict.fromkeys(["pre", "merges", "bos_token_id", "eos_token_id"]),
    )


@pytest.fixture(scope="session")
def pieces(pieces_settings):
    return from_gguf(pieces_settings)


@pytest.fixture(scope="session")
def tiny():
    return from_gguf(gguf_settings())
