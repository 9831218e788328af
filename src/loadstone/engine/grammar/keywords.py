"""Rewrites the keywords of one schema that llguidance lacks or would get wrong.

What is rewritten admits no more than the original does, so every answer is still valid.
"""

import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from loadstone.checks import is_whole
from loadstone.engine.grammar.faults import refusal

Schema = dict[str, Any]

# Without $schema, no keyword is passed over for being newer than the draft that it names.
_NOTES = ("$schema", "$comment", "title", "description", "default", "examples")
_UNENFORCEABLE = (
    *("not", "if", "then", "else", "dependencies", "dependentRequired", "dependentSchemas", "propertyNames"),
    *("uniqueItems", "contains", "minContains", "maxContains", "unevaluatedItems", "unevaluatedProperties"),
    *("$dynamicRef", "$recursiveRef"),
)
_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_POINTER = "(/[A-Za-z0-9_.-]*)*"
_NARROWER_FORMATS: dict[str, Schema] = {
    **{name: {"format": "uri"} for name in ("uri-reference", "iri", "iri-reference", "url")},
    "idn-email": {"format": "email"},
    "idn-hostname": {"format": "hostname"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    "json-pointer": {"pattern": f"^{_POINTER}$"},
    "relative-json-pointer": {"pattern": f"^(0|[1-9][0-9]*){_POINTER}$"},
    **{f"uuid{version}": {"format": "uuid", "pattern": f"^.{{14}}{version}.{{4}}[89ab]"} for version in range(1, 9)},
}
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
_REAL_DAY = f"^(.{{4}}-(0[^2]|1|02-([01]|2[^9]))|{_LEAP_YEAR}-02-29)"
# llguidance admits 29 February in any year, and a 61st second in any minute.
_STRICTER_FORMATS = {"date": [_REAL_DAY], "time": ["^.{6}[0-5]"], "date-time": [_REAL_DAY, "^.{17}[0-5]"]}
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[\^\]|\[((?:[^\]\\]|\\.)*+)\]?", re.DOTALL)
_UNENFORCEABLE_FORMATS = ("regex", "uri-template")
# The look-aheads that zod puts before an e-mail address and pydantic before a decimal, and patterns that imply them.
_LOOK_AHEADS = {r"^(?!\.)(?!.*\.\.)": r"^[^.]+(\.[^.]+)*$", r"^(?!^[-+.]*$)": "[0-9]"}
_LARGEST_BOUND = 2.0**63 - 1024


def enforceable(schema: Schema, path: tuple[str | int, ...], lenient: bool) -> Schema | bool:
    if schema.get("not") in ({}, True) and path:  # zod's way to say that a property may be absent.
        return False
    schema = {keyword: value for keyword, value in schema.items() if keyword not in _NOTES}
    if schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
    if isinstance(reference := schema.get("$ref"), str):  # Generators leave a name such as Page[int] as it is.
        schema["$ref"] = quote(reference, safe="#/$%:?=&", errors="replace")
    _restate_format(schema)
    _restate_pattern(schema)
    _restate_property_names(schema)
    _require_discriminator(schema)
    _round_bounds_inwards(schema)
    for keyword, which in list(_faults(schema)):
        if not lenient:
            place = "/".join(map(str, ("#", *path)))
            raise refusal(
                f"The JSON schema cannot be enforced: {keyword} at {place:.300} is not supported{which}. "
                "Leave it out, and check the answer for it afterwards."
            )
        del schema[keyword]
    return schema


