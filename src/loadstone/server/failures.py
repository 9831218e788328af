"""Gives each error its HTTP status. The shape in which it is sent is the protocol's."""

from collections.abc import Mapping
from http import HTTPStatus

from fastapi import Request
from starlette.exceptions import HTTPException

from loadstone.checkpoint import printable
from loadstone.errors import GenerationError, LoadstoneError, RequestError


class Failure(LoadstoneError):
    def __init__(
        self,
        status: int,
        message: str,
        param: str | None = None,
        headers: Mapping[str, str] | None = None,
        cause: LoadstoneError | None = None,
    ) -> None:
        # A message may quote the request, and strict JSON parsers refuse a lone surrogate.
        super().__init__(message.encode(errors="backslashreplace").decode())
        self.status, self.param, self.headers, self.cause = int(status), param, headers, cause


def failure_of(error: Exception, http: Request) -> Failure:
    match error:
        case Failure():
            return error
        case RequestError():
            return Failure(HTTPStatus.BAD_REQUEST, str(error), error.param, cause=error)
        case GenerationError() if http.app.state.service.engine.failure:
            return Failure(HTTPStatus.SERVICE_UNAVAILABLE, str(error))
        case GenerationError():
            return Failure(HTTPStatus.INTERNAL_SERVER_ERROR, str(error))
        case HTTPException():
            allowed = (error.headers or {}).get("Allow")
            fix = f"Use {allowed}." if allowed else "OpenAI clients need a base URL that ends in /v1."
            message = f"There is no route {http.method} {printable(http.scope['path'])}. {fix}"
            return Failure(error.status_code, message, headers=error.headers)
    return Failure(HTTPStatus.INTERNAL_SERVER_ERROR, "The server met an internal error. Its log has the details.")
