"""The loop that serves all requests together, in a thread that exists only while there is work."""

import atexit
import logging
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from loadstone.engine.executor import Executor
from loadstone.engine.generation import Generation, Listener
from loadstone.engine.requests import Request, RequestMaker
from loadstone.engine.scheduler import Batch, Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.settings import EngineSettings
from loadstone.errors import GenerationError
from loadstone.sampling.draw import Answer, Drawn, Failed
from loadstone.text import Tokenizer

logger = logging.getLogger(__name__)


Observer = Callable[[Batch, list[tuple[Generation, Sequence]]], None]
"""Called in the engine's thread after each step, with the answers that gained a token."""


class Engine:
    """`submit`, `cancel` and `close` may be called from any thread. Only the engine's own touches the scheduler."""

    def __init__(
        self,
        *,
        settings: EngineSettings,
        executor: Executor,
        new_scheduler: Callable[[], Scheduler],
        tokenizer: Tokenizer,
        requests: RequestMaker,
        sampling_defaults: Mapping[str, Any],
        max_model_len: int,
    ) -> None:
        self.settings, self.tokenizer, self.requests = settings, tokenizer, requests
        self.sampling_defaults, self.max_model_len = sampling_defaults, max_model_len
        self.failure: GenerationError | None = None
        """Set for good when the engine has died or was closed."""
        self.observer: Observer | None = None
        self._executor, self._new_scheduler = executor, new_scheduler
        self._start_afresh()
        _engines.add(self)

    def _start_afresh(self) -> None:
        self.scheduler = self._new_scheduler()
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._open: dict[Request, Generation] = {}
        self._arrived: list[Generation] = []
        self._dropped: deque[Generation] = deque()
        self._in_step: frozenset[Request] = frozenset()

    @property
    def waiting(self) -> int:
        """How many answers have no place in the batch yet."""
        return len(self.scheduler.waiting) + sum(len(generation.sequences) for generation in self._arrived)

    def submit(self, requests: Iterable[Request], listener: Listener, stream: bool) -> None:
        """Queue these together. With `stream`, the listener hears of each token; without, of each whole result."""
        generations = [Generation(request, self.tokenizer, listener, stream) for request in requests]
        with self._lock:
            if self.failure:
                raise GenerationError(str(self.failure))
            self._thread = self._thread or self._start_thread()
            self._open |= {generation.request: generation for generation in generations}
            self._arrived += generations

    def cancel(self, requests: Iterable[Request]) -> None:
        """Stop working on these, in the middle of a step if it serves no others. Finished ones are passed over.

        This takes no lock: the garbage collector calls it for a dropped stream, even in a thread that holds one.
        """
        for request in requests:
            if generation := self._open.get(request):
                self._dropped.append(generation)  # First, so that what is no longer open is never scheduled again.
                self._open.pop(request, None)
        self._interrupt_if_unwanted()

    def close(self) -> None:
        """Fail all open requests, and wait for the thread to end."""
        self._fail_all(GenerationError("The engine was shut down."))
        if thread := self._thread:
            thread.join()

    def _start_thread(self) -> threading.Thread:
        thread = threading.Thread(target=self._serve, name="loadstone-engine", daemon=True)
        try:
            thread.start()
        except RuntimeError as error:
            raise GenerationError(f"Cannot start the engine ({error}). Raise the limit on threads.") from error
        return thread

    def _serve(self) -> None:
        try:
            while batch := self._next_batch():
                answers = self._executor.submit(batch.step, batch.asks).result()
                if answers is not None:
                    self._deliver(batch, answers)
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._fail_all(GenerationError(f"The engine has stopped after an internal error: {error!r}. Restart it."))

    def _next_batch(self) -> Batch | None:
        self._in_step = frozenset()
        with self._lock:
            if self._thread is not threading.current_thread():  # Ctrl-C came while this one was being started.
                return None
            for generation in self._arrived:
                for sequence in generation.sequences:
                    self.scheduler.add(sequence)
            self._arrived = []
            while self._dropped:
                for sequence in self._dropped.popleft().sequences:
                    self.scheduler.remove(sequence)
            if self.scheduler.idle:
                self._thread = None
                return None
        batch = self.scheduler.schedule()
        self._executor.set_interrupted(False)
        self._in_step = frozenset(sequence.request for sequence in batch.sequences)
        self._interrupt_if_unwanted()
        return batch

    def _interrupt_if_unwanted(self) -> None:
        """Coming too late, this interrupts the next step, which is then just run again."""
        in_step = self._in_step
        if in_step and not any(request in self._open for request in in_step):
            self._executor.set_interrupted(True)

    def _deliver(self, batch: Batch, answers: list[Answer]) -> None:
        rows, grown = iter(answers), []
        for sequence, piece in zip(batch.sequences, batch.pieces, strict=True):
            first, length, generation = sequence.next_output, sequence.length, self._open.get(sequence.request)
            self.scheduler.advance(sequence, piece)
            for position in range(first, sequence.next_output):
                self._accept(sequence, position, next(rows))
            if generation and sequence.length > length:
                grown.append((generation, sequence))
        if self.observer:
            self.observer(batch, grown)

    def _accept(self, sequence: Sequence, position: int, answer: Answer) -> None:
        generation = self._open.get(sequence.request)
        if generation is None:
            return
        try:
            if isinstance(answer, Failed):
                raise answer.kind(answer.reason)
            if position + 1 < sequence.prompt_length:
                generation.add_prompt_score(answer)
            else:
                self._add_token(generation, sequence, answer)
        except GenerationError as error:
            self.cancel([sequence.request])
            generation.listener(error)

    def _add_token(self, generation: Generation, sequence: Sequence, drawn: Drawn) -> None:
        sequence.append(drawn.token_id)
        sequence.sampler_memory = drawn.memory
        if generation.add_token(sequence.choice, drawn):
            self.scheduler.remove(sequence)
        if generation.finished:
            self._open.pop(sequence.request, None)

    def _fail_all(self, error: GenerationError) -> None:
        with self._lock:
            self.failure = self.failure or error
            generations = list(self._open.copy().values())
        self.cancel(generation.request for generation in generations)
        for generation in generations:
            generation.listener(error)

    def _forget_parent(self) -> None:
        """A forked child has the weights, but not the thread, which may have been in the middle of anything."""
        generations = self._open.values()
        self._start_afresh()
        for generation in generations:
            generation.listener(GenerationError("This request belongs to the process that forked. Make a new one."))


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_engines() -> None:
    """A thread that comes back from native code while Python shuts down would abort the process."""
    for engine in list(_engines):
        engine.close()


def _forget_parents() -> None:
    for engine in _engines:
        engine._forget_parent()


os.register_at_fork(after_in_child=_forget_parents)
