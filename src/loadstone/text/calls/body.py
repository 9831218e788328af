"""What every way of writing a call's name and arguments has in common."""

import functools
import re
from collections.abc import Mapping
from typing import Any, Protocol

from loadstone.text.calls.rules import Rules
from loadstone.text.calls.tool import Tool
from loadstone.text.calls.values import MalformedError
from loadstone.text.scanner import Reading, Scanner

NAME = re.compile(r"[\w.:/-]*")
"""The characters of a function's name, in formats that do not quote it."""

_WORD = re.compile(r"<[^<>\s]+>|\[[A-Z_/]+\]|[^\s<\[]+|\S[^\s<\[]*")


class CallSink(Protocol):
    """Takes a call as it is read. The text that the scanner has taken by then counts as accounted for."""

    is_marked: bool
    """Whether a marker has said that this is a call."""

    def start(self, name: str) -> Tool:
        """Raises MalformedError if this cannot be a call."""

    def arguments(self, text: str) -> None: ...

    def end(self) -> None:
        """Raises MalformedError unless the arguments add up to a JSON object."""


class Body(Protocol):
    @property
    def markers(self) -> str:
        """Its fixed text, in which there may be tokens."""

    def read(self, scanner: Scanner, call: CallSink) -> Reading[None]: ...

    def write(self, name: str, arguments: Mapping[str, Any]) -> str: ...

    def rule(self, rules: Rules, tool: Tool) -> str:
        """An expression in Lark for a call of this tool."""


@functools.cache
def words_of(literal: str) -> tuple[str, ...]:
    """Models vary in the space that they put between these."""
    return tuple(_WORD.findall(literal))


def skips(scanner: Scanner, literal: str) -> Reading[bool]:
    """Takes as many of the literal's words as are there, and says whether that was all."""
    for word in words_of(literal):
        yield from scanner.space()
        if not (yield from scanner.takes(word)):
            return False
    return True


def expect(scanner: Scanner, literal: str) -> Reading[None]:
    if not (yield from skips(scanner, literal)):
        raise MalformedError


def bare_name(scanner: Scanner) -> Reading[str]:
    yield from scanner.space()
    return (yield from scanner.run(NAME))
