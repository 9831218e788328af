"""Where in a text its tokens stand, and which tokens stand for no text."""

import itertools
from typing import NamedTuple

from loadstone.text.tokenizer import Tokenizer
from loadstone.text.vocabulary import encoding_of


class Span(NamedTuple):
    """Offsets count bytes of UTF-8. Tokens that share a character each cover all of it."""

    token_id: int
    start: int
    end: int


def token_spans(tokenizer: Tokenizer, text: str) -> list[Span]:
    """The tokens of `Tokenizer.encode`. Those that it adds around the text have the span 0 to 0."""
    vocabulary = tokenizer._vocabulary
    encoding = encoding_of(vocabulary.encoder, text, with_offsets=True)
    byte_at = list(itertools.accumulate((len(char.encode()) for char in text), initial=0))
    inside = zip(encoding.ids, encoding.offsets, strict=True)
    return [
        *(Span(token_id, 0, 0) for token_id in vocabulary.leading_ids),
        *(Span(token_id, byte_at[start], byte_at[end]) for token_id, (start, end) in inside),
        *(Span(token_id, 0, 0) for token_id in vocabulary.trailing_ids),
    ]


def start_token_ids(tokenizer: Tokenizer) -> tuple[int, ...]:
    """Those that `Tokenizer.encode` puts before a text."""
    return tokenizer._vocabulary.leading_ids


def is_special_token(tokenizer: Tokenizer, token_id: int) -> bool:
    return tokenizer._vocabulary.is_special(token_id)


def token_spelling(tokenizer: Tokenizer, token_id: int) -> str:
    """As in the vocabulary, such as "Ġthe". An id that has no token gives nothing."""
    return tokenizer._vocabulary.token_of(token_id) or ""
