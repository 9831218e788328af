"""The public tokenizer, and what only the engine may ask of it."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.chat_forms import ChatForms
from loadstone.text.messages import Message, checked_messages
from loadstone.text.template import render_chat
from loadstone.text.tidy import SpaceTidier
from loadstone.text.vocabulary import Vocabulary, encoding_of

_MOST_COMPOSED = 4  # Unicode normalisation joins at most this many characters into one.
_SLICE_CHARS = 1 << 16
_PLAIN_IDS = "The result is a plain list of ids"
# transformers' other arguments, which would pass for template variables: the values that ask for nothing, and a fix.
_NOT_OFFERED: dict[str, tuple[tuple[Any, ...], str]] = {
    "padding": ((True, "longest", "do_not_pad"), f"{_PLAIN_IDS}, which you can pad."),
    "truncation": (("do_not_truncate",), f"{_PLAIN_IDS}, which you can slice."),
    "return_tensors": ((), f"{_PLAIN_IDS}, which you can convert."),
    "return_dict": ((), f"{_PLAIN_IDS}, so leave it out."),
    "return_assistant_tokens_mask": ((), "It is for training, so use transformers."),
    "tokenizer_kwargs": ((), "Leave it out."),
    "sanitize_control_tokens": ((), "LLM.chat keeps control-token text in user and tool messages as text."),
}


class Tokenizer:
    """A model's tokenizer and chat template, from `load_tokenizer`. Threads may share one."""

    def __init__(self, vocabulary: Vocabulary, chats: ChatForms) -> None:
        self._vocabulary = vocabulary
        self._chats = chats

    def __len__(self) -> int:
        return self._vocabulary.size

    @property
    def chat_template(self) -> str | None:
        """The model's own or the given one, and None where chats use a stand-in."""
        return self._chats.templates.get("default")

    @property
    def bos_token(self) -> str | None:
        return self._vocabulary.named_tokens.get("bos_token")

    @property
    def eos_token(self) -> str | None:
        return self._vocabulary.named_tokens.get("eos_token")

    @property
    def bos_token_id(self) -> int | None:
        return self._vocabulary.named_id("bos_token")

    @property
    def eos_token_id(self) -> int | None:
        return self._vocabulary.named_id("eos_token")

    @property
    def pad_token_id(self) -> int | None:
        return self._vocabulary.named_id("pad_token")

    def convert_tokens_to_ids(self, tokens: str | Iterable[str]) -> int | list[int | None] | None:
        """A token that the vocabulary lacks gets the unknown token's id, or None where there is no such token."""
        return self._id_of(tokens) if isinstance(tokens, str) else list(map(self._id_of, tokens))

    def convert_ids_to_tokens(
        self, ids: int | Iterable[int], skip_special_tokens: bool = False
    ) -> str | list[str | None] | None:
        """Tokens as the vocabulary spells them, such as "Ġthe". An id that has no token gives None."""
        vocabulary = self._vocabulary
        if _is_single(ids):
            return vocabulary.token_of(*_id_list(ids))
        kept = (each for each in _id_list(ids) if not (skip_special_tokens and vocabulary.is_special(each)))
        return list(map(vocabulary.token_of, kept))

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        """The ids of `text`. The text of a control token becomes that token."""
        vocabulary = self._vocabulary
        ids: list[int] = encoding_of(vocabulary.encoder, text).ids
        return vocabulary.with_special_ids(ids) if add_special_tokens else ids

    def decode(self, ids: int | Iterable[int], skip_special_tokens: bool = False) -> str:
        """The text of `ids`. An id that has no token gives nothing, and bytes that are not UTF-8 give U+FFFD."""
        data = b"".join(self._vocabulary.bytes_of(token_id, skip_special_tokens) for token_id in _id_list(ids))
        text = (data.removeprefix(b" ") if self._vocabulary.strips_first_space else data).decode(errors="replace")
        return SpaceTidier().tidied(text, final=True) if self._vocabulary.tidies_spaces else text

    def batch_decode(self, sequences: Iterable[Iterable[int]], skip_special_tokens: bool = False) -> list[str]:
        """One text for each sequence of ids."""
        rows = list(sequences)
        # Versions of transformers disagree on whether a flat list is one text or one for each id.
        if any(map(_is_single, rows)):
            raise RequestError("batch_decode takes a list of lists of ids. For a single list, use decode.")
        return [self.decode(row, skip_special_tokens) for row in rows]

    def apply_chat_template(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = False,
        continue_final_message: bool | str = False,
        tokenize: bool = True,
        **template_kwargs: Any,
    ) -> str | list[int]:
        """The prompt for a chat, as ids or as text. As in transformers, control tokens in messages are parsed."""
        for name, (harmless, fix) in _NOT_OFFERED.items():
            if (value := template_kwargs.pop(name, None)) and value not in harmless and tokenize:
                raise RequestError(f"apply_chat_template does not support {name}={value!r:.40}. {fix}", name)
        form = self._chats.chosen(chat_template, has_tools=tools is not None)
        prompt = render_chat(
            form.template,
            checked_messages(messages),
            tools=tools,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables={**self._vocabulary.named_tokens, **template_kwargs},
        )
        return form.framed(self.encode(prompt, add_special_tokens=False)) if tokenize else prompt

    def _id_of(self, token: str) -> int | None:
        token_id: int | None = self._vocabulary.encoder.token_to_id(token)
        return self._vocabulary.named_id("unk_token") if token_id is None else token_id


