"""Keeps the text of control tokens in untrusted messages from becoming those tokens.

A wedge is driven into each such text before the template runs. The encoder then finds no added token there, and its
first normalising step takes the wedge out, so the words around it are split and merged just as in plain text.
"""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import tokenizers
from tokenizers import AddedToken, models, normalizers, pre_tokenizers

from loadstone.errors import RequestError
from loadstone.text.messages import REASONING_KEYS, Message
from loadstone.text.spelling import SPACE_MARK
from loadstone.text.vocabulary import Vocabulary, encoding_of

# Digits come through every filter that a template may apply. The one 9 keeps the wedge from overlapping itself.
_WEDGE = "9273850164428071535806217340"
_TRUSTED_ROLES = ("system", "developer", "assistant")
# Templates compare these with their own text, so a wedge in one would hide the message.
_FIXED_NAMES = ("role", "content", "user", "tool")


def without_wedges(prompt: str) -> str:
    return prompt.replace(_WEDGE, "")


def _untrusted_part(message: Message, trusts_answers: bool) -> Message:
    """Reasoning and the arguments of a call often quote what a user or a tool has said."""
    if message["role"] not in _TRUSTED_ROLES:
        return message
    text = () if trusts_answers or message["role"] != "assistant" else ("content",)
    return {key: message[key] for key in ("tool_calls", *REASONING_KEYS, *text) if key in message}


def _looks_like_a_marker(text: str) -> bool:
    """An added word such as "message", or a sign such as "==", is in a template's code by chance."""
    kinds = {unicodedata.category(char)[0] for char in text if char not in ("_", SPACE_MARK)}
    return text.startswith("<|") or ("L" in kinds and not kinds.isdisjoint("PS"))


class ControlShield:
    def __init__(self, vocabulary: Vocabulary, template: str, trusts_answers: bool = True) -> None:
        self._vocabulary, self._trusts_answers = vocabulary, trusts_answers
        # Markers such as </tool_response> are often not flagged as special, but the template shows what they are.
        self._control = {
            token_id: token
            for token_id, token in vocabulary.added.items()
            if len(token.content.strip()) > 1
            and (token.special or (token.content in template and _looks_like_a_marker(token.content)))
        }
        self._texts = [token.content for token in self._control.values()]
        # Such a model holds the control tokens as pieces, and would find them even in text that normalises to them.
        self._model_finds_them = isinstance(vocabulary.encoder.model, models.Unigram)

    def shielded(self, messages: Sequence[Message], data: Any = None) -> tuple[list[Message], Any] | None:
        """The messages and other untrusted data with their wedges, or None if the usual encoder is safe for them."""
        if not self._control:
            return None
        wedger = _Wedger(self._texts, self._start)
        untrusted = [_untrusted_part(message, self._trusts_answers) for message in messages]
        try:
            parts, wedged_data = wedger.wedged([untrusted, data])
        except RecursionError:
            raise RequestError("A message is nested too deeply. Send its data as a string.", "messages") from None
        if not (wedger.count or self._model_finds_them or self._normalises_into_control([untrusted, data])):
            return None
        pairs = zip(messages, parts, strict=True)
        return [{**whole, **part} if whole["role"] in _TRUSTED_ROLES else part for whole, part in pairs], wedged_data

    def encode(self, wedged_prompt: str) -> tuple[str, list[int]]:
        """The prompt without its wedges, and its ids."""
        encoding = encoding_of(self._encoder, wedged_prompt, with_offsets=True)
        # The unknown token also stands for any character that the vocabulary lacks, such as T5's "<".
        control_ids = self._control.keys() - {self._vocabulary.named_id("unk_token")}
        # Some vocabularies spell a control token out of ordinary pieces, which no wedge can prevent.
        for token_id, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if token_id in control_ids and _WEDGE in wedged_prompt[start:end]:
                raise RequestError(
                    f"A message holds {self._control[token_id].content!r}, which this model can only read as a "
                    "control token. Remove it.",
                    "messages",
                )
        return without_wedges(wedged_prompt), encoding.ids

    def _normalises_into_control(self, untrusted: object) -> bool:
        """Whether a look-alike, in full-width letters say, would become a token that is matched after normalising."""
        normalizer = self._vocabulary.encoder.normalizer
        exposed = [token.content for token in self._control.values() if token.normalized]
        if normalizer is None or not exposed:
            return False
        written = json.dumps(untrusted, ensure_ascii=False, default=str, skipkeys=True)
        text = normalizer.normalize_str(written.encode(errors="replace").decode())
        return any(token in text or normalizer.normalize_str(token) in text for token in exposed)

    @cached_property
    def _start(self) -> re.Pattern[str]:
        """Takes up the first character of a control token only, so that tokens which overlap are all found."""
        rests: dict[str, list[str]] = {}
        for text in self._texts:
            rests.setdefault(text[0], []).append(re.escape(text[1:]))
        return re.compile("|".join(f"{re.escape(opener)}(?={'|'.join(each)})" for opener, each in rests.items()))

    @cached_property
    def _encoder(self) -> tokenizers.Tokenizer:
        """Shares the usual encoder's model, and matches every control token before the wedges come out."""
        usual = self._vocabulary.encoder
        encoder = tokenizers.Tokenizer(usual.model)
        own_steps = [] if usual.normalizer is None else [usual.normalizer]
        encoder.normalizer = normalizers.Sequence([normalizers.Replace(_WEDGE, ""), *own_steps])
        splits = [] if usual.pre_tokenizer is None else [usual.pre_tokenizer]
        if self._model_finds_them:
            splits.append(pre_tokenizers.Split(tokenizers.Regex(self._start.pattern), "merged_with_previous"))
        encoder.pre_tokenizer = pre_tokenizers.Sequence(splits)
        encoder.add_tokens(
            [
                AddedToken(t.content, single_word=t.single_word, lstrip=t.lstrip, rstrip=t.rstrip, normalized=False)
                if token_id in self._control
                else t
                for token_id, t in sorted(self._vocabulary.added.items())
            ]
        )
        return encoder


class _Wedger:
    def __init__(self, tokens: Sequence[str], start: re.Pattern[str]) -> None:
        self.count = 0
        self._tokens, self._start = tokens, start
        self._longest = max(map(len, tokens))
        self._openers = {token[0] for token in tokens}

    def wedged(self, value: Any) -> Any:
        if isinstance(value, str):
            text, count = self._start.subn(rf"\g<0>{_WEDGE}", self._with_end_wedged(value))
            self.count += count
            return text
        if isinstance(value, Mapping):
            return {
                self._wedged_name(key): self._wedged_name(item) if key == "role" else self.wedged(item)
                for key, item in value.items()
            }
        return [self.wedged(item) for item in value] if isinstance(value, list | tuple) else value

    def _wedged_name(self, name: Any) -> Any:
        """A key or a role that only ends like the start of a token, as "name" does for "end", is left as it is."""
        is_plain = isinstance(name, str) and name.isidentifier() and not self._start.search(name)
        return name if is_plain or name in _FIXED_NAMES else self.wedged(name)

    def _with_end_wedged(self, text: str) -> str:
        """A text that ends in the start of a token could be completed by what the template puts next."""
        body = text.rstrip()
        for at in reversed(range(max(0, len(body) - self._longest), len(body))):
            if body[at] in self._openers and any(token.startswith(body[at:]) for token in self._tokens):
                text = text[: at + 1] + _WEDGE + text[at + 1 :]
                self.count += 1
        return text
