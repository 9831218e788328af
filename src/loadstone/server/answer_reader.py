"""Reads one answer to a chat: its parts, how it ended, and how many of its tokens were reasoning."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

from loadstone.engine.outputs import CompletionOutput
from loadstone.text import Reasoning, Tokenizer, token_bytes
from loadstone.text.answer import AnswerParser
from loadstone.text.harmony.channels import Channels
from loadstone.text.harmony.reading import HarmonyParser
from loadstone.text.parsing import Parser
from loadstone.text.parts import Part


class AnswerReader(ABC):
    def __init__(self, parser: Parser) -> None:
        self.finish_reason: Literal["stop", "length", "tool_calls"] | None = None
        """It is tool_calls only if every call is whole."""
        self._parser = parser

    @property
    def reasoning_tokens(self) -> int:
        """With those of the markers."""
        return self._tokens_before_answer() if self._parser.has_thought else 0

    def push(self, answer: CompletionOutput) -> list[Part]:
        """Takes a token's news, or a whole answer."""
        self._count(answer.token_ids)
        parts = self._parser.push(answer.text, last=answer.finished())
        is_calling = answer.finish_reason == "stop" and self._parser.made_calls
        self.finish_reason = "tool_calls" if is_calling else answer.finish_reason
        return parts

    @abstractmethod
    def _count(self, token_ids: Sequence[int]) -> None: ...

    @abstractmethod
    def _tokens_before_answer(self) -> int: ...


class MarkerReader(AnswerReader):
    def __init__(self, parser: AnswerParser, reasoning: Reasoning | None, tokenizer: Tokenizer) -> None:
        super().__init__(parser)
        self._tokenizer, self._awaited = tokenizer, reasoning.end.encode() if reasoning else None
        self._tail, self._tokens_until_end = b"", 0

    def _count(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            if self._awaited is None:
                break
            self._tokens_until_end += 1
            self._tail = self._tail[-len(self._awaited) :] + token_bytes(self._tokenizer, token_id)
            self._awaited = None if self._awaited in self._tail else self._awaited

    def _tokens_before_answer(self) -> int:
        return self._tokens_until_end


class ChannelReader(AnswerReader):
    def __init__(self, parser: HarmonyParser, channels: Channels) -> None:
        super().__init__(parser)
        self._harmony, self._signs = parser, channels.signs
        self._tokens, self._tokens_with_signs = 0, [0]
        """For each number of signs, how many tokens it took to write them."""

    def _count(self, token_ids: Sequence[int]) -> None:
        for token_id in token_ids:
            self._tokens += 1
            if token_id in self._signs:
                self._tokens_with_signs.append(self._tokens)

    def _tokens_before_answer(self) -> int:
        signs = self._harmony.signs_before_answer
        return self._tokens if signs is None else self._tokens_with_signs[signs]