def _faults(schema: Schema) -> Iterator[tuple[str, str]]:
    yield from ((keyword, "") for keyword in _UNENFORCEABLE if keyword in schema)
    if schema.get("format") in _UNENFORCEABLE_FORMATS:
        yield "format", f" as {schema['format']}"
    pattern = schema.get("pattern")
    if isinstance(pattern, str) and any(start in pattern for start in ("(?=", "(?!", "(?<=", "(?<!")):
        yield "pattern", " with a look-ahead or look-behind"
    least, required = schema.get("minProperties"), schema.get("required")
    if is_whole(least) and schema["minProperties"] > max(1, len(required) if isinstance(required, list) else 0):
        yield "minProperties", " above 1 and above the required properties, since a model can repeat a key"
    for keyword in ("const", "enum"):
        values = schema.get(keyword)
        if any(
            isinstance(each, int) and abs(each) > 2**53 for each in (values if isinstance(values, list) else [values])
        ):
            yield keyword, " with a number above 2**53"


def _also(schema: Schema, other: Schema) -> None:
    if isinstance(parts := schema.setdefault("allOf", []), list):
        parts.append(other)


def _restate_format(schema: Schema) -> None:
    """To JSON Schema, a format that it does not define, such as "path" or "int32", is only a note."""
    name = schema.get("format")
    if isinstance(name, str) and name not in (*_FORMATS, *_UNENFORCEABLE_FORMATS):
        del schema["format"]
        if name in _NARROWER_FORMATS:
            _also(schema, _NARROWER_FORMATS[name])
    for pattern in _STRICTER_FORMATS.get(str(name), ()):
        _also(schema, {"pattern": pattern})


def _restate_pattern(schema: Schema) -> None:
    for start, implying in _LOOK_AHEADS.items():
        if isinstance(pattern := schema.get("pattern"), str) and pattern.startswith(start):
            schema["pattern"] = "^" + pattern.removeprefix(start)
            _also(schema, {"pattern": implying})
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _ESCAPE_OR_CLASS.sub(_as_in_rust, pattern)


def _as_in_rust(found: re.Match[str]) -> str:
    """In a class of JavaScript's, [ and && and ~~ stand for themselves. Rust's are operators."""
    if found[0] == "[^]":
        return "(?s:.)"
    if not found[1]:
        return found[0]
    return "[" + re.sub(r"(\\.)|[\[&~]", lambda each: each[1] or f"\\{each[0]}", found[0][1:])


def _restate_property_names(schema: Schema) -> None:
    """As zod and pydantic describe a map's keys."""
    names = schema.get("propertyNames")
    if not isinstance(names, dict):
        return
    limits = {keyword: value for keyword, value in names.items() if keyword not in _NOTES}
    if limits.get("type") == "string":
        del limits["type"]
    values, keys = schema.get("additionalProperties", True), limits.get("enum")
    is_map = not {"properties", "patternProperties"} & schema.keys()
    if is_map and limits.keys() == {"enum"} and isinstance(keys, list) and all(isinstance(key, str) for key in keys):
        schema |= {"properties": dict.fromkeys(keys, values), "additionalProperties": False}
    elif is_map and limits.keys() == {"pattern"} and isinstance(limits["pattern"], str):
        schema |= {"patternProperties": {limits["pattern"]: values}, "additionalProperties": False}
    elif limits:
        return
    del schema["propertyNames"]


def _require_discriminator(schema: Schema) -> None:
    """Branches differ for certain only if the tag is there, and pydantic does not require one that has a default."""
    tag = schema.get("discriminator")
    if isinstance(schema.get("oneOf"), list) and isinstance(tag, dict) and isinstance(tag.get("propertyName"), str):
        _also(schema, {"type": "object", "required": [tag["propertyName"]]})


def _round_bounds_inwards(schema: Schema) -> None:
    """llguidance reads bounds as floats, and counts in 64 bits."""
    for keywords, sign in ((("maximum", "exclusiveMaximum"), 1), (("minimum", "exclusiveMinimum"), -1)):
        for keyword in keywords:
            bound = schema.get(keyword)
            if isinstance(bound, int | float) and abs(bound) > 2**53 and sign * bound > -_LARGEST_BOUND:
                inside = math.nextafter(float(min(sign * bound, _LARGEST_BOUND)), -math.inf)
                schema[keyword] = sign * inside
