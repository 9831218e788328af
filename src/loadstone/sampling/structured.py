"""What a user asks of an answer's form."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from loadstone.checks import FLAG, TEXT, Rule, list_of
from loadstone.errors import RequestError

MAX_CHOICE_TEXTS = 20_000
KINDS = ("json", "regex", "choice", "grammar", "json_object", "structural_tag")


@dataclass(kw_only=True)
class StructuredOutputsParams:
    """Exactly one constraint, with vLLM's names. docs/structured-output.md describes each field."""

    json: str | Mapping[str, Any] | type | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    structural_tag: str | Mapping[str, Any] | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.json, type) and hasattr(self.json, "model_json_schema"):
            self.json = self.json.model_json_schema()
        for name, rule in _RULES.items():
            if fault := rule.fault(name, getattr(self, name)):
                raise RequestError(fault, "structured_outputs")
        if len(given := self._given()) != 1:
            raise RequestError(
                f"Structured output takes exactly one of {', '.join(KINDS)}, but has {' and '.join(given) or 'none'}.",
                "structured_outputs",
            )
        if self.choice is not None and not self.choice:
            raise RequestError("choice is empty. List the answers to choose from.", "structured_outputs")
        if self.disable_any_whitespace and self.whitespace_pattern:
            raise RequestError(
                "disable_any_whitespace and whitespace_pattern contradict each other. Give one.", "structured_outputs"
            )

    def _given(self) -> list[str]:
        return [kind for kind in KINDS if getattr(self, kind) not in (None, False)]


@dataclass(kw_only=True)
class GuidedDecodingParams(StructuredOutputsParams):
    """vLLM's older name and shape. Its choice of back end changes nothing here."""

    backend: str | None = None
    disable_fallback: bool = False


def _is_document(value: Any) -> bool:
    return isinstance(value, str | Mapping)


_RULES = {
    "json": Rule("a JSON schema: an object, its text, or a pydantic model's class", _is_document).or_none(),
    "regex": TEXT.or_none(),
    "choice": list_of("strings", TEXT.holds, MAX_CHOICE_TEXTS).or_none(),
    "grammar": TEXT.or_none(),
    "json_object": FLAG.or_none(),
    "structural_tag": Rule("a JSON object or its text", _is_document).or_none(),
    "disable_any_whitespace": FLAG,
    "disable_additional_properties": FLAG,
    "whitespace_pattern": TEXT.or_none(),
}
