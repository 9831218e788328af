"""What every source of a tokenizer is read into."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import tokenizers

from loadstone.errors import RequestError
from loadstone.text.faults import reported_as


@dataclass(frozen=True)
class Vocabulary:
    """Text to ids, and ids to bytes. Its answers never change after loading, so threads can share it."""

    encoder: tokenizers.Tokenizer
    added: Mapping[int, tokenizers.AddedToken]
    """The tokens that are matched whole, before the text is split into words."""
    spelling: Callable[[str, bool], bytes]
    """The bytes of a token, given its text and whether it is an added one."""
    strips_first_space: bool
    """Whether encoding puts a space before the text, which decoding must take away."""
    size: int
    longest_token: int
    """In characters of the normalised text, or more."""
    leading_ids: tuple[int, ...]
    trailing_ids: tuple[int, ...]
    named_tokens: Mapping[str, str]
    """Such as bos_token. Chat templates see them as variables."""
    end_ids: frozenset[int]
    doubtful_end_ids: frozenset[int] = frozenset()
    """Those among the end ids that a model tuned for chats would have named itself."""
    false_end_ids: frozenset[int] = frozenset()
    """Tokens that end no answer, even if the checkpoint lists them as ends."""
    tidies_spaces: bool = False
    """Whether decoding takes out the spaces before punctuation and contractions."""
    _spelled: dict[int, bytes] = field(default_factory=dict, init=False, repr=False, compare=False)

    def with_special_ids(self, ids: list[int]) -> list[int]:
        return [*self.leading_ids, *ids, *self.trailing_ids]

    def named_id(self, name: str) -> int | None:
        return self.encoder.token_to_id(self.named_tokens[name]) if name in self.named_tokens else None

    def token_of(self, token_id: int) -> str | None:
        if token_id in self.added:
            return str(self.added[token_id].content)
        return self.encoder.id_to_token(token_id) if 0 <= token_id < self.size else None

    def is_special(self, token_id: int) -> bool:
        return token_id in self.added and self.added[token_id].special

    def bytes_of(self, token_id: int, skip_special: bool = False) -> bytes:
        if skip_special and token_id in self.added and self.is_special(token_id):
            return b""
        if (data := self._spelled.get(token_id)) is None:
            if (token := self.token_of(token_id)) is None:
                return b""
            data = self._spelled[token_id] = self.spelling(token, token_id in self.added)
        return data


def encoding_of(encoder: tokenizers.Tokenizer, text: str, *, with_offsets: bool = False) -> tokenizers.Encoding:
    if not isinstance(text, str):
        raise RequestError(f"The text to encode is of type {type(text).__name__}. Pass a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"The text holds a lone surrogate, U+{ord(text[error.start]):X}, which is half of a character. "
            "Send valid Unicode; the text was probably cut inside an emoji, or read in the wrong encoding."
        ) from None
    # The batch calls are the ones that release the GIL.
    encode = encoder.encode_batch if with_offsets else encoder.encode_batch_fast
    with reported_as(lambda error: RequestError(f"The tokenizer failed on this text ({error}). Change or shorten it.")):
        encoding: tokenizers.Encoding = encode([text], add_special_tokens=False)[0]
    return encoding
