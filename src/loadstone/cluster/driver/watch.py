"""The driver's heartbeat, and what it does about a worker that is lost."""

import logging
import queue
import time
from collections.abc import Callable

from loadstone.checkpoint import printable
from loadstone.cluster.driver.blame import Inquiry
from loadstone.cluster.driver.formation import Formation
from loadstone.cluster.driver.remote import Remote, Trouble
from loadstone.cluster.lanes import WorkerLost
from loadstone.cluster.placement import Post
from loadstone.cluster.threads import start_thread
from loadstone.cluster.wire.messages import Complaint, Exhaustion, Fault
from loadstone.cluster.wire.pulse import Patience

logger = logging.getLogger(__name__)


class Exhausted(WorkerLost):
    """Only the caches are lost. The worker lives, with its weights."""


class Watch:
    """All of its work is done in one thread, so the other threads only leave word."""

    def __init__(
        self, patience: Patience, on_loss: Callable[[WorkerLost, Post], None], on_beat: Callable[[], None]
    ) -> None:
        self._patience, self._on_loss, self._on_beat = patience, on_loss, on_beat
        self._events: queue.SimpleQueue[Formation | tuple[Remote, Trouble | None] | None]
        self._events = queue.SimpleQueue()
        self._formation: Formation | None = None
        self._inquiry = Inquiry([], patience)
        start_thread("watch", self._run)

    def follow(self, formation: Formation) -> None:
        self._events.put(formation)

    def note(self, remote: Remote, message: Trouble | None) -> None:
        self._events.put((remote, message))

    def close(self) -> None:
        self._events.put(None)

    def _run(self) -> None:
        due = time.monotonic()
        while True:
            try:
                match self._events.get(timeout=max(due - time.monotonic(), 0)):
                    case None:
                        return
                    case Formation() as formation:
                        self._formation, self._inquiry = formation, Inquiry(formation.remotes, self._patience)
                    case (remote, message):
                        self._heed(remote, message)
            except queue.Empty:
                due = time.monotonic() + self._patience.beat
                self._beat()
            self._judge()

    def _heed(self, remote: Remote, message: Trouble | None) -> None:
        if message and (formation := self._formation) and message.formation == formation.number:
            match message:
                case Fault():
                    formation.end(message.error)
                case Complaint():
                    self._inquiry.hear(remote, message.about, message.detail)
                case Exhaustion() if not formation.has_ended:
                    where = printable(remote.post.node.label)
                    self._end(formation, Exhausted(f"The worker on node {where} ran out of memory."), remote.post)

    def _beat(self) -> None:
        for remote in self._formation.remotes if self._formation else ():
            if not remote.fault:
                remote.beat()
        self._inquiry.beat()
        self._on_beat()

    def _judge(self) -> None:
        if not (formation := self._formation):
            return
        if not formation.has_ended and (verdict := self._inquiry.verdict()):
            remote, fault = verdict
            remote.fault = fault
            self._end(formation, WorkerLost(f"The worker on node {remote.name} {fault}."), remote.post)
        for remote in formation.remotes:
            if remote.fault:
                remote.end()

    def _end(self, formation: Formation, error: WorkerLost, post: Post) -> None:
        try:
            self._on_loss(error, post)
        except Exception:
            logger.exception("A lost worker could not be reported.")
        formation.end(WorkerLost(*error.args))
