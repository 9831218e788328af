"""A model's tokens as llguidance sees them, and sets of them as bit masks."""

from collections.abc import Callable, Iterable
from functools import cache

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from loadstone.text import Tokenizer, token_bytes
from loadstone.text.constrained import control_tokens

Mask = NDArray[np.uint32]
"""As `Draw.permitted`. One that is shared is never changed."""

_CONTROL_MARK = b"\xff"  # No UTF-8 text has this byte, so llguidance puts it before each control token.


def has(mask: Mask, token_id: int) -> bool:
    return bool(int(mask[token_id >> 5]) >> (token_id & 31) & 1)


class Lexicon:
    """Past the model's tokens, llguidance also gets one for each byte and one for the end.

    So a matcher can be asked about any text, and each request can have its own end tokens.
    """

    def __init__(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        self.words = -(-vocab_size // 32)
        self.spellings = [token_bytes(tokenizer, token_id) for token_id in range(vocab_size)]
        self.control = frozenset(token_id for token_id in control_tokens(tokenizer) if token_id < vocab_size)
        self.nothing = self.mask(())
        self.spaced = self.where(lambda data: data.startswith(b" "))
        self.lone_space = self.where(lambda data: data == b" ")
        self.not_control = ~self.mask(self.control)
        self.spelling_on = cache(self._spelling_on)
        self.overshooting = cache(self._overshooting)
        self.newlines = cache(self._newlines)

        self.end = 32 * self.words + 255
        # Both calls hold the GIL, so other threads get a turn between them.
        unsliced = LLTokenizer(TokenizerWrapper(_Listing(self)), slices=[])
        self.for_matchers = unsliced.with_slices(LLTokenizer.general_slices())

    def by_bytes(self, data: bytes) -> list[int]:
        return [32 * self.words + byte for byte in data]

    def mask(self, token_ids: Iterable[int]) -> Mask:
        bits = np.zeros(32 * self.words, np.uint8)
        bits[list(token_ids)] = 1
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def where(self, holds: Callable[[bytes], object]) -> Mask:
        return self.mask(token_id for token_id, data in enumerate(self.spellings) if data and holds(data))

    def _spelling_on(self, rest: bytes, after_blanks: bool = False) -> Mask:
        """The tokens that write the start of `rest`, or all of it and more."""

        def fits(data: bytes) -> object:
            data = data.lstrip() if after_blanks else data
            return data and (rest.startswith(data) or data.startswith(rest))

        return self.where(fits)

    def _overshooting(self, written: bytes, marker: bytes) -> Mask:
        """The tokens that finish `marker` after `written`, and go on with more than newlines."""
        last = marker[-1]
        return self.where(lambda data: last in data and (written + data).partition(marker)[2].strip(b"\n"))

    def _newlines(self, most: int) -> Mask:
        return self.where(lambda data: len(data) <= most and not data.strip(b"\n"))


class _Listing:
    """What TokenizerWrapper reads. Grammars never force a token, so any encoding will do."""

    bos_token_id = None

    def __init__(self, lexicon: Lexicon) -> None:
        # llguidance never permits an empty token, such as a row that pads the vocabulary.
        self.tokens = [b"" if _CONTROL_MARK in data else data for data in lexicon.spellings]
        self.tokens += [b""] * (32 * lexicon.words - len(self.tokens))
        self.tokens += [*(bytes([byte]) for byte in range(255)), b"<end of answer>"]
        self.special_token_ids = [*lexicon.control, lexicon.end]
        self.eos_token_id, self._encode = lexicon.end, lexicon.by_bytes

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)
