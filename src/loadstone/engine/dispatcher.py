"""Decides what each lane does next. It has no threads or tensors, so the planner drives it as the engine does.

Take a job from `next_job`, hand it to its lane, and call `begin`. Once it is done, and the drawn tokens are appended
to their sequences, and those that have ended are removed, call `finish`. A lane's runs finish in order.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from loadstone.cluster.lanes import Lane, PagePairs
from loadstone.engine.batch import Batch
from loadstone.engine.pages import PagePool
from loadstone.engine.scheduler import Queue, Scheduler
from loadstone.engine.sequence import Sequence


@dataclass(eq=False, slots=True)
class Run:
    lane: Lane
    batch: Batch


@dataclass(frozen=True, eq=False)
class Move:
    """A decode lane pulls the state of a sequence whose prompt has been read."""

    lane: Lane
    source: Lane
    sequence: Sequence
    pages: PagePairs
    source_tables: list[list[int]]


Job = Run | Move


@dataclass
class _Station:
    scheduler: Scheduler
    runs: int = 0
    incoming: set[Sequence] = field(default_factory=set)

    @property
    def load(self) -> int:
        return len(self.scheduler.running) + len(self.incoming)


class Dispatcher:
    def __init__(self, lanes: tuple[Lane, ...], new_scheduler: Callable[[Lane], Scheduler]) -> None:
        self.lanes = lanes
        self.waiting: Queue = OrderedDict()
        self.open_jobs: set[Job] = set()
        self._stations = {lane: _Station(new_scheduler(lane)) for lane in lanes}
        self._sequences: dict[Sequence, None] = {}  # Oldest first.
        self._parked: OrderedDict[Sequence, Lane] = OrderedDict()  # These keep their pages until they are pulled.
        self._readers = [lane for lane in lanes if lane.role != "decode"]
        self._decoders = [lane for lane in lanes if lane.role == "decode"]
        for lane, station in self._stations.items():
            station.scheduler.join(self.waiting, lane.depth, admits=lane.role != "decode")

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self._sequences

    @property
    def idle(self) -> bool:
        return not (self._sequences or self.open_jobs)

    @property
    def running(self) -> int:
        return len(self._sequences) - len(self.waiting)

    @property
    def preemptions(self) -> int:
        return sum(station.scheduler.preemptions for station in self._stations.values())

    @property
    def pools(self) -> list[PagePool]:
        return [pool for station in self._stations.values() for pool in station.scheduler.cache.pools]

    def scheduler(self, lane: Lane) -> Scheduler:
        return self._stations[lane].scheduler

    def add(self, sequence: Sequence) -> None:
        self._sequences[sequence] = None
        self._stations[self._readers[0]].scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished or cancelled sequence. Doing so twice is harmless."""
        self._sequences.pop(sequence, None)
        if lane := self._parked.pop(sequence, None):
            self._stations[lane].scheduler.cache.release(sequence)
        for station in self._stations.values():
            station.scheduler.remove(sequence)

    def next_job(self) -> Job | None:
        """None, if nothing can start before a job finishes or a sequence is added."""
        if self._parked and (move := self._next_move()):
            return move
        for lane in self.lanes if len(self.lanes) == 1 else (*self._decoders, *self._readers_by_prefix()):
            station = self._stations[lane]
            if station.runs < lane.depth and (batch := station.scheduler.schedule()).pieces:
                return Run(lane, batch)
        return self._next_move()  # Preemption may have made room.

    def run_ahead_of(self, run: Run) -> Run | None:
        """The next, while that one is open. Call `begin` only when that one is finished and this one is settled."""
        batch = self.scheduler(run.lane).schedule(ahead_of=run.batch)
        return Run(run.lane, batch) if batch.pieces else None

    def begin(self, job: Job) -> None:
        """A run's pages count as written from here on, since whatever reads or reuses them comes after it."""
        self.open_jobs.add(job)
        if isinstance(job, Run):
            station = self._stations[job.lane]
            station.runs += 1
            for sequence, piece in zip(job.batch.sequences, job.batch.pieces, strict=True):
                station.scheduler.advance(sequence, piece)
                sequence.unanswered += piece.outputs

    def finish(self, job: Job) -> None:
        self.open_jobs.remove(job)
        station = self._stations[job.lane]
        if isinstance(job, Move):
            self._stations[job.source].scheduler.cache.release_tables(job.source_tables)
            station.incoming.remove(job.sequence)
            station.scheduler.take_in(job.sequence)
            if job.sequence not in self._sequences:
                station.scheduler.remove(job.sequence)
            return
        station.runs -= 1
        for sequence, piece in zip(job.batch.sequences, job.batch.pieces, strict=True):
            sequence.unanswered -= piece.outputs
            if job.lane.role == "prefill" and piece.outputs and station.scheduler.give_out(sequence):
                self._parked[sequence] = job.lane

    def abandon(self) -> list[Sequence]:
        """The caches and all open jobs are lost. These can be added elsewhere, and go on from their last tokens."""
        for sequence in self._sequences:
            sequence.forget_state()
        return list(self._sequences)

    def _readers_by_prefix(self) -> list[Lane]:
        free = [lane for lane in self._readers if self._stations[lane].runs < lane.depth]
        if len(free) > 1 and (first := next(iter(self.waiting), None)):
            stations = self._stations
            free.sort(key=lambda lane: (stations[lane].load, -stations[lane].scheduler.cache.reusable_pages(first)))
        return free

    def _next_move(self) -> Move | None:
        if not self._parked:
            return None
        sequence, source = next(iter(self._parked.items()))
        tables = sequence.page_tables
        for lane in sorted(self._decoders, key=lambda each: self._stations[each].load):
            station = self._stations[lane]
            if station.load >= station.scheduler.max_sequences:
                continue
            # A page is left for each of the others, or the newcomer would soon be the one to be preempted.
            if (pages := station.scheduler.cache.take_over(sequence, spare=station.load)) is not None:
                del self._parked[sequence]
                station.incoming.add(sequence)
                return Move(lane, source, sequence, pages, tables)
        return None
