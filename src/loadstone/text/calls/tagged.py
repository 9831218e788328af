"""Calls with a tag round each argument. Strings have no quotes there, so the schema says what type a value has."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.text.calls.body import CallSink, bare_name, expect, skips, words_of
from loadstone.text.calls.rules import Rules
from loadstone.text.calls.tool import Tool, type_name
from loadstone.text.calls.unquoted import unquoted, unquoted_rule
from loadstone.text.calls.values import MalformedError, json_text, literal_value
from loadstone.text.scanner import Reading, Scanner, Sink


@dataclass(frozen=True)
class Tagged:
    """paint><parameter=colour>red</parameter></function>"""

    after_name: str
    before_key: str
    after_key: str
    after_value: str
    end: str
    padding: str = ""
    """Stands on both sides of a value, and is no part of it."""
    after_argument: str = "\n"

    @property
    def markers(self) -> str:
        return self.after_name + self.before_key + self.after_key + self.after_value + self.end

    def read(self, scanner: Scanner, call: CallSink) -> Reading[None]:
        name = yield from bare_name(scanner)
        yield from expect(scanner, self.after_name)
        has_more = yield from self._has_more(scanner)
        tool, separator = call.start(name), ""
        call.arguments("{")
        while has_more:
            pieces: list[str] = []
            yield from scanner.until((words_of(self.after_key)[0], "\n"), pieces.append)
            yield from expect(scanner, self.after_key)
            yield from scanner.takes(self.padding)
            key = "".join(pieces).strip()
            call.arguments(f"{separator}{json_text(key)}: ")
            yield from self._read_value(scanner, call, tool, key)
            has_more, separator = (yield from self._has_more(scanner)), ", "
        call.arguments("}")
        call.end()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        items = (self._head(key) + unquoted(value) + self._tail for key, value in arguments.items())
        return name + self.after_name + "".join(items) + self.end

    def rule(self, rules: Rules, tool: Tool) -> str:
        items = [f"{rules.fixed(self._head(key))} {self._value_rule(rules, tool, key)}" for key in tool.properties]
        return f"{rules.fixed(tool.name + self.after_name)} {rules.in_order(tool, items)} {rules.fixed(self.end)}"

    def _head(self, key: str) -> str:
        return self.before_key + key + self.after_key + self.padding

    @property
    def _tail(self) -> str:
        return self.padding + self.after_value + self.after_argument

    def _has_more(self, scanner: Scanner) -> Reading[bool]:
        if (yield from skips(scanner, self.end)):
            return False
        yield from expect(scanner, self.before_key)
        return True

    def _read_value(self, scanner: Scanner, call: CallSink, tool: Tool, key: str) -> Reading[None]:
        if tool.types_of(key) == {"string"}:
            call.arguments('"')
            yield from self._take_value(scanner, lambda text: call.arguments(json_text(text)[1:-1]))
            call.arguments('"')
        else:
            pieces: list[str] = []
            yield from self._take_value(scanner, pieces.append)
            call.arguments(json_text(_typed("".join(pieces), tool, key)))

    def _take_value(self, scanner: Scanner, sink: Sink) -> Reading[None]:
        if (end := (yield from scanner.until((self.padding + self.after_value, self.after_value), sink))) is None:
            raise MalformedError
        scanner.take(len(end))

    def _value_rule(self, rules: Rules, tool: Tool, key: str) -> str:
        types = tool.types_of(key)
        if types and "string" not in types:
            return f"{rules.argument(tool, key)} {rules.fixed(self._tail)}"
        value = rules.text_before(self.after_value, unquoted_rule(tool, key), self.padding)
        return f"{value} {rules.fixed(self.after_argument)}"


def _typed(text: str, tool: Tool, key: str) -> Any:
    """A value that is not of a type that the schema allows stays text, for the caller to judge."""
    try:
        value = literal_value(text)
    except MalformedError:
        return text
    kind, types = type_name(value), tool.types_of(key)
    fits = not types or kind in types or (kind == "integer" and "number" in types)
    is_whole = kind == "number" and "integer" in types and value.is_integer()
    return value if (fits or is_whole) and kind != "string" and text not in tool.values_of(key) else text
