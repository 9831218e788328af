"""A JSON schema as a rule of llguidance's Lark."""

import contextlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from loadstone.engine.grammar.faults import MAX_DEPTH, gist, refusal, require_small
from loadstone.engine.grammar.keywords import Schema, enforceable
from loadstone.engine.grammar.leniency import only_type, roughened
from loadstone.engine.grammar.stack import on_deep_stack
from loadstone.errors import RequestError

WHITESPACE = r" |\n[ \t]{0,40}"
"""Enough for JSON as people write it. Small models fill any more with blanks."""

_HOLD_MAPS = ("properties", "patternProperties", "$defs", "definitions")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "allOf", "anyOf", "oneOf")
_REWRITTEN = tuple(f"#/{keyword}" for keyword in (*_HOLD_MAPS, *_HOLD_SCHEMAS))
_OF_OBJECTS = frozenset({"properties", "patternProperties", "additionalProperties", "required", "minProperties"})


def json_rule(schema: Any, lenient: bool = False, *, whitespace: str | None = WHITESPACE, closed: bool = False) -> str:
    """`lenient` drops what cannot be enforced, and never refuses. `closed` is disable_additional_properties."""
    if not lenient:
        return _checked_rule(schema, _Rewriter(lenient), whitespace, closed)
    for rewriter in (_Rewriter(lenient), _Rewriter(lenient, rough_within=schema)):
        with contextlib.suppress(RequestError):
            return _checked_rule(schema, rewriter, whitespace, closed)
    return json_rule(only_type(schema), whitespace=whitespace)


def json_copy(given: Any, name: str) -> Any:
    """A private copy of what was given as JSON text or as Python's values."""
    try:
        text = given.removeprefix("\ufeff") if isinstance(given, str) else json.dumps(given, default=_as_dict)
        return json.loads(text)
    except RecursionError:
        raise refusal(f"{name} is nested too deeply. Flatten it.") from None
    except (TypeError, ValueError) as error:
        raise refusal(f"{name} is not valid JSON ({error}). Correct it.") from None


def _as_dict(value: object) -> dict[Any, Any]:
    if not isinstance(value, Mapping):
        raise TypeError(f"it holds a {type(value).__name__}")
    return dict(value)


def _checked_rule(given: Any, rewriter: "_Rewriter", whitespace: str | None, closed: bool) -> str:
    from llguidance import LLMatcher

    schema = rewriter.rewritten(json_copy(given, "The JSON schema"))
    if not isinstance(schema, dict):
        raise refusal(f"The JSON schema must be an object, but is {schema!r:.60}.")
    own = schema.get("x-guidance", {})
    if not isinstance(own, dict):
        raise refusal("The JSON schema's x-guidance must be an object. Leave it out.")
    spacing = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    sets_spacing = any(name.startswith("whitespace") for name in own)
    options = schema["x-guidance"] = {"lenient": rewriter.lenient, **({} if sets_spacing else spacing), **own}
    # Checked while still open: closing could set apart the branches of a oneOf that really overlap.
    grammar = f"start: {_rule(schema)}"
    if report := on_deep_stack(lambda: LLMatcher.validate_grammar(grammar), len(grammar)):
        cause = gist(report).split("failed to compile JSON schema: ")[-1]
        raise refusal(f"The JSON schema cannot be enforced: {_explained(cause)}")
    for each in rewriter.objects:
        if closed or not (rewriter.merges or _needs_unlisted(each)):
            each.setdefault("additionalProperties", False)
    # Without these escapes, a model that begins "\u00e9" is forced into a control character. With them, it could spell
    # a listed key so that it passes for an unlisted one.
    if not rewriter.refers_elsewhere and all(each.get("additionalProperties") is False for each in rewriter.objects):
        options.setdefault("json_allow_general_unicode_escapes", True)
    else:
        options.setdefault("json_allowed_escapes", 'nrbtf\\"')
    return _rule(schema)


def _rule(schema: Schema) -> str:
    rule = f"%json {json.dumps(schema, separators=(',', ':'))}"
    require_small(rule, "The JSON schema, even without its descriptions,")
    return rule


def _needs_unlisted(schema: Schema) -> bool:
    """Given the chance, a model goes on inventing properties. So it gets none, unless the schema calls for them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if not (listed and isinstance(listed, dict) and isinstance(required, list)):
        return True
    unlisted = any(not isinstance(name, str) or name not in listed for name in required)
    return unlisted or not schema.keys().isdisjoint({"minProperties", "const", "enum"})


def _explained(cause: str) -> str:
    if "oneOf" in cause:
        return (
            "an answer could match two branches of a oneOf. Use anyOf, or give each branch a required property with "
            "a const of its own."
        )
    if "regex" in cause and "range" not in cause:
        return f"a pattern is not supported ({cause}). Rewrite that pattern, or leave it out."
    return f"{cause}. Change that part, or leave it out."


@dataclass
class _Rewriter:
    lenient: bool
    rough_within: Any = None
    """The whole schema, if its parts are to lose whatever may have kept it from compiling."""
    objects: list[Schema] = field(default_factory=list)
    """The parts of the result that list properties."""
    merges: bool = False
    """Whether several schemas may describe one object, so that none of them has all its properties."""
    refers_elsewhere: bool = False
    """Whether a $ref leads to a part that is not rewritten, such as OpenAPI's components."""

    def rewritten(self, node: Any, path: tuple[str | int, ...] = ()) -> Any:
        if len(path) > MAX_DEPTH:
            raise refusal(f"The JSON schema is nested more than {MAX_DEPTH} levels deep. Move parts into $defs.")
        if isinstance(node, list):
            return [self.rewritten(each, (*path, index)) for index, each in enumerate(node)]
        if not isinstance(node, dict):
            return node
        if self.rough_within is not None:
            node = roughened(node, self.rough_within)
        parts = len(node["allOf"]) if isinstance(node.get("allOf"), list) else 0
        self.merges |= parts + len(node.keys() & {"$ref", "anyOf", "oneOf"}) + bool(node.keys() & _OF_OBJECTS) > 1
        self.refers_elsewhere |= not str(node.get("$ref", "#")).startswith(_REWRITTEN) and node.get("$ref", "#") != "#"
        for keyword, value in node.items():
            if keyword in _HOLD_MAPS and isinstance(value, dict):
                node[keyword] = {name: self.rewritten(each, (*path, keyword, name)) for name, each in value.items()}
            elif keyword in _HOLD_SCHEMAS:
                node[keyword] = self.rewritten(value, (*path, keyword))
        schema = enforceable(node, path, self.lenient)
        if isinstance(schema, dict) and schema.keys() & {"properties", "patternProperties"}:
            self.objects.append(schema)
        return schema
