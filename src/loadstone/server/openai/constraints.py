"""The fields with which OpenAI's, vLLM's and llama.cpp's clients constrain an answer's form."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from loadstone.errors import RequestError
from loadstone.sampling.structured import KINDS, StructuredOutputsParams
from loadstone.server.fields import Fields
from loadstone.server.wire import Json


class NamedSchema(BaseModel):
    model_config = ConfigDict(strict=True)

    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    """The schema is enforced either way."""
    body: Json | None = Field(None, alias="schema")


class ResponseFormat(BaseModel):
    model_config = ConfigDict(strict=True)

    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: NamedSchema | None = None
    body: Json | None = Field(None, alias="schema")
    """Where llama.cpp's clients put it."""
    structures: list[Any] | None = None
    triggers: list[Any] | None = None
    format: Any = None

    def constraint(self) -> Json:
        schema = self.json_schema.body if self.json_schema and self.json_schema.body is not None else self.body
        if self.type == "structural_tag":
            return {"structural_tag": self.model_dump(include={"structures", "triggers", "format"}, exclude_none=True)}
        if self.type == "text":
            if schema is not None:
                raise RequestError(
                    'response_format has a schema, so its type must be "json_schema".', "response_format"
                )
            return {}
        if schema is not None:
            return {"json": schema}
        if self.type == "json_schema":
            raise RequestError(
                'response_format.json_schema.schema is missing. Add it, or use the type "json_object".',
                "response_format",
            )
        return {"json_object": True}


_OPTIONS = ("disable_any_whitespace", "disable_additional_properties", "whitespace_pattern")
_WITHOUT_EFFECT = ("backend", "disable_fallback", "_backend", "_backend_was_auto")
# Each of these fields stands for one of StructuredOutputsParams. Clients send them empty to ask for nothing.
_SHORTHANDS = {
    "guided_json": "json",
    "guided_regex": "regex",
    "guided_choice": "choice",
    "guided_grammar": "grammar",
    "structural_tag": "structural_tag",
    "json_schema": "json",
    "grammar": "grammar",
}


class ConstraintFields(Fields):
    response_format: ResponseFormat | None = None
    structured_outputs: Json | None = None
    guided_json: Any = None
    guided_regex: str | None = None
    guided_choice: list[Any] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    guided_decoding_backend: str | None = None
    """There is only one."""
    structural_tag: Any = None
    json_schema: Any = None
    grammar: str | None = None
    grammar_lazy: Literal[False] = False

    def constraint(self) -> StructuredOutputsParams | None:
        if unknown := self._structured().keys() - {*KINDS, *_OPTIONS, *_WITHOUT_EFFECT}:
            raise RequestError(
                f"structured_outputs has no field {min(unknown)!r:.60}. Use one of {', '.join(KINDS)}.",
                "structured_outputs",
            )
        asked = self._constraints()
        if not asked:
            return None
        (field, kind), *others = asked.items()
        for other, other_kind in others:
            if other_kind != kind:
                raise RequestError(f"{field} and {other} both constrain the answer. Give only one.", other)
        options = {name: value for name, value in self._structured().items() if name in _OPTIONS}
        if self.guided_whitespace_pattern:
            options.setdefault("whitespace_pattern", self.guided_whitespace_pattern)
        try:
            return StructuredOutputsParams(**kind, **options)
        except RequestError as error:
            raise RequestError(f"{field}: {error}", field) from None

    def constraint_field(self) -> str:
        """The client's name for what the engine calls structured_outputs."""
        return next(iter(self._constraints()), "structured_outputs")

    def _structured(self) -> Json:
        return {name: value for name, value in (self.structured_outputs or {}).items() if value is not None}

    def _constraints(self) -> dict[str, Json]:
        structured = self._structured()
        asked = {
            "structured_outputs": {
                kind: structured[kind] for kind in KINDS if structured.get(kind, False) is not False
            },
            **{
                field: {kind: getattr(self, field)}
                for field, kind in _SHORTHANDS.items()
                if getattr(self, field) not in (None, "", [])
            },
        }
        wanted = self.response_format.constraint() if self.response_format else {}
        # JSON mode adds nothing to a schema, and clients send the two together.
        if not ("json_object" in wanted and any("json" in each for each in asked.values())):
            asked["response_format"] = wanted
        return {field: kind for field, kind in asked.items() if kind}
