"""Calls whose arguments are a JSON object."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.text.calls.body import CallSink, bare_name, expect, skips
from loadstone.text.calls.rules import Rules, quoted
from loadstone.text.calls.tool import Tool
from loadstone.text.calls.values import MalformedError, json_text, json_value, scan_value, whole_value
from loadstone.text.scanner import Reading, Scanner

_ARGUMENT_KEYS = ("arguments", "parameters")
_IDLE_KEYS = ("id", "type")


@dataclass(frozen=True)
class JsonObject:
    """{"name": "paint", "arguments": {"colour": "red"}}"""

    key: str = "arguments"
    markers = ""

    def read(self, scanner: Scanner, call: CallSink) -> Reading[None]:
        yield from expect(scanner, "{")
        name, arguments, done = None, "{}" if call.is_marked else "", False
        while True:
            key = json_value((yield from whole_value(scanner)))
            yield from expect(scanner, ":")
            yield from scanner.space()
            if key == "name" and name is None:
                name = json_value((yield from whole_value(scanner)))
            elif key in _IDLE_KEYS:
                yield from whole_value(scanner)
            elif key not in _ARGUMENT_KEYS or done:
                raise MalformedError
            elif isinstance(name, str) and (yield from scanner.peek()) == "{":
                call.start(name)
                yield from scan_value(scanner, call.arguments)
                done = True
            else:
                arguments = yield from whole_value(scanner)
            if not (yield from skips(scanner, ",")):
                break
        if not ((yield from skips(scanner, "}")) or done):
            raise MalformedError
        if not done:
            _give_whole(call, name, arguments)
        call.end()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return json_text({"name": name, self.key: arguments})

    def rule(self, rules: Rules, tool: Tool) -> str:
        # In JSON's own lexemes: the lexer never backs up, and an answer in JSON may begin in the same way.
        name_key, name, key = (quoted(json_text(text)) for text in ("name", tool.name, self.key))
        return f'"{{" {name_key} ":" " "? {name} "," " "? {key} ":" " "? {rules.arguments(tool)} "}}"'


@dataclass(frozen=True)
class NameThenJson:
    """paint[ARGS]{"colour": "red"}"""

    separator: str
    id_marker: str = ""
    """What comes before an id, which some models write after the name."""

    @property
    def markers(self) -> str:
        return self.separator + self.id_marker

    def read(self, scanner: Scanner, call: CallSink) -> Reading[None]:
        name = yield from bare_name(scanner)
        if self.id_marker and (yield from scanner.takes(self.id_marker)):
            yield from bare_name(scanner)
        yield from skips(scanner, self.separator)
        yield from scanner.space()
        if (yield from scanner.peek()) != "{":
            raise MalformedError
        call.start(name)
        yield from scan_value(scanner, call.arguments)
        call.end()

    def write(self, name: str, arguments: Mapping[str, Any]) -> str:
        return name + self.separator + json_text(arguments)

    def rule(self, rules: Rules, tool: Tool) -> str:
        own_id = f"({rules.fixed(self.id_marker)} /[a-zA-Z0-9]{{9}}/)?" if self.id_marker in rules.tokens else ""
        return f"{rules.fixed(tool.name)} {own_id} {rules.fixed(self.separator)} {rules.arguments(tool)}"


def _give_whole(call: CallSink, name: object, written: str) -> None:
    """For arguments that came before the name, or not at all, or as a string that holds JSON."""
    if (arguments := json_value(written)) in (None, "") and call.is_marked:
        written, arguments = "{}", {}
    if isinstance(arguments, str):
        written, arguments = arguments, json_value(arguments)
    if not (isinstance(name, str) and isinstance(arguments, dict)):
        raise MalformedError
    call.start(name)
    call.arguments(written)
