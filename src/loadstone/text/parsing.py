"""What the parsers of answers have in common: text goes in as it arrives, and parts come out."""

from abc import ABC, abstractmethod

from loadstone.text.calls.reading import Calling, CallReader
from loadstone.text.parts import Part, joined
from loadstone.text.scanner import Reading, Scanner


class Parser(ABC):
    def __init__(self, calling: Calling | None) -> None:
        self.has_thought = False
        self._scanner, self._parts = Scanner(), list[Part]()
        self._calls = CallReader(calling, self._scanner, self._emit) if calling else None
        self._reading = self._read()

    @property
    def made_calls(self) -> bool:
        return self._calls is not None and self._calls.made_calls

    def push(self, text: str, last: bool = False) -> list[Part]:
        self._scanner.feed(text, last)
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return joined(parts)

    @abstractmethod
    def _read(self) -> Reading[None]:
        """A generator, so nothing in it runs before the first `push`."""

    def _emit(self, part: Part) -> None:
        self._parts.append(part)
