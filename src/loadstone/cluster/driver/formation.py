"""The workers of one placement, from their linking until one is lost."""

import copy
import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent import futures
from concurrent.futures import Future
from functools import partial
from typing import Any

from loadstone.cluster.driver.executor import LaneExecutor
from loadstone.cluster.driver.remote import Remote
from loadstone.cluster.lanes import Lane
from loadstone.cluster.placement import Placement, WorkerStatus
from loadstone.cluster.threads import in_thread
from loadstone.cluster.wire.links import Link, LinkBroken
from loadstone.cluster.wire.messages import Halt, Join, label
from loadstone.cluster.wire.pulse import Patience
from loadstone.cluster.wire.wiring import Wiring


class Formation:
    def __init__(
        self, number: int, placement: Placement, wirings: list[Wiring], remotes: list[Remote], patience: Patience
    ) -> None:
        self.number, self.placement, self.wirings, self.remotes = number, placement, wirings, remotes
        self.executors: list[LaneExecutor] = []
        self._patience, self._lock = patience, threading.RLock()
        self._ended: Future[Exception] = Future()

    @property
    def has_ended(self) -> bool:
        return self._ended.done()

    def wait(self, awaited: Iterable[Future[Any]], meanwhile: Callable[[], None] = lambda: None) -> None:
        """Raises the first error, or the one that ends the formation."""
        pending = set(awaited)
        while pending and not self.has_ended:
            done, _ = futures.wait({*pending, self._ended}, self._patience.beat, futures.FIRST_COMPLETED)
            for future in done:
                future.result()
            pending -= done
            meanwhile()
        self._raise_if_ended()

    def link(self) -> tuple[Lane, ...]:
        """Connect the workers with each other and with the lanes' executors."""
        addresses = {number: remote.address for number, remote in enumerate(self.remotes)}
        dialled = [in_thread("dial", self._dial, remote) for remote in self.remotes]
        self.wait(dialled)
        links = [each.result() for each in dialled]
        with self._lock:  # So that no worker hears of the formation after its end.
            self._raise_if_ended()
            for lane in range(len(self.placement)):
                own = [each for each in self.wirings if each.lane == lane]
                sampling = next(self.remotes[each.number] for each in own if each.samples)
                own_links = {self.remotes[each.number]: links[each.number] for each in own}
                on_break = partial(self._note_break, sampling, "has died")
                self.executors.append(LaneExecutor(lane, own_links, sampling, on_break))
            joined = [
                remote.order(Join(self.number, each, {peer: addresses[peer] for peer in each.links}, self._patience))
                for remote, each in zip(self.remotes, self.wirings, strict=True)
            ]
        self.wait(joined)
        lanes = zip(self.executors, self.placement, strict=True)
        return tuple(Lane(executor, lane.pages, lane.role, len(lane.stages)) for executor, lane in lanes)

    def end(self, error: Exception) -> None:
        with self._lock:
            if self.has_ended:
                return
            for executor in self.executors:  # First: a rank that halts lets the others' sums end, with nonsense.
                executor.stop_listening(error)
            for remote in self.remotes:
                remote.forget_orders()
                remote.tell(Halt())
            self._ended.set_result(error)
        for executor in self.executors:
            executor.fail(error)

    def status(self) -> list[WorkerStatus]:
        return [self._status(*each) for each in zip(self.remotes, self.wirings, strict=True) if not each[0].fault]

    def _status(self, remote: Remote, wiring: Wiring) -> WorkerStatus:
        told, role = remote.report, self.placement[wiring.lane].role
        figures = told.weight_bytes, told.resident_bytes, told.steps, told.busy_seconds, told.step_seconds
        return WorkerStatus(remote.post, role, wiring.lane, wiring.stage, remote.process_id, *figures, told.system)

    def _dial(self, remote: Remote) -> Link:
        try:
            return remote.dial(label(self.number, "steps"))
        except LinkBroken:
            self._note_break(remote, "cannot be reached")
            raise copy.copy(self._ended.result()) from None

    def _note_break(self, remote: Remote, fault: str) -> None:
        with self._lock:
            if not self.has_ended:
                remote.give_up(fault)

    def _raise_if_ended(self) -> None:
        if self.has_ended:
            raise copy.copy(self._ended.result())


def joint_progress(remotes: Sequence[Remote], weight_bytes: Sequence[int]) -> tuple[str, int, int]:
    """One activity at a time: comparing or sending while any worker is at that, and otherwise loading."""
    told = [remote.report.progress or ("", 0, 0) for remote in remotes]
    if early := next((activity for activity, done, total in told if activity != "Loading" and done < total), None):
        alike = [each for each in told if each[0] == early]
        return early, sum(done for _, done, _ in alike), sum(total for _, _, total in alike)
    pairs = zip(told, weight_bytes, strict=True)
    loaded = sum(size * done // total for (activity, done, total), size in pairs if activity == "Loading" and total)
    return "Loading", loaded, sum(weight_bytes)
