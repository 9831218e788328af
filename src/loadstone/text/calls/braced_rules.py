"""How Gemma 4 writes values, and the grammar of those that a schema allows."""

import re
from collections.abc import Mapping
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.calls.rules import ANY_TEXT, Rules
from loadstone.text.calls.tool import Schema, Tool, type_name
from loadstone.text.calls.unquoted import NOTES, limited_text
from loadstone.text.calls.values import json_text

QUOTE = '<|"|>'

_BARE_KEY = r"[^:,{}<\s]([^:,{}<\n]*[^:,{}<\s])?"
_NUMERIC = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KEYWORDS = {
    "object": {"properties", "required", "additionalProperties"},
    "array": {"items", "minItems", "maxItems"},
    "string": {"minLength", "maxLength", "pattern"},
    "number": _NUMERIC,
    "integer": _NUMERIC,
    "boolean": set(),
    "null": set(),
}
_IDLE = {*NOTES, "$defs", "definitions", "$schema", "$id"}
_KNOWN = _IDLE.union({"type"}, *_KEYWORDS.values())
_ANY: Schema = {}
_DEEPEST = 64
_MOST_ITEMS = 1000


def written(value: Any) -> str:
    if isinstance(value, Mapping):
        return "{" + ",".join(f"{_written_key(key)}:{written(each)}" for key, each in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(written, value))}]"
    return QUOTE + value + QUOTE if isinstance(value, str) else json_text(value)


def object_rule(rules: Rules, tool: Tool) -> str:
    """Of the tool's arguments."""
    rules.require_one_by_one(tool)
    whole = tool.resolved(tool.parameters)
    described = {"properties": tool.properties} if tool.properties or "properties" in whole else {}
    own = {key: value for key, value in whole.items() if key not in ("$ref", "anyOf", "oneOf", "allOf")}
    closed = {"additionalProperties": False} if described else {}
    return _Walk(rules, tool).typed({**closed, **own, **described, "type": "object"}, 0)


def _written_key(key: str) -> str:
    return key if re.fullmatch(_BARE_KEY, key) else QUOTE + key + QUOTE


class _Walk:
    """A strict tool is refused for what cannot be enforced. For any other, that is passed over."""

    def __init__(self, rules: Rules, tool: Tool) -> None:
        self._rules, self._tool = rules, tool
        self._names: dict[str, str] = {}

    def typed(self, schema: Schema, depth: int) -> str:
        if unknown := schema.keys() - _KNOWN:
            self._pass_over(min(unknown))
        named = schema.get("type", [kind for kind, words in _KEYWORDS.items() if words & schema.keys()])
        listed = named if isinstance(named, list) else [named]
        if not (kinds := [kind for kind in _KEYWORDS if kind in listed]) and listed:
            self._pass_over(f"the type {named}")
        kinds = kinds or list(_KEYWORDS)
        distinct = (kind for kind in kinds if kind != "integer" or "number" not in kinds)
        return f"({' | '.join(self._of_kind(kind, schema, depth) for kind in distinct)})"

    def _value(self, given: Any, depth: int) -> str:
        """Equal schemas share a rule, which also ends the walk of one that refers to itself."""
        if depth > _DEEPEST or given is False:
            self._pass_over("a schema this deep" if given else "the schema false")
        given = given if isinstance(given, Mapping) and depth <= _DEEPEST else _ANY
        self._rules.count(len(key := repr(given)) // 8)  # Branches can repeat a large schema many times.
        if key not in self._names:
            name = self._names[key] = self._rules.reserve()
            self._rules.define(name, self._expression(given, depth + 1))
        return self._names[key]

    def _expression(self, given: Schema, depth: int) -> str:
        tool, rules = self._tool, self._rules
        if "$ref" in given:
            target = tool.referred_to(given["$ref"])
            if target is None or given.keys() - _IDLE:
                self._pass_over("this $ref")
            return self._value(target, depth)
        for word in ("anyOf", "oneOf", "allOf"):
            if isinstance(branches := given.get(word), list) and branches:
                if given.keys() - _IDLE - {word} or (word != "anyOf" and len(branches) > 1):
                    self._pass_over(word)
                if word == "allOf" and len(branches) > 1:
                    break
                own = {key: value for key, value in given.items() if key != word and key not in _IDLE}
                merged = ({**own, **each} if isinstance(each, Mapping) else own for each in branches)
                return " | ".join(self._value(each, depth) for each in merged)
        if isinstance(values := [given["const"]] if "const" in given else given.get("enum"), list) and values:
            if others := given.keys() - _IDLE - {"const", "enum", "type"}:
                self._pass_over(f"{min(others)} beside a list of values")
            fitting = [each for each in values if _has_type(each, given.get("type"))]
            return " | ".join(rules.fixed(written(each)) for each in fitting or values)
        return self.typed(given, depth)

    def _of_kind(self, kind: str, schema: Schema, depth: int) -> str:
        rules, tool = self._rules, self._tool
        own = {word: schema[word] for word in sorted(_KEYWORDS[kind] & schema.keys())}
        if kind == "object":
            return f'"{{" {self._members(own, depth)} "}}"'
        if kind == "array":
            return f'"[" {self._items(own, depth)} "]"'
        if kind == "string":
            text = limited_text(own) if tool.strict else ANY_TEXT
            return f"{rules.fixed(QUOTE)} {rules.text_before(QUOTE, text)}"
        return rules.json(tool, {**own, "type": kind})

    def _members(self, schema: Schema, depth: int) -> str:
        rules, others = self._rules, schema.get("additionalProperties", True)
        required, listed = schema.get("required"), schema.get("properties")
        required = [key for key in required if isinstance(key, str)] if isinstance(required, list) else []
        properties = {**dict.fromkeys(required, others), **(listed if isinstance(listed, Mapping) else {})}
        if properties or others is False:
            # The template sorts keys, so the model has only seen them sorted.
            keys = sorted((key for key in properties if properties[key] is not False), key=str.lower)
            items = (f"{rules.fixed(_written_key(key) + ':')} {self._value(properties[key], depth)}" for key in keys)
            return rules.in_turn([(item, key in required) for item, key in zip(items, keys, strict=True)], ",")
        member = f"/{_BARE_KEY}:/ {self._value(others, depth)}"
        return f'({member} ("," {member})*)?'

    def _items(self, schema: Schema, depth: int) -> str:
        if isinstance(schema.get("items"), list):
            self._pass_over("a list of items")
        item, least, most = self._value(schema.get("items"), depth), schema.get("minItems", 0), schema.get("maxItems")
        if not all(type(each) is int and 0 <= each <= _MOST_ITEMS for each in (least, most or 0)) or (
            most is not None and most < least
        ):
            self._pass_over("this number of items")
            least, most = 0, None
        if most == 0:
            return ""
        more = "" if most == 1 else f'("," {item}){{{max(least - 1, 0)},{most - 1 if most else ""}}}'
        return f"({item} {more}){'' if least else '?'}"

    def _pass_over(self, what: str) -> None:
        if self._tool.strict:
            raise RequestError(
                f"The tool {self._tool.name!r:.80} is strict, but this model does not write its arguments as JSON, so "
                f"{what:.80} cannot be enforced. Leave that out, or set strict to false.",
                "tools",
            )


def _has_type(value: Any, named: Any) -> bool:
    kinds = named if isinstance(named, list) else [named]
    return named is None or type_name(value) in kinds or (type_name(value) == "integer" and "number" in kinds)
