"""The texts that an argument may be where a string has no quotes, and so JSON's grammar does not apply."""

import re
from typing import Any

from loadstone.errors import RequestError
from loadstone.text.calls.rules import ANY_TEXT, quoted
from loadstone.text.calls.tool import Schema, Tool
from loadstone.text.calls.values import json_text

NOTES = {"title", "description", "default", "examples", "$comment", "$ref"}
_ENFORCED = {"type", "const", "enum", "minLength", "maxLength", "pattern"}
# In JSON Schema these classes are ASCII.
_IN_LARK = {"/": r"\/", "\n": r"\n", r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]"}


def unquoted(value: Any) -> str:
    return value if isinstance(value, str) else json_text(value)


def unquoted_rule(tool: Tool, key: str) -> str:
    """A terminal's expression. A tool that is not strict is held only to lists of values."""
    schema = tool.resolved(tool.properties[key])
    is_union = isinstance(schema.get("anyOf"), list) and schema["anyOf"] and schema.keys() <= {"anyOf", *NOTES}
    branches = [tool.resolved(each) for each in schema["anyOf"]] if is_union else [schema]
    texts = (_listed(each) or (_limited(tool, key, each) if tool.strict else ANY_TEXT) for each in branches)
    return f"({' | '.join(texts)})"


def _listed(schema: Schema) -> str:
    values = [schema["const"]] if "const" in schema else [None] if schema.get("type") == "null" else schema.get("enum")
    return " | ".join(quoted(unquoted(value)) for value in values) if isinstance(values, list) else ""


def _limited(tool: Tool, key: str, schema: Schema) -> str:
    kinds = schema.get("type", "string")
    unenforced = sorted(schema.keys() - NOTES - _ENFORCED)
    if unenforced or not (kinds == "string" or (isinstance(kinds, list) and "string" in kinds)):
        what = unenforced[0] if unenforced else f"the type {kinds}"
        raise RequestError(
            f"The tool {tool.name!r:.80} is strict, but this model writes {key!r:.80} as text without quotes, where "
            f"{what:.80} cannot be enforced. Leave that out, or set strict to false.",
            "tools",
        )
    return limited_text(schema)


def limited_text(schema: Schema) -> str:
    """A terminal's expression for the schema's limits on length and its pattern."""
    shortest, longest = (size if type(size := schema.get(word)) is int else "" for word in ("minLength", "maxLength"))
    rule = f"/(?s:.{{{shortest or 0},{longest}}})/"
    if isinstance(pattern := schema.get("pattern"), str):
        inner = re.sub(r"\\.|[/\n]", lambda found: _IN_LARK.get(found[0], found[0]), pattern)
        is_closed = re.sub(r"\\.", "_", inner).endswith("$")
        before, after = "" if inner.startswith("^") else ANY_TEXT, "" if is_closed else ANY_TEXT
        rule += f" & ({before} /(?:{inner[inner.startswith('^') : len(inner) - is_closed]})/ {after})"
    return f"({rule})"
