"""Runs a step and samples beside the head, so that tokens come back and logits do not."""

import logging
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Protocol

from loadstone.backends.native import NativeModel
from loadstone.errors import GenerationError
from loadstone.model.step import Step
from loadstone.sampling.adjust import Logits
from loadstone.sampling.draw import Answer, Ask, Failed
from loadstone.sampling.sample import answer

logger = logging.getLogger(__name__)


class Executor(Protocol):
    def submit(self, step: Step, asks: Sequence[Ask]) -> Future[list[Answer] | None]:
        """An answer for each of the step's outputs; or None, if it was interrupted."""

    def set_interrupted(self, interrupted: bool) -> None:
        """While set, steps may be given up half done. Any thread may call this."""


class LocalExecutor:
    """Works in the calling thread, so its futures are done when they are returned."""

    def __init__(self, model: NativeModel) -> None:
        self._model = model

    def submit(self, step: Step, asks: Sequence[Ask]) -> Future[list[Answer] | None]:
        logits = self._model.run(step)
        future: Future[list[Answer] | None] = Future()
        future.set_result(None if logits is None else [_answer(*each) for each in zip(logits, asks, strict=True)])
        return future

    def set_interrupted(self, interrupted: bool) -> None:
        self._model.set_interrupted(interrupted)


def _answer(logits: Logits, ask: Ask) -> Answer:
    """Sampling changes nothing that requests share, so a fault in it need end only one."""
    try:
        return answer(logits, ask)
    except Exception as error:
        logger.exception("Sampling failed.")
        return Failed(GenerationError, f"Sampling failed after an internal error: {error!r}.")
