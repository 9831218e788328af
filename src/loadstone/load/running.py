"""Sends each request when it is due and a client is free."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass

from loadstone.load.settings import LoadSettings
from loadstone.load.stream import Record
from loadstone.load.target import Target
from loadstone.load.workload import Job, jobs


@dataclass(frozen=True)
class Run:
    settings: LoadSettings
    url: str
    model: str
    started: float
    records: list[Record]
    """Of the requests that ended, in the order in which they arrived."""
    interrupted: bool = False

    @property
    def answered(self) -> list[Record]:
        return [record for record in self.records if not record.failure]

    @property
    def seconds(self) -> float:
        return max((record.ended for record in self.records), default=self.started) - self.started


def run_load(settings: LoadSettings, on_end: Callable[[], object] = lambda: None) -> Run:
    """`on_end` is called as each request ends, from any thread. Ctrl-C gives the run so far."""
    target, free = Target(settings), threading.Semaphore(settings.most_open)
    sent: list[Future[Record]] = []

    def client(job: Job, record: Record, outcome: Future[Record]) -> None:
        try:
            target.ask(job, record)
            on_end()
            outcome.set_result(record)
        except Exception as error:
            outcome.set_exception(error)
        finally:
            free.release()

    started, interrupted = time.perf_counter(), False
    try:
        for job in jobs(settings):
            if job.arrival is None:
                free.acquire()
                record = Record(time.perf_counter(), job.max_tokens)
            else:
                # Its clock starts when it is due, so that a cap on clients cannot hide a server that falls behind.
                record = Record(started + job.arrival, job.max_tokens)
                time.sleep(max(0, record.arrived - time.perf_counter()))
                record.was_held = not free.acquire(blocking=False) and free.acquire()
            sent.append(Future())
            # Not a pool, whose threads would keep the process alive after Ctrl-C.
            threading.Thread(target=client, args=(job, record, sent[-1]), daemon=True).start()
        for outcome in sent:
            outcome.result()
    except KeyboardInterrupt:
        interrupted = True
    records = [outcome.result() for outcome in sent if outcome.done()]
    return Run(settings, target.url, target.model, started, records, interrupted)
