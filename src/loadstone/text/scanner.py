"""Reads text that arrives in pieces as if it were whole.

A reader is a generator that yields when it needs more text. What each step takes depends only on the text and not on
where it was cut, and nothing is read twice.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.ended = False
        self._text, self._at = "", 0
        self._taken: list[str] = []

    def feed(self, text: str, last: bool) -> None:
        self._text, self._at, self.ended = self._text[self._at :] + text, 0, last

    def taken(self) -> str:
        """All that has been taken since the last call."""
        text, self._taken = "".join(self._taken), []
        return text

    def take(self, count: int) -> str:
        text = self._text[self._at : self._at + count]
        self._at += len(text)
        self._taken.append(text)
        return text

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self._at == len(self._text) and not self.ended:
            yield
        return self._text[self._at : self._at + 1]

    def ahead(self, literal: str) -> Reading[str]:
        """As many characters as `literal` has, unless they differ from it sooner, or the text ends."""
        while True:
            text = self._text[self._at : self._at + len(literal)]
            if self.ended or text == literal or not literal.startswith(text):
                return text
            yield

    def takes(self, literal: str) -> Reading[bool]:
        found = (yield from self.ahead(literal)) == literal
        if found:
            self.take(len(literal))
        return found

    def run(self, characters: re.Pattern[str], sink: Sink | None = None) -> Reading[str]:
        """Takes a run of characters of one class. `sink` gets them as they come."""
        pieces = []
        while True:
            match = characters.match(self._text, self._at)
            pieces.append(self.take(len(match[0]) if match else 0))
            if sink and pieces[-1]:
                sink(pieces[-1])
            if self._at < len(self._text) or self.ended:
                return "".join(pieces)
            yield

    def space(self) -> Reading[str]:
        return self.run(_SPACE)

    def until(self, markers: tuple[str, ...], sink: Sink) -> Reading[str | None]:
        """Gives `sink` the text before the first of the markers, and returns that marker without taking it."""
        while True:
            match = _search_for(markers, self.ended).search(self._text, self._at)
            if text := self.take((match.start() if match else len(self._text)) - self._at):
                sink(text)
            if match and match[0] in markers:
                return match[0]
            if self.ended:
                return None
            yield


@functools.lru_cache(maxsize=256)
def _search_for(markers: tuple[str, ...], ended: bool) -> re.Pattern[str]:
    """Until the text has ended, this also finds the start of a marker at its end."""
    begun = [] if ended else [re.escape(each[:size]) + r"\Z" for each in markers for size in range(1, len(each))]
    return re.compile("|".join([*map(re.escape, markers), *begun]) or "(?!)")
