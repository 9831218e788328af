"""Errors in TGI's shape, with its statuses. Clients choose their exception by `error_type`."""

from loadstone.server.failures import Failure
from loadstone.server.wire import Json

_STATUSES = {400: 422, 500: 424}
_TYPES = {401: "unauthorized", 403: "forbidden", 429: "overloaded", 500: "generation", 503: "incomplete_generation"}


def error_body(failure: Failure) -> Json:
    lead = "Input validation error: " if failure.status == 400 else ""
    return {"error": f"{lead}{failure}", "error_type": _TYPES.get(failure.status, "validation")}


def status_of(failure: Failure) -> int:
    return _STATUSES.get(failure.status, failure.status)
