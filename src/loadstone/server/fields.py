"""Checks a request's JSON against a protocol's fields."""

import logging
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, GetCoreSchemaHandler, ValidationError, ValidationInfo, model_validator

from loadstone.checkpoint import printable
from loadstone.errors import RequestError
from loadstone.server.wire import Json

logger = logging.getLogger(__name__)


def _stop_at_first_fault(schema: Any) -> None:
    """pydantic would describe each of a million wrong items, and let no other thread run meanwhile."""
    if isinstance(schema, dict):
        if schema.get("type") in ("list", "dict"):
            schema["fail_fast"] = True
        schema = [part for name, part in schema.items() if name != "default"]
    if isinstance(schema, list | tuple):
        for part in schema:
            _stop_at_first_fault(part)


class Fields(BaseModel):
    """An object in a request. A null means that the field is not set; unknown fields are logged and ignored."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> Any:
        _stop_at_first_fault(handler.resolve_ref_schema(schema := handler(source)))
        return schema

    @model_validator(mode="before")
    @classmethod
    def _known_and_set(cls, given: Any, info: ValidationInfo) -> Any:
        if not isinstance(given, dict):
            return given
        present = {name: value for name, value in given.items() if value is not None}
        unknown = present.keys() - cls.model_fields.keys()
        if info.context is not None:
            info.context.update(unknown)
        return {name: _whole_as_int(value) for name, value in present.items() if name not in unknown}


def _whole_as_int(value: Any) -> Any:
    """JSON has one kind of number, so 4.0 is 4. A field for fractions takes it back."""
    return int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value


FieldsT = TypeVar("FieldsT", bound=Fields)


def checked(fields: type[FieldsT], given: Json) -> FieldsT:
    unknown: set[str] = set()
    try:
        return fields.model_validate(given, context=unknown)
    except ValidationError as error:
        fault = error.errors()[0]
        name = printable(".".join(map(str, fault["loc"])))
        if fault["type"] == "missing":
            raise RequestError(f"{name} is missing. Add it to the request's body.", name) from None
        wanted = "should be an object" if fault["type"] == "model_type" else fault["msg"].removeprefix("Input ")
        raise RequestError(f"{name} {wanted}, but is {fault['input']!r:.80}.", name) from None
    finally:
        if unknown:
            logger.warning("Ignoring fields of a request: %s.", printable(", ".join(sorted(unknown))))
