"""Turns refusals and log lines into the problems and notes of a report."""

import contextlib
import logging
from collections.abc import Iterator

from loadstone.checkpoint import printable
from loadstone.errors import CheckpointError, LoadstoneError, Problem


def problems_of(error: LoadstoneError) -> list[Problem]:
    if isinstance(error, CheckpointError):
        return list(error.problems)
    # Other errors have a line for each fault, which gives the cause and then the fix.
    lines = str(error).splitlines()
    under_a_heading = [line.strip() for line in lines if line.startswith("  ")]
    sentences = (line.partition(". ") for line in under_a_heading or lines)
    return [Problem(cause + stop.strip(), fix or "Correct that setting.") for cause, stop, fix in sentences]


@contextlib.contextmanager
def faults_kept_in(problems: list[Problem]) -> Iterator[None]:
    try:
        yield
    except LoadstoneError as error:
        problems += problems_of(error)


@contextlib.contextmanager
def log_kept_in(notes: list[str], level: int) -> Iterator[None]:
    class Keeper(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            notes.append(printable(record.getMessage(), 2000))

    logger, keeper = logging.getLogger("loadstone"), Keeper(level)
    logger.addHandler(keeper)
    try:
        yield
    finally:
        logger.removeHandler(keeper)


@contextlib.contextmanager
def logging_from(level: int) -> Iterator[None]:
    logger = logging.getLogger("loadstone")
    before = logger.level
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.setLevel(before)
