"""A function that a model may call, and what its schema says of each argument."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

Schema = Mapping[str, Any]

COMBINING = ("anyOf", "oneOf", "allOf")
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

    @cached_property
    def properties(self) -> Mapping[str, Any]:
        """With those that only its branches describe, and those that it only requires."""
        own, *branches = self._branches(self.parameters)
        described: dict[str, list[Any]] = {}
        for branch in branches:
            for key, schema in _properties_of(branch).items():
                described.setdefault(key, []).append(schema)
        properties = dict(_properties_of(own))
        for key, schemas in described.items():
            properties.setdefault(key, {"anyOf": schemas})
        for key in _as_list(own.get("required", [])):
            if isinstance(key, str):
                properties.setdefault(key, own.get("additionalProperties", {}))
        return properties

    def requires(self, key: str) -> bool:
        required = self.resolved(self.parameters).get("required")
        return isinstance(required, list) and key in required

    def resolved(self, schema: Any) -> Schema:
        """The schema, with what it refers to within the parameters."""
        if not isinstance(schema, Mapping):
            return {}
        target = self.referred_to(schema.get("$ref"))
        return schema if target is None else {**target, **schema}

    def referred_to(self, reference: Any) -> Schema | None:
        target: Any = None
        if isinstance(reference, str) and reference.startswith("#"):
            target = self.parameters
            for step in reference.split("/")[1:]:
                target = target.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(target, Mapping) else None
        return target if isinstance(target, Mapping) else None

    def types_of(self, key: str) -> set[str]:
        """The JSON types that an argument may have. None at all if the schema does not say."""
        named = (name for each in self._branches(self.properties.get(key)) for name in _as_list(each.get("type", [])))
        return {name for name in named if isinstance(name, str)} | set(map(type_name, self.values_of(key)))

    def values_of(self, key: str) -> list[Any]:
        """Those that the schema lists for an argument."""
        schemas = self._branches(self.properties.get(key))
        lists = ([each["const"]] if "const" in each else _as_list(each.get("enum", [])) for each in schemas)
        return [value for values in lists for value in values]

    def _branches(self, schema: Any) -> Iterator[Schema]:
        """The schema, and all that it combines."""
        waiting, seen = [schema], set()
        while waiting:
            if id(given := waiting.pop()) not in seen:
                seen.add(id(given))
                yield (schema := self.resolved(given))
                waiting += [each for word in COMBINING for each in reversed(_as_list(schema.get(word, [])))]


def type_name(value: Any) -> str:
    return _TYPE_NAMES.get(type(value), "")


def _properties_of(schema: Schema) -> Schema:
    return listed if isinstance(listed := schema.get("properties"), Mapping) else {}


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
