"""Reads the calls in an answer. Text that turns out not to be a call goes back to the answer as it was written."""

import secrets
import string
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from loadstone.text.calls.body import expect, skips, words_of
from loadstone.text.calls.formats import CallFormat
from loadstone.text.calls.tool import Tool
from loadstone.text.calls.values import MalformedError, json_value
from loadstone.text.parts import CallArguments, CallStart, Part
from loadstone.text.scanner import Reading, Scanner

SHORT_ID_CHARS = 9
_ID_CHARS = 24


@dataclass(frozen=True)
class Calling:
    """The calls that an answer may have."""

    format: CallFormat
    tools: Mapping[str, Tool]
    parallel: bool = True
    """If not, calls after the first are left out."""
    only_first: bool = False
    """Whether an answer that does not begin with a call has none."""


class CallReader:
    def __init__(self, calling: Calling, scanner: Scanner, emit: Callable[[Part], None]) -> None:
        self.started = self.completed = 0
        self._calling, self._format, self._scanner, self._emit = calling, calling.format, scanner, emit
        self.is_marked = self._is_wanted = True
        self._arguments: list[str] = []

    @property
    def made_calls(self) -> bool:
        """Whether there are calls, all of them whole."""
        return 0 < self.started == self.completed

    def read(self) -> Reading[str]:
        """Reads the calls that stand here in a row, and returns the text that it took beyond them."""
        scanner, format = self._scanner, self._format
        self.is_marked = not format.is_bare or bool(format.lead and (yield from scanner.takes(format.lead)))
        try:
            yield from expect(scanner, format.begin)
            while True:
                yield from expect(scanner, format.open)
                yield from format.body.read(scanner, self)
                yield from self._pass(format.close)
                if (format.end and (yield from self._pass(format.end))) or not (yield from self._has_more()):
                    yield from self._pass(format.trail)
                    return ""
                yield from skips(scanner, format.between)
        except MalformedError:
            return scanner.taken()

    def start(self, name: str) -> Tool:
        tools = self._calling.tools
        # A client can tell the model that a tool does not exist. But without a marker, this may be any JSON.
        if not name or not (self.is_marked or name in tools):
            raise MalformedError
        self._is_wanted, self._arguments = self._calling.parallel or not self.started, []
        if self._is_wanted:
            self._emit(CallStart(self.started, self._new_id(), name))
            self.started += 1
        self._scanner.taken()
        return tools.get(name) or Tool(name, {})

    def arguments(self, text: str) -> None:
        self._arguments.append(text)
        if self._is_wanted:
            self._emit(CallArguments(self.started - 1, text))
        self._scanner.taken()

    def end(self) -> None:
        json_value("".join(self._arguments))
        self.completed += self._is_wanted

    def _has_more(self) -> Reading[bool]:
        yield from self._scanner.space()
        if self._format.trail and (yield from self._scanner.ahead(self._format.trail)) == self._format.trail:
            return False
        return bool((yield from self._scanner.peek()))

    def _pass(self, closer: str) -> Reading[bool]:
        """A whole call stands even if what should close it is missing, or is cut short by the end of the answer."""
        scanner = self._scanner
        for count, word in enumerate(words_of(closer)):
            yield from scanner.space()
            if not word.startswith(ahead := (yield from scanner.ahead(word))):
                scanner.taken()
                return count > 0
            scanner.take(len(ahead))
        scanner.taken()
        return True

    def _new_id(self) -> str:
        prefix, length = ("", SHORT_ID_CHARS) if self._format.short_ids else ("call_", _ID_CHARS)
        return prefix + "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(length))
