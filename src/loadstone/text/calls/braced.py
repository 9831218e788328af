"""Gemma 4's calls: like JSON, but keys are bare, and a string stands unescaped between two of one marker."""

import re
from collections.abc import Mapping
from typing import Any

from loadstone.text.calls.body import CallSink, bare_name, expect, skips
from loadstone.text.calls.braced_rules import QUOTE, object_rule, written
from loadstone.text.calls.rules import Rules
from loadstone.text.calls.tool import Tool
from loadstone.text.calls.values import MalformedError, json_text, literal_value
from loadstone.text.scanner import Reading, Scanner, Sink

_KEY = re.compile(r"[^:,{}<\n]*")
_WORD = re.compile(r"[\w.+-]*")
_DEEPEST = 64


class Braced:
    """paint{colour:<|"|>red<|"|>,coats:2}"""

    markers = QUOTE

    def read(self, scanner: Scanner, call: CallSink) -> Reading[None]:
        name = yield from bare_name(scanner)
        yield from scanner.space()
        if (yield from scanner.peek()) != "{":
            raise MalformedError
        call.start(name)
        yield from _value(scanner, call.arguments, 0)
        call.end()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return name + written(arguments)

    def rule(self, rules: Rules, tool: Tool) -> str:
        return f"{rules.fixed(tool.name)} {object_rule(rules, tool)}"


def _value(scanner: Scanner, sink: Sink, depth: int) -> Reading[None]:
    """Gives `sink` the value as JSON."""
    yield from scanner.space()
    if depth > _DEEPEST:
        raise MalformedError
    if (yield from scanner.takes(QUOTE)):
        yield from _string(scanner, sink)
    elif (opener := (yield from scanner.peek())) in ("{", "["):
        sink(scanner.take(1))
        yield from _members(scanner, sink, depth + 1, "}" if opener == "{" else "]")
    else:
        word = yield from scanner.run(_WORD)
        if not (yield from scanner.peek()):  # It may have been cut short.
            raise MalformedError
        sink(json_text(literal_value(word)))


def _members(scanner: Scanner, sink: Sink, depth: int, closer: str) -> Reading[None]:
    separator = ""
    while not (yield from skips(scanner, closer)):
        if separator:
            yield from expect(scanner, ",")
        key = f"{json_text((yield from _key(scanner)))}: " if closer == "}" else ""
        sink(separator + key)
        yield from _value(scanner, sink, depth)
        separator = ", "
    sink(closer)


def _key(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    if (yield from skips(scanner, QUOTE)):
        yield from _rest_of_string(scanner, pieces.append)
    else:
        pieces.append((yield from scanner.run(_KEY)).strip())
    yield from expect(scanner, ":")
    return "".join(pieces)


def _string(scanner: Scanner, sink: Sink) -> Reading[None]:
    sink('"')
    yield from _rest_of_string(scanner, lambda text: sink(json_text(text)[1:-1]))
    sink('"')


def _rest_of_string(scanner: Scanner, sink: Sink) -> Reading[None]:
    if (yield from scanner.until((QUOTE,), sink)) is None:
        raise MalformedError
    scanner.take(len(QUOTE))
