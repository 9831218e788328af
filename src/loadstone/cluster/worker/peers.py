"""A worker's links in one formation, and the heartbeat between it and its peers."""

import contextlib
import socket
import threading
from collections.abc import Callable, Iterator

from loadstone.cluster.threads import start_thread
from loadstone.cluster.wire.links import Link, LinkBroken
from loadstone.cluster.wire.messages import Complaint, Join, label
from loadstone.cluster.wire.ports import Port


class Halted(Exception):
    """The formation has ended, or is about to: the driver has been told why."""


class Peers:
    """A worker only complains of a peer. If it also hung up on others, they would blame it."""

    def __init__(self, order: Join, port: Port, tell: Callable[[object], None]) -> None:
        self.links: dict[int, Link] = {}
        """By the peer's number. The worker's own stands for the driver."""
        self.halted = threading.Event()
        self._order, self._port, self._tell = order, port, tell
        self._own = order.wiring.number
        self._pulses: dict[int, Link] = {}

    def connect(self) -> None:
        formation, purposes = self._order.formation, self._order.wiring.links
        self._port.turn_away(lambda other: int(other.split()[0]) < formation)
        # A port greets callers by itself, so calling first and accepting afterwards cannot deadlock.
        for peer in sorted(purposes, key=lambda peer: peer < self._own):
            with self.blaming(peer):
                self.links[peer] = self._link(peer, purposes[peer])
                self._pulses[peer] = self._link(peer, "pulse")
        with self.blaming(self._own):
            self.links[self._own] = self._port.accept(label(formation, "steps"), self._order.patience.start)
        if self.halted.is_set():
            self.close()
            raise Halted
        if self._pulses:
            start_thread("pulse", self._beat)

    @contextlib.contextmanager
    def blaming(self, peer: int) -> Iterator[None]:
        try:
            yield
        except LinkBroken:
            self.complain(peer)
            raise Halted from None

    def complain(self, peer: int, detail: str = "") -> None:
        if not self.halted.is_set():
            self._tell(Complaint(self._order.formation, peer, detail))

    def close(self) -> None:
        self.halted.set()
        for link in [*self.links.copy().values(), *self._pulses.copy().values()]:
            link.close()

    def _link(self, peer: int, purpose: str) -> Link:
        order = self._order
        if self.halted.is_set():
            raise LinkBroken("the formation has ended")
        if self._own < peer:
            return self._port.dial(order.addresses[peer], label(order.formation, purpose, self._own))
        return self._port.accept(label(order.formation, purpose, peer), order.patience.start)

    def _beat(self) -> None:
        """On links of its own, which no step or transfer can fill."""
        patience, silent = self._order.patience, dict.fromkeys(self._pulses, 0)
        while not self.halted.wait(patience.beat):
            for peer, link in self._pulses.items():
                silent[peer] += 1
                with contextlib.suppress(OSError):
                    link.socket.send(b".", socket.MSG_DONTWAIT)
                    if link.socket.recv(4096, socket.MSG_DONTWAIT):
                        silent[peer] = 0
                if silent[peer] == patience.beats + 1:
                    self.complain(peer)
