"""The loop that serves all requests together, in a thread that exists only while there is work."""

import atexit
import logging
import threading
from collections.abc import Iterable, Mapping
from typing import Any

from loadstone.engine.executor import Executor
from loadstone.engine.generation import Generation, Listener
from loadstone.engine.requests import Request, RequestMaker
from loadstone.engine.scheduler import Batch, Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.errors import GenerationError
from loadstone.model.step import Step
from loadstone.sampling.draw import Answer, Failed
from loadstone.text import Tokenizer

logger = logging.getLogger(__name__)


class Engine:
    """`submit`, `cancel` and `close` may be called from any thread. Only the engine's own touches the scheduler."""

    def __init__(
        self,
        *,
        executor: Executor,
        scheduler: Scheduler,
        tokenizer: Tokenizer,
        requests: RequestMaker,
        sampling_defaults: Mapping[str, Any],
        max_model_len: int,
    ) -> None:
        self.scheduler, self.tokenizer, self.requests = scheduler, tokenizer, requests
        self.sampling_defaults, self.max_model_len = sampling_defaults, max_model_len
        self.failure: GenerationError | None = None
        """Set for good when the engine has died or was closed."""
        self._executor = executor
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._open: dict[Request, Generation] = {}
        self._arrived: list[Generation] = []
        self._dropped: list[Generation] = []
        self._in_step: set[Request] = set()

    def submit(self, requests: Iterable[Request], listener: Listener, stream: bool) -> None:
        """Queue these together. With `stream`, the listener hears of each token; without, of each whole result."""
        generations = [Generation(request, self.tokenizer, listener, stream) for request in requests]
        with self._lock:
            if self.failure:
                raise GenerationError(str(self.failure))
            self._open |= {generation.request: generation for generation in generations}
            self._arrived += generations
            if self._thread is None:
                self._thread = threading.Thread(target=self._serve, name="loadstone-engine", daemon=True)
                self._thread.start()
                # A thread that comes back from native code while Python shuts down would abort the process.
                atexit.register(self.close)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Stop working on these, in the middle of a step if it serves no others. Finished ones are passed over."""
        with self._lock:
            self._dropped += [self._open.pop(request) for request in requests if request in self._open]
            if self._in_step and self._in_step.isdisjoint(self._open):
                self._executor.set_interrupted(True)

    def close(self) -> None:
        """Fail all open requests, and wait for the thread to end."""
        self._fail_all(GenerationError("The engine was shut down."))
        if thread := self._thread:
            thread.join()

    def _serve(self) -> None:
        try:
            while batch := self._next_batch():
                answers = self._executor.submit(Step(tuple(batch.pieces)), batch.asks).result()
                if answers is not None:
                    self._deliver(batch, answers)
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._fail_all(GenerationError(f"The engine has stopped after an internal error: {error!r}. Restart it."))
            atexit.unregister(self.close)

    def _next_batch(self) -> Batch | None:
        with self._lock:
            for sequence in _sequences(self._arrived):
                self.scheduler.add(sequence)
            for sequence in _sequences(self._dropped):
                self.scheduler.remove(sequence)
            self._arrived, self._dropped, self._in_step = [], [], set()
            if self.scheduler.idle:
                self._thread = None
                atexit.unregister(self.close)
                return None
            batch = self.scheduler.schedule()
            self._in_step = {sequence.request for sequence in batch.sequences}
            self._executor.set_interrupted(False)
            return batch

    def _deliver(self, batch: Batch, answers: list[Answer]) -> None:
        rows = iter(answers)
        for sequence, piece in zip(batch.sequences, batch.pieces, strict=True):
            first = sequence.next_output
            self.scheduler.advance(sequence, piece)
            for position in range(first, sequence.next_output):
                self._accept(sequence, position, next(rows))

    def _accept(self, sequence: Sequence, position: int, answer: Answer) -> None:
        generation = self._open.get(sequence.request)
        if generation is None:
            return
        if isinstance(answer, Failed):
            self.cancel([sequence.request])
            generation.listener(answer.kind(answer.reason))
        elif position + 1 < sequence.prompt_length:
            generation.add_prompt_score(answer)
        else:
            sequence.append(answer.token_id)
            if generation.add_token(sequence.choice, answer):
                self.scheduler.remove(sequence)
            if generation.finished:
                with self._lock:
                    self._open.pop(sequence.request, None)

    def _fail_all(self, error: GenerationError) -> None:
        with self._lock:
            self.failure = self.failure or error
            generations = list(self._open.values())
        self.cancel(generation.request for generation in generations)
        for generation in generations:
            generation.listener(error)


def _sequences(generations: list[Generation]) -> list[Sequence]:
    return [sequence for generation in generations for sequence in generation.sequences]
