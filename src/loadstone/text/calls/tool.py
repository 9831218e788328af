"""A function that a model may call, and what its schema says of each argument."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Schema = Mapping[str, Any]

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    @property
    def properties(self) -> Mapping[str, Any]:
        properties = self.resolved(self.parameters).get("properties")
        return properties if isinstance(properties, Mapping) else {}

    def requires(self, key: str) -> bool:
        required = self.resolved(self.parameters).get("required")
        return isinstance(required, list) and key in required

    def resolved(self, schema: Any) -> Schema:
        """The schema, with what it refers to within the parameters."""
        if not isinstance(schema, Mapping):
            return {}
        target: Any = None
        if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#"):
            target = self.parameters
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return {**target, **schema} if isinstance(target, Mapping) else schema

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have. None at all if the schema does not say."""
        types: set[str] = set()
        waiting, seen = [self.properties.get(key)], set()
        while waiting:
            if id(given := waiting.pop()) in seen:
                continue
            seen.add(id(given))
            schema = self.resolved(given)
            types.update(name for name in _as_list(schema.get("type", [])) if isinstance(name, str))
            types.update(map(type_name, [schema["const"]] if "const" in schema else _as_list(schema.get("enum", []))))
            waiting += [each for word in ("anyOf", "oneOf", "allOf") for each in _as_list(schema.get(word, []))]
        return types


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "")


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
