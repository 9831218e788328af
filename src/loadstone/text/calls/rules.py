"""Collects the rules of a grammar in llguidance's Lark."""

import json
import re
from collections.abc import Callable, Mapping, Sequence

from loadstone.errors import RequestError
from loadstone.text.calls.tool import COMBINING, Schema, Tool

ANY_TEXT = "/(?s:.*)/"
# The spacing of templates' tojson, so that the next turn's prompt repeats the call and finds it in the cache.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SPACED_OR_TIGHT = {**_SPACING, "item_separator": ", ?", "key_separator": ": ?"}
_MOST_CHARS = 1 << 20
_NARROWING = ("const", "enum", "$ref", *COMBINING)
_ACROSS_ARGUMENTS = (
    *(*COMBINING, "not", "if", "const", "enum", "minProperties", "maxProperties", "patternProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas"),
)
_LOCAL_REFERENCE = '"$ref": "#'


class Rules:
    def __init__(self, tokens: Mapping[str, int], json_rule: Callable[[Schema, bool], str]) -> None:
        """`tokens` are the markers that are control tokens. `json_rule` takes a schema, and whether to be lenient."""
        self.tokens, self._json_rule = tokens, json_rule
        self._token = re.compile(f"({'|'.join(map(re.escape, sorted(tokens, key=len, reverse=True))) or '(?!)'})")
        self._lines: list[str] = []
        self._chars = 0

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines, ""])

    def add(self, expression: str) -> str:
        return self.define(f"part_{len(self._lines)}", expression)

    def reserve(self) -> str:
        """The name of a rule that is defined later, and so can refer to itself."""
        self._lines.append("")
        return f"part_{len(self._lines) - 1}"

    def define(self, name: str, expression: str) -> str:
        self._lines.append(f"{name}: {expression}")
        self.count(len(expression))
        return name

    def terminal(self, expression: str) -> str:
        return self.define(f"TEXT_{len(self._lines)}", expression)

    def fixed(self, text: str) -> str:
        pieces = filter(None, self._token.split(text))
        return " ".join(f"<[{self.tokens[each]}]>" if each in self.tokens else quoted(each) for each in pieces)

    def text_before(self, marker: str, text: str = ANY_TEXT, space: str = "") -> str:
        """Text in which the marker is not, then `space`, then the marker."""
        free = f"({text} & ~({ANY_TEXT} {quoted(marker)} {ANY_TEXT}))"
        if marker in self.tokens:
            return f"{self.terminal(f'{free} {quoted(space)}')} {self.fixed(marker)}"
        # The lexer never backs up, so the text and its end must be one terminal.
        return self.terminal(f"{free} {quoted(space + marker)}")

    def arguments(self, tool: Tool, may_be_tight: bool = False) -> str:
        # To JSON Schema an empty list of properties admits any, but it is how a function without arguments is written.
        takes_none = tool.parameters.get("properties") == {} and not tool.parameters.get("required")
        closed = {"additionalProperties": False} if takes_none else {}
        return self.json(tool, {**closed, **tool.parameters, "type": "object"}, may_be_tight)

    def argument(self, tool: Tool, key: str) -> str:
        """One value by itself, which models write as JSON or as Python does."""
        schema = tool.properties[key]
        if tool.types_of(key) == {"boolean"} and schema.keys().isdisjoint(_NARROWING):
            return '("true" | "false" | "True" | "False")'
        return self.json(tool, _standing_alone(schema, tool.parameters) if isinstance(schema, Mapping) else {})

    def in_order(self, tool: Tool, items: Sequence[str], separator: str = "") -> str:
        """One item for each of the tool's properties, of which those that are not required may be left out."""
        self.require_one_by_one(tool)
        return self.in_turn(list(zip(items, map(tool.requires, tool.properties), strict=True)), separator)

    def require_one_by_one(self, tool: Tool) -> None:
        if tool.strict and (across := tool.resolved(tool.parameters).keys() & _ACROSS_ARGUMENTS):
            raise RequestError(
                f"The tool {tool.name!r:.80} is strict, but this model writes its arguments one by one, so "
                f"{min(across)} cannot be enforced across them. Leave that out, or set strict to false.",
                "tools",
            )

    def in_turn(self, items: Sequence[tuple[str, bool]], separator: str) -> str:
        """Each item comes with whether it is required."""
        first = later = '""'
        for item, required in reversed(items):
            present = self.add(f"{item} {later}")
            first = self.add(present if required else f"{present} | {first}")
            later = self.add(f"{self.fixed(separator)} {present}" + ("" if required else f" | {later}"))
        return first

    def json(self, tool: Tool, schema: Schema, may_be_tight: bool = False) -> str:
        """Only a strict tool is refused for a keyword that cannot be enforced."""
        self.count(len(json.dumps(schema)) // 8)  # Also one that is then left out has taken time to compile.
        try:
            rule = self._json_rule(
                {**schema, "x-guidance": _SPACED_OR_TIGHT if may_be_tight else _SPACING}, not tool.strict
            )
        except RequestError as error:
            raise RequestError(f"The tool {tool.name!r:.80} is strict. {error}", "tools") from None
        return self.add(rule)

    def count(self, chars: int) -> None:
        self._chars += chars
        if self._chars > _MOST_CHARS:
            message = f"The tools make a grammar of more than {_MOST_CHARS:,} characters. Give fewer or smaller ones."
            raise RequestError(message, "tools")


def _standing_alone(part: Schema, whole: Schema) -> Schema:
    """A reference may lead anywhere in the whole: zod's go to the first property that has the same type."""
    if _LOCAL_REFERENCE not in json.dumps(part):
        return part
    both = {**part, "$defs": {"whole": {keyword: value for keyword, value in whole.items() if keyword != "$id"}}}
    return dict(json.loads(json.dumps(both).replace(_LOCAL_REFERENCE, f"{_LOCAL_REFERENCE}/$defs/whole")))


def quoted(text: str) -> str:
    return json.dumps(text)
