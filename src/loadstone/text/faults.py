"""Turns what goes wrong inside a tokenizer into errors for the user."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from loadstone.errors import LoadstoneError, RequestError

USE_ANOTHER = "Pass --tokenizer (tokenizer= in Python) with a folder or hub id that has this model's tokenizer.json."


class TokenizerFault(Exception):
    """Tokenizer data that cannot be used. The message is a whole sentence."""


@contextmanager
def reported_as(error_for: Callable[[BaseException], LoadstoneError]) -> Iterator[None]:
    """The `tokenizers` library raises bare Exceptions, and panics of a class that cannot be imported."""
    try:
        yield
    except (LoadstoneError, KeyboardInterrupt, SystemExit, MemoryError):
        raise
    except BaseException as error:
        raise error_for(error) from error


class TemplateLimitError(RequestError):
    """A chat template that takes too long, or makes too much."""
