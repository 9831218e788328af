"""Reads the typed objects of which these requests are made: blocks, items and tools."""

import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Annotated, Any

from pydantic import BeforeValidator

from loadstone.checkpoint import printable
from loadstone.errors import RequestError
from loadstone.server.fields import Fields, FieldsT, checked
from loadstone.server.wire import Json

logger = logging.getLogger(__name__)


def _as_list(value: Any) -> Any:
    return [{"type": "text", "text": value}] if isinstance(value, str) else value


Content = Annotated[list[Json], BeforeValidator(_as_list, json_schema_input_type=str | list[Json])]
"""A list of objects. A string stands for one of text."""


class Text(Fields):
    text: str


def read(fields: type[FieldsT], given: Json, where: str) -> FieldsT:
    """Other keys are the vendor's bookkeeping, such as cache_control, and come by the hundred. They are not logged."""
    try:
        return checked(fields, {name: given[name] for name in fields.model_fields if name in given})
    except RequestError as error:
        raise RequestError(f"{where}.{error}", f"{where}.{error.param}") from None


def located(objects: Sequence[Json], where: str) -> Iterator[tuple[Json, str]]:
    return ((each, f"{where}.{index}") for index, each in enumerate(objects))


def not_text(given: Json, where: str) -> RequestError:
    return RequestError(
        f"{where} has the type {given.get('type')!r:.60}, which is not supported there. This server takes text, "
        "reasoning, and calls of the client's own tools with their results. Remove it, or send it as text.",
        where,
    )


def note_left_out(kind: object) -> None:
    note(f"Tools of the type {printable(kind, 60)} are left out of requests: only their vendor can provide them.")


@functools.lru_cache(maxsize=256)
def note(message: str) -> None:
    """Logs it once, since an agent sends the same settings with every turn."""
    logger.warning("%s", message)
