"""The loop that serves all requests together, in a thread that exists only while there is work."""

import logging
import math
import queue
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Any

from loadstone.backends.native import FileFault
from loadstone.cluster.lanes import Fleet, Lane, OutOfMemory, Overlap, Unavailable, WorkerLost
from loadstone.engine import lifetime
from loadstone.engine.batch import Batch
from loadstone.engine.dispatcher import Dispatcher, Job, Move, Run
from loadstone.engine.generation import Generation, Listener
from loadstone.engine.requests import Request, RequestMaker
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.settings import EngineSettings
from loadstone.engine.speculation.guess import Guess
from loadstone.engine.speculation.speculator import Speculator
from loadstone.errors import GenerationError
from loadstone.sampling.draw import Answer, Failed
from loadstone.text import Tokenizer

logger = logging.getLogger(__name__)

_MOST_LOSSES = 6
_ADAPTER_LOST = (
    "The workers were loaded anew, and this adapter's files have changed or gone since they were first read. "
    "Restart the server, or in Python pass load_inplace=True."
)
_MORE_ROOM = "End other programs that use it, or lower gpu_memory_utilization, which leaves more room beside the cache."
_SECONDS_BETWEEN_WARNINGS = 600

Observer = Callable[[Batch, list[tuple[Generation, Sequence]]], None]
"""Called in the engine's thread after each step, with an answer for each token that it gained."""


