"""Errors in vLLM's nested shape, with the flat keys of its older versions beside it."""

from loadstone.engine.requests import ContextOverflowError
from loadstone.server.failures import Failure
from loadstone.server.wire import Json

_TYPES = {
    401: "AuthenticationError",
    403: "PermissionDeniedError",
    404: "NotFoundError",
    413: "RequestTooLargeError",
    429: "RateLimitError",
    500: "InternalServerError",
    503: "ServiceUnavailableError",
}


def error_body(failure: Failure) -> Json:
    kind = _TYPES.get(failure.status, "BadRequestError")
    flat = nested = {"message": str(failure), "type": kind, "param": failure.param, "code": failure.status}
    if isinstance(failure.cause, ContextOverflowError):
        flat = flat | {"message": _overflow(failure.cause)}
        nested = flat | {"code": "context_length_exceeded"}
    return {"error": nested, "object": "error", **flat}


def _overflow(error: ContextOverflowError) -> str:
    """Agents look for OpenAI's words, and then shorten their history."""
    context, prompt, answer = error.context, error.prompt_tokens, error.answer_tokens
    opening = f"This model's maximum context length is {context} tokens. However,"
    if answer:
        return (
            f"{opening} you requested {prompt + answer} tokens ({prompt} in the messages, {answer} in the completion). "
            f"Please reduce the length of the messages or completion: {error.param} can be at most {context - prompt}."
        )
    what = "prompt" if error.param == "prompt" else "messages"
    uncounted = " or more" if f"at least {prompt}" in str(error) else ""
    return (
        f"{opening} your {what} resulted in {prompt} tokens{uncounted}. Please reduce the length of the {what} "
        "to leave room for an answer, or raise --max-model-len if the model allows it."
    )
