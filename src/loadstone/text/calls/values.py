"""Reads the values in a call, which are JSON or Python literals."""

import ast
import json
import re
from typing import Any, NoReturn

from loadstone.text.scanner import Reading, Scanner, Sink

_MOST_PYTHON_CHARS = 1 << 20  # Python's parser takes far more memory than the text.
_OUTSIDE_STRINGS = re.compile(r"""[^"'()\[\]{},<`]*""")
_INSIDE = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_CONTROLS = {code: json.dumps(chr(code))[1:-1] for code in range(32)}
_JSON_WORDS = {"true": True, "false": False, "null": None}


class MalformedError(Exception):
    """What the model wrote is not a call, or not all of one."""


def scan_value(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Takes one value, as far as its quotes and brackets go. Line breaks in strings come out escaped."""
    depth = 0
    while True:
        yield from scanner.run(_OUTSIDE_STRINGS, sink)
        char = yield from scanner.peek()
        # No value has < or ` outside a string, but the markers that end calls do.
        if char in ("", "<", "`") or (not depth and char in ",)]}"):
            if depth or not char:
                raise MalformedError
            return
        sink(scanner.take(1))
        depth += (char in "([{") - (char in ")]}")
        if char in _INSIDE:
            yield from _scan_string(scanner, char, sink)
        if not depth and (yield from _ends_value(scanner, char)):
            return


def whole_value(scanner: Scanner) -> Reading[str]:
    pieces: list[str] = []
    yield from scanner.space()
    yield from scan_value(scanner, pieces.append)
    return "".join(pieces)


def json_value(text: str) -> Any:
    try:
        return json.loads(text, parse_constant=_refuse)
    except (ValueError, RecursionError):
        raise MalformedError from None


def literal_value(text: str) -> Any:
    """JSON, or a Python literal that JSON can hold."""
    try:
        return json_value(json_text(json_value(text)))
    except (MalformedError, RecursionError):
        if len(text) > _MOST_PYTHON_CHARS:
            raise MalformedError from None
    try:
        return json_value(json_text(ast.literal_eval(_JsonWords().visit(ast.parse(text.strip(), mode="eval")))))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise MalformedError from None


def json_text(value: Any) -> str:
    """As chat templates write it."""
    return json.dumps(value, ensure_ascii=False)


def _scan_string(scanner: Scanner, quote: str, sink: Sink) -> Reading[None]:
    while True:
        yield from scanner.run(_INSIDE[quote], lambda text: sink(text.translate(_CONTROLS)))
        if not (char := (yield from scanner.peek())):
            raise MalformedError
        sink(scanner.take(1))
        if char == quote:
            return
        if (yield from scanner.peek()):
            sink(scanner.take(1))


def _ends_value(scanner: Scanner, last: str) -> Reading[bool]:
    """Python's triple quotes read as three strings in a row."""
    return last not in _INSIDE or (yield from scanner.peek()) != last


def _refuse(constant: str) -> NoReturn:
    raise ValueError(constant)


class _JsonWords(ast.NodeTransformer):
    def visit_Name(self, node: ast.Name) -> ast.AST:
        return ast.Constant(_JSON_WORDS[node.id]) if node.id in _JSON_WORDS else node
