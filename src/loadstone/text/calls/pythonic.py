"""Calls that are written as in Python."""

import re
from collections.abc import Mapping
from typing import Any

from loadstone.text.calls.body import CallSink, bare_name, expect, skips
from loadstone.text.calls.rules import Rules
from loadstone.text.calls.tool import Tool
from loadstone.text.calls.values import MalformedError, json_text, literal_value, whole_value
from loadstone.text.scanner import Reading, Scanner

_KEY = re.compile(r"""[^=,()"'\n]*""")  # Schemas have keys that Python has not, such as $top and tags[].


class Pythonic:
    """paint(colour="red")"""

    markers = ""

    def read(self, scanner: Scanner, call: CallSink) -> Reading[None]:
        name = yield from bare_name(scanner)
        yield from expect(scanner, "(")
        key, separator = (yield from _next_key(scanner)), ""
        call.start(name)
        call.arguments("{")
        while key:
            value = literal_value((yield from whole_value(scanner)))
            call.arguments(f"{separator}{json_text(key)}: {json_text(value)}")
            yield from skips(scanner, ",")
            key, separator = (yield from _next_key(scanner)), ", "
        call.arguments("}")
        call.end()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        texts = (repr(value) if isinstance(value, bool | None) else json_text(value) for value in arguments.values())
        return f"{name}({', '.join(f'{key}={text}' for key, text in zip(arguments, texts, strict=True))})"

    def rule(self, rules: Rules, tool: Tool) -> str:
        items = [f"{rules.fixed(f'{key}=')} {rules.argument(tool, key)}" for key in tool.properties]
        return f'{rules.fixed(f"{tool.name}(")} {rules.in_order(tool, items, ", ")} ")"'


def _next_key(scanner: Scanner) -> Reading[str | None]:
    if (yield from skips(scanner, ")")):
        return None
    if not (key := (yield from scanner.run(_KEY)).strip()):
        raise MalformedError
    yield from expect(scanner, "=")
    return key
