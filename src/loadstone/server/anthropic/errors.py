"""Errors in Anthropic's shape."""

from loadstone.server.failures import Failure
from loadstone.server.wire import Json

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(failure: Failure) -> Json:
    kind = _TYPES.get(failure.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(failure)}}
