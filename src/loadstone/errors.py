"""Errors that a user can cause. Each message names the cause and the fix, and needs no traceback."""

from collections.abc import Iterable
from dataclasses import dataclass


class LoadstoneError(Exception):
    """The base of every error whose message is written for the user."""


class SettingsError(LoadstoneError, ValueError):
    """An engine setting that is invalid, or that cannot be honoured."""


class RequestError(LoadstoneError, ValueError):
    """A prompt, chat or sampling setting that cannot be served. Other requests are not affected."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class GenerationError(LoadstoneError, RuntimeError):
    """A valid request that could not be finished."""


class DeadEndError(RequestError, GenerationError):
    """A request whose own settings turn out, part of the way through, to leave no token to choose."""


@dataclass(frozen=True)
class Problem:
    """One fault of a checkpoint: what is wrong, and what to do about it. Both are whole sentences."""

    cause: str
    fix: str


class CheckpointError(LoadstoneError):
    """A model that cannot be loaded, with every fault that was found."""

    def __init__(self, model: str, problems: Iterable[Problem]) -> None:
        self.model = model
        self.problems = tuple(problems)
        super().__init__(model, self.problems)

    def __str__(self) -> str:
        count = len(self.problems)
        heading = f"Cannot load {self.model}: {count} problem{'' if count == 1 else 's'}"
        return "\n\n".join([heading, *(f"  {problem.cause}\n    {problem.fix}" for problem in self.problems)])
