"""Makes the engine's refusals name the fields that the client sent."""

import contextlib
import re
from collections.abc import Iterator, Mapping

from loadstone.errors import RequestError

# Refusals of these hold only numbers, and may name each other. Any other may quote the request.
_COUNTS = ("max_tokens", "min_tokens", "logprobs", "prompt_logprobs")


@contextlib.contextmanager
def renaming(own_names: Mapping[str, str]) -> Iterator[None]:
    """`own_names` has the protocol's name for each of the engine's that differs."""
    try:
        yield
    except RequestError as error:
        if name := error.param:
            error.args, error.param = (_renamed(str(error), name, own_names),), own_names.get(name, name)
        raise


def _renamed(message: str, name: str, own_names: Mapping[str, str]) -> str:
    if name in _COUNTS:
        return re.sub(rf"\b({'|'.join(_COUNTS)})\b", lambda count: own_names.get(count[0], count[0]), message)
    if message.startswith((f"{name} must be ", f"{name} holds ", f"{name}: ")):
        return own_names.get(name, name) + message.removeprefix(name)
    return message
