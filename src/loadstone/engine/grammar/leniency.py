"""What is left to enforce of a tool's schema that does not compile, if the tool is not strict."""

from collections.abc import Mapping
from typing import Any

from loadstone.engine.grammar.keywords import Schema

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")


def roughened(part: Schema, whole: Any) -> Schema:
    """Without its patterns, a type that JSON lacks, such as "str", or a reference to something that is not there."""
    dropped = {"pattern", "patternProperties", "type"}
    if "patternProperties" in part:
        dropped.add("additionalProperties")
    if not _is_found(part.get("$ref"), whole):
        dropped.add("$ref")
    return {keyword: value for keyword, value in part.items() if keyword not in dropped} | only_type(part)


def only_type(schema: Any) -> Schema:
    given = schema.get("type") if isinstance(schema, Mapping) else None
    names = given if isinstance(given, list) else [given]
    return {"type": given} if names and all(name in _TYPES for name in names) else {}


def _is_found(reference: Any, whole: Any) -> bool:
    start, *steps = str(reference).split("/")
    for step in steps:
        children = {str(index): each for index, each in enumerate(whole)} if isinstance(whole, list) else whole
        whole = children.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
    return start == "#" and isinstance(whole, Mapping)
