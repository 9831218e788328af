"""Cache pages on their way from a prefill worker to a decode worker, in threads beside the steps."""

import queue
import threading
from collections.abc import Callable, Sequence
from functools import partial

from loadstone.cluster.wire.messages import Done, Pull
from loadstone.cluster.wire.wiring import Wiring
from loadstone.cluster.worker.peers import Halted, Peers
from loadstone.cluster.worker.running import Runner
from loadstone.model.regions import Region

_BYTES_AT_ONCE = 4 << 20


class Pages:
    def __init__(self, runner: Runner, wiring: Wiring, peers: Peers, tell: Callable[[object], None]) -> None:
        self._runner, self._wiring, self._peers, self._tell = runner, wiring, peers, tell
        self._pulls: queue.SimpleQueue[Pull | None] = queue.SimpleQueue()
        self._steps, self._stepped = 0, threading.Condition()

    def note_step(self) -> None:
        if self._wiring.customers:
            with self._stepped:
                self._steps += 1
                self._stepped.notify_all()

    def pull(self, order: Pull) -> None:
        """Called between steps, so those that came before have let go of the pages."""
        self._pulls.put(order)

    def wake(self) -> None:
        self._pulls.put(None)
        with self._stepped:
            self._stepped.notify_all()

    def fetch(self) -> None:
        while order := self._pulls.get():
            routes = [each for each in self._wiring.sources[order.lane] if order.pages[each[1].group]]
            for source, region in routes:
                if source not in self._wiring.paired:
                    self._request(source, region, order)
            for source, region in routes:
                with self._peers.blaming(source):
                    self._take(source, region, order)
            self._tell(Done(order.ticket))

    def serve(self, customer: int) -> None:
        with self._peers.blaming(customer):
            while True:
                self._give(customer, *self._peers.links[customer].receive())

    def _request(self, source: int, region: Region, order: Pull) -> None:
        self._peers.links[source].post((order.after, region, [page for page, _ in order.pages[region.group]]))

    def _take(self, source: int, region: Region, order: Pull) -> None:
        link, pages = self._peers.links[source], [page for _, page in order.pages[region.group]]
        if courier := self._runner.couriers.get(source):
            self._request(source, region, order)  # Only now, since it stops its steps until it has been served.
            link.receive()
            courier.receive(region, pages)
            return
        while pages:
            values = link.receive()
            self._runner.import_pages(region, pages[: len(values)], values)
            pages = pages[len(values) :]

    def _give(self, customer: int, after: int, region: Region, pages: Sequence[int]) -> None:
        with self._stepped:  # The driver hears of a step's end from one rank, and this one may be behind.
            self._stepped.wait_for(lambda: self._steps >= after or self._peers.halted.is_set())
        if self._peers.halted.is_set():
            raise Halted
        link, count = self._peers.links[customer], 1
        if courier := self._runner.couriers.get(customer):
            courier.send(region, pages, partial(link.post, "ready"))
            return
        while pages:
            link.send(values := self._runner.export_pages(region, pages[:count]))
            pages, count = pages[count:], max(1, _BYTES_AT_ONCE // values[0].nbytes)