class Engine:
    """`submit`, `cancel` and `close` may be called from any thread. Only the engine's own runs the dispatcher."""

    def __init__(
        self,
        *,
        settings: EngineSettings,
        fleet: Fleet,
        new_scheduler: Callable[[Lane], Scheduler],
        tokenizer: Tokenizer,
        requests: RequestMaker,
        sampling_defaults: Mapping[str, Any],
        max_model_len: int,
        speculator: Speculator | None = None,
    ) -> None:
        self.settings, self.tokenizer, self.requests = settings, tokenizer, requests
        self.sampling_defaults, self.max_model_len = sampling_defaults, max_model_len
        self.observer: Observer | None = None
        self.fleet, self._new_scheduler, self.speculator = fleet, new_scheduler, speculator
        self._failure: GenerationError | None = None
        self._earlier_preemptions, self._warned = 0, -math.inf
        self._start_afresh(fleet.lanes())
        lifetime.attend(self)

    def _start_afresh(self, lanes: tuple[Lane, ...]) -> None:
        self.dispatcher = Dispatcher(lanes, self._new_scheduler)
        if self.speculator:
            self.speculator.forget_all()
        self._news: queue.SimpleQueue[tuple[Job, Future[Any]] | None] = queue.SimpleQueue()  # None only wakes it.
        self._lock = threading.Lock()
        self._thread: threading.Thread | None = None
        self._open: dict[Request, Generation] = {}
        self._arrived: list[Generation] = []
        self._dropped: deque[Generation] = deque()
        self._in_step: list[Request] = []
        self._awaited: tuple[Run, Callable[[], list[Answer]]] | None = None  # The open step of a lane that overlaps.

    @property
    def failure(self) -> GenerationError | None:
        """Set for good when the engine has died or was closed, and for as long as it lacks a node."""
        return self._failure or self.fleet.outage

    @property
    def has_stopped(self) -> bool:
        """For good, and not only until a node returns."""
        return self._failure is not None

    @property
    def lanes(self) -> tuple[Lane, ...]:
        return self.dispatcher.lanes

    @property
    def preemptions(self) -> int:
        return self._earlier_preemptions + self.dispatcher.preemptions

    @property
    def waiting(self) -> int:
        """How many answers have no place in the batch yet."""
        return len(self.dispatcher.waiting) + sum(len(generation.sequences) for generation in self._arrived)

    def submit(self, requests: Iterable[Request], listener: Listener, stream: bool) -> None:
        """Queue these together. With `stream`, the listener hears of each token; without, of each whole result."""
        generations = [Generation(request, self.tokenizer, listener, stream) for request in requests]
        with self._lock:
            if failure := self.failure:
                raise type(failure)(str(failure))
            self._thread = self._thread or self._start_thread()
            self._open |= {generation.request: generation for generation in generations}
            self._arrived += generations
        self._news.put(None)

    def cancel(self, requests: Iterable[Request]) -> None:
        """Stop working on these, in the middle of a step if it serves no others. Finished ones are passed over.

        This takes no lock: the garbage collector calls it for a dropped stream, even in a thread that holds one.
        """
        for request in requests:
            if generation := self._open.get(request):
                self._dropped.append(generation)  # First, so that what is no longer open is never scheduled again.
                self._open.pop(request, None)
                self._news.put(None)
        self._interrupt_if_unwanted()

    def close(self) -> None:
        """Fail all open requests, end any workers, and wait for the thread to end."""
        self._fail_all(GenerationError("The engine was shut down."))
        self.fleet.close()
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
            while self._take_requests():
                try:
                    self._work()
                    while not (self._arrived or self._dropped or self.dispatcher.idle):
                        self._work()
                except WorkerLost as loss:
                    self._replace_lanes(self.lanes)
                    self._give_up_on_the_stuck(loss)
                except Unavailable as outage:
                    self._fail_open(outage)
                    self._replace_lanes(self.lanes)
        except FileFault as fault:
            logger.error("The engine has stopped: %s", fault)
            self._fail_all(GenerationError(f"The engine has stopped: {fault}"))
        except Exception as error:
            logger.exception("The engine has stopped.")
            self._fail_all(GenerationError(f"The engine has stopped after an internal error: {error!r}. Restart it."))

    def _take_requests(self) -> bool:
        """Returns whether there is any work."""
        with self._lock:
            if self._thread is not threading.current_thread():  # Ctrl-C came while this one was being started.
                return False
            for generation in self._arrived:
                for sequence in generation.sequences:
                    self.dispatcher.add(sequence)
            self._arrived = []
            while self._dropped:
                for sequence in self._dropped.popleft().sequences:
                    self._remove(sequence)
            if self.dispatcher.idle:
                self._thread = None
            return not self.dispatcher.idle

    def _remove(self, sequence: Sequence) -> None:
        self.dispatcher.remove(sequence)
        if self.speculator:
            self.speculator.forget(sequence)

    def _work(self) -> None:
        """Start a job, or wait for news if none can start. Then finish all that are done."""
        if (lanes := self.fleet.lanes()) is not self.dispatcher.lanes:
            self._hear_all()  # A job that was open raises the loss, which is then held against its requests.
            self._replace_lanes(lanes)
        elif lanes[0].lost_adapters and (orphans := self._without_their_adapters()):
            for sequence in orphans:
                self._fail(sequence.request, GenerationError(_ADAPTER_LOST))
        elif job := self._run_ahead_of(self._awaited[0]) if self._awaited else self.dispatcher.next_job():
            try:
                self._start(job)
            except OutOfMemory as shortage:
                assert isinstance(job, Run), "a move only fills pages that exist"
                self._back_off(job, shortage)
        elif self._awaited:
            self._hear_awaited()
        else:
            self._hear(self._news.get())
        self._hear_all()

    def _hear_all(self) -> None:
        while not self._news.empty():
            self._hear(self._news.get())

    def _replace_lanes(self, lanes: tuple[Lane, ...]) -> None:
        sequences, self._awaited = self.dispatcher.abandon(), None
        if self.speculator:
            self.speculator.forget_steps()
        self._earlier_preemptions += self.dispatcher.preemptions
        self.dispatcher = Dispatcher(lanes, self._new_scheduler)
        for sequence in sequences:
            self.dispatcher.add(sequence)

    def _give_up_on_the_stuck(self, loss: WorkerLost) -> None:
        """A request that takes its worker down each time would otherwise be tried for ever."""
        for sequence in self.dispatcher.waiting:
            if sequence.losses >= _MOST_LOSSES:
                tries = f"This request was begun {sequence.losses} times, and each time a worker was lost."
                fix = "Check that node's memory, or shorten the prompt."
                self._fail(sequence.request, Unavailable(f"{tries} {loss} {fix}"))

    def _without_their_adapters(self) -> list[Sequence]:
        lost = self.lanes[0].lost_adapters
        return [sequence for sequence in self.dispatcher.waiting if sequence.request.adapter in lost]

    def _start(self, job: Job) -> None:
        future: Future[Any]
        if isinstance(job, Move):
            self._note_time([job.sequence], "migration_start_time")
            future = job.lane.executor.pull(job.source.executor, job.pages)
        elif job.lane.overlap:
            self._start_overlapping(job, job.lane.overlap)
            return
        else:
            if job.lane.role == "decode":
                self._note_time(job.batch.sequences, "decoding_start_time")
            if self.speculator:
                self.speculator.extend(job, self.dispatcher.scheduler(job.lane))
            self._enter_step(job)
            future = job.lane.executor.submit(job.batch.step, job.batch.asks)
            self._in_step = []
            if future.done() and future.result() is None:
                if self.speculator:
                    self.speculator.forget_steps()
                return
        self.dispatcher.begin(job)
        if future.done() and len(self.dispatcher.open_jobs) == 1:
            self._hear((job, future))
        else:
            future.add_done_callback(lambda done: self._news.put((job, done)))

    def _enter_step(self, run: Run) -> None:
        run.lane.executor.set_interrupted(False)
        self._in_step = [sequence.request for sequence in run.batch.sequences]
        self._interrupt_if_unwanted()

    def _run_ahead_of(self, run: Run) -> Run | None:
        """After guesses, nobody knows yet where the next step begins."""
        waits = run.batch.guesses or (self.speculator and self.speculator.wants_tokens)
        return None if waits else self.dispatcher.run_ahead_of(run)

    def _start_overlapping(self, run: Run, overlap: Overlap) -> None:
        """The step before is delivered while this one's pass runs, and only then is this one's sampling enqueued."""
        batch, scheduler = run.batch, self.dispatcher.scheduler(run.lane)
        if self.speculator and not batch.is_ahead:
            self.speculator.extend(run, scheduler)
        self._enter_step(run)
        has_started = overlap.start(batch.step)
        self._in_step = []
        self._hear_awaited()
        asks = batch.settle() if batch.is_ahead else batch.asks
        if has_started and batch.pieces:
            self._awaited = run, overlap.sample(asks)
            if self.speculator and batch.is_ahead:
                self.speculator.extend(run, scheduler)
            self.dispatcher.begin(run)
        elif self.speculator:
            self.speculator.forget_steps()

    def _hear_awaited(self) -> None:
        if self._awaited:
            (run, answers), self._awaited = self._awaited, None
            self._deliver(run, answers())
            self.dispatcher.finish(run)

    def _back_off(self, run: Run, shortage: OutOfMemory) -> None:
        """The step never began, so it left no trace. One that ran ahead may not have been needed, and fails nobody."""
        self._in_step = []
        self._hear_awaited()
        if self.speculator:
            self.speculator.forget_steps()
        self.dispatcher.scheduler(run.lane).shrink(run.batch)
        if time.monotonic() - self._warned > _SECONDS_BETWEEN_WARNINGS:
            self._warned = time.monotonic()
            logger.warning("%s Steps are smaller while that lasts, and some requests wait. %s", shortage, _MORE_ROOM)
        if run.batch.tokens == 1 and not run.batch.is_ahead:
            cause = f"{shortage} There is no room for even the smallest step of this request."
            self._fail(run.batch.sequences[0].request, GenerationError(f"{cause} {_MORE_ROOM}"))

    def _hear(self, news: tuple[Job, Future[Any]] | None) -> None:
        if news is None or news[0] not in self.dispatcher.open_jobs:
            return
        job, answers = news[0], news[1].result()
        if isinstance(job, Move):
            self._note_time([job.sequence], "migration_end_time")
        else:
            self._deliver(job, answers)
        self.dispatcher.finish(job)

    def _note_time(self, sequences: Iterable[Sequence], event: str) -> None:
        for sequence in sequences:
            if (generation := self._open.get(sequence.request)) and getattr(generation.metrics, event) is None:
                setattr(generation.metrics, event, time.time())

    def _interrupt_if_unwanted(self) -> None:
        """Coming too late, this interrupts the next step, which is then just run again."""
        in_step = self._in_step
        if in_step and not any(map(self._open.__contains__, in_step)):
            for lane in self.lanes:
                lane.executor.set_interrupted(True)

    def _deliver(self, run: Run, answers: list[Answer]) -> None:
        batch, rows, grown, answered = run.batch, iter(answers), [], time.perf_counter()
        for sequence, piece in zip(batch.sequences, batch.pieces, strict=True):
            length, generation = sequence.length, self.observer and self._open.get(sequence.request)
            end = piece.start + len(piece.token_ids)
            for position in (end - 1,) if piece.outputs == 1 else range(end - piece.outputs, end):
                self._accept(sequence, position, next(rows))
            if sequence in batch.guesses:
                guess = batch.guesses[sequence][0]
                self._check(guess, end, [next(rows) for _ in guess.tokens], self.dispatcher.scheduler(run.lane))
            if generation:
                grown += [(generation, sequence)] * (sequence.length - length)
        if self.speculator:
            self.speculator.learn(run, answered)
        if self.observer:
            self.observer(batch, grown)

    def _check(self, guess: Guess, start: int, answers: list[Answer], scheduler: Scheduler) -> None:
        """The answer after a guessed token counts only if that very token was drawn, and did not end the text."""
        sequence = guess.sequence
        for position, (token_id, answer) in enumerate(zip(guess.tokens, answers, strict=True), start):
            goes_on = sequence in self.dispatcher and sequence.request in self._open
            if not (goes_on and sequence.length > position and sequence.tokens[position] == token_id):
                return
            guess.kept += 1
            scheduler.keep_guess(sequence)
            self._accept(sequence, position, answer)

    def _accept(self, sequence: Sequence, position: int, answer: Answer) -> None:
        generation = self._open.get(sequence.request)
        if generation is None:
            return
        try:
            if isinstance(answer, Failed):
                raise answer.kind(answer.reason)
            if position + 1 < sequence.prompt_length:
                generation.add_prompt_score(answer)
                return
            sequence.append(answer.token_id)
            sequence.sampler_memory = answer.memory
            if generation.add_token(sequence.choice, answer):
                self._remove(sequence)
                if generation.finished:
                    self._open.pop(sequence.request, None)
        except GenerationError as error:
            self._fail(sequence.request, error)

    def _fail(self, request: Request, error: GenerationError) -> None:
        if generation := self._open.get(request):
            self.cancel([request])
            generation.listener(error)

    def _fail_all(self, error: GenerationError) -> None:
        with self._lock:
            self._failure = self._failure or error
        self._fail_open(error)

    def _fail_open(self, error: GenerationError) -> None:
        with self._lock:
            requests = list(self._open.copy())
        for request in requests:
            self._fail(request, error)

    def forget_parent(self) -> None:
        """A forked child has the weights, but not the thread, which may have been in the middle of anything."""
        generations = self._open.values()
        self._start_afresh(self.lanes)
        for generation in generations:
            generation.listener(GenerationError("This request belongs to the process that forked. Make a new one."))