def _is_single(ids: object) -> bool:
    """An array without dimensions, such as the result of argmax, claims to be iterable."""
    return not isinstance(ids, Iterable) or getattr(ids, "ndim", 1) == 0


def _id_list(ids: Any) -> list[int]:
    try:
        return list(map(operator.index, [ids] if _is_single(ids) else ids))
    except TypeError:
        raise RequestError(
            f"Token ids must be a whole number or a flat list of them, but are {ids!r:.60}. "
            "For several lists, use batch_decode."
        ) from None


def end_token_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that end an answer, as far as the tokenizer knows."""
    return tokenizer._vocabulary.end_ids


def false_end_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The tokens that end no answer, even if the checkpoint lists them as ends."""
    return tokenizer._vocabulary.false_end_ids


def doubtful_end_ids(tokenizer: Tokenizer) -> frozenset[int]:
    """The end tokens that a model tuned for chats would have named itself."""
    return tokenizer._vocabulary.doubtful_end_ids


def template_origin(tokenizer: Tokenizer) -> str:
    """Where the chat template comes from, as a phrase such as "the model's own"."""
    return tokenizer._chats.origin


def uses_plain_transcript(tokenizer: Tokenizer) -> bool:
    return tokenizer._chats.is_plain


def token_bytes(tokenizer: Tokenizer, token_id: int) -> bytes:
    """A token's bytes inside running text: with its leading space, and perhaps only part of a character."""
    return tokenizer._vocabulary.bytes_of(token_id)


def longest_token_chars(tokenizer: Tokenizer) -> int:
    """The most characters that one token stands for, leaving aside those that the tokenizer throws away."""
    vocabulary = tokenizer._vocabulary
    return vocabulary.longest_token * (1 if vocabulary.encoder.normalizer is None else _MOST_COMPOSED)


def fewest_tokens(tokenizer: Tokenizer, text: str, enough: int) -> int:
    """A lower bound on the text's tokens, which reads no further once it reaches `enough`.

    Encoding takes some 300 bytes for each character, so a huge text is counted in slices. A cut changes only the
    tokens around it, and halving the count leaves ample room for that.
    """
    count = 0
    for end in range(_SLICE_CHARS, len(text) + 1, _SLICE_CHARS):
        count += len(encoding_of(tokenizer._vocabulary.encoder, text[end - _SLICE_CHARS : end])) // 2
        if count >= enough:
            break
    return count
