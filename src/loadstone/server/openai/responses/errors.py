"""Errors as on OpenAI's other routes, but for the words of an overflow."""

from loadstone.engine.requests import ContextOverflowError
from loadstone.server.failures import Failure
from loadstone.server.openai import errors
from loadstone.server.wire import Json


def error_body(failure: Failure) -> Json:
    body = errors.error_body(failure)
    if not isinstance(failure.cause, ContextOverflowError):
        return body
    # Agents match the first sentence on this route, and the chat route's words give the numbers.
    worded = {"message": f"Your input exceeds the context window of this model. {body['message']}"}
    return {**body, **worded, "error": body["error"] | worded}
