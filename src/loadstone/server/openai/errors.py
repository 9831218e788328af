"""Errors in vLLM's nested shape, with the flat keys of its older versions beside it."""

from loadstone.server.failures import Failure
from loadstone.server.wire import Json

_TYPES = {404: "NotFoundError", 429: "RateLimitError", 500: "InternalServerError", 503: "ServiceUnavailableError"}


def error_body(failure: Failure) -> Json:
    kind = _TYPES.get(failure.status, "BadRequestError")
    error = {"message": str(failure), "type": kind, "param": failure.param, "code": failure.status}
    return {"error": error, "object": "error", **error}
