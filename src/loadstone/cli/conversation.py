"""Turns each message into a prompt, with as much of what came before as the context has room for."""

import bisect
import math
from dataclasses import dataclass
from typing import Protocol

from loadstone.cli.console import note
from loadstone.engine.requests import ContextOverflowError, Prompt, RequestMaker

# Dropping a turn changes the prompt's start, so all of it is read again. Dropping a little extra makes that rare.
_FULLNESS_AFTER_DROPPING = 0.75


class Prompter(Protocol):
    def prompt_for(self, message: str) -> Prompt: ...

    def remember(self, message: str, answer: str) -> None: ...

    def clear(self) -> None: ...


@dataclass(frozen=True)
class PlainContinuation:
    """Each text stands alone."""

    requests: RequestMaker

    def prompt_for(self, message: str) -> Prompt:
        return self.requests.text_prompt(message)

    def remember(self, message: str, answer: str) -> None:
        """There are no turns to keep."""

    def clear(self) -> None:
        """There are no turns to forget."""


class Conversation:
    def __init__(self, requests: RequestMaker, context: int, system: str | None, max_tokens: int | None) -> None:
        self._requests, self._context = requests, context
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[tuple[str, str]] = []
        answer_room = min(max_tokens or context // 4, context // 2)
        self._longest_prompt = context - answer_room

    def prompt_for(self, message: str) -> Prompt:
        """A message that does not fit even alone raises ContextOverflowError, and costs no turns."""
        prompt = self._prompt(message, dropped=len(self._turns))
        if not self._turns:
            return prompt
        if self._length(message, dropped=0) > self._longest_prompt:
            self._make_room_for(message)
        return self._prompt(message, dropped=0)

    def remember(self, message: str, answer: str) -> None:
        self._turns.append((message, answer))

    def clear(self) -> None:
        self._turns.clear()

    def _make_room_for(self, message: str) -> None:
        goal = self._longest_prompt * _FULLNESS_AFTER_DROPPING
        count = bisect.bisect_left(range(len(self._turns)), True, key=lambda n: self._length(message, n) <= goal)
        del self._turns[:count]
        turns = "turn" if count == 1 else f"{count} turns"
        note(f"Dropped the oldest {turns} to leave room for the answer in the context of {self._context} tokens.")

    def _length(self, message: str, dropped: int) -> float:
        try:
            return len(self._prompt(message, dropped).token_ids)
        except ContextOverflowError:
            return math.inf

    def _prompt(self, message: str, dropped: int) -> Prompt:
        messages = list(self._opening)
        for asked, answered in self._turns[dropped:]:
            messages += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
        return self._requests.chat_prompt([*messages, {"role": "user", "content": message}])
