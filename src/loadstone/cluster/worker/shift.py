"""A worker's time in one formation: its links, its cache and the threads that use them."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any

from loadstone.backends.native.collectives import RankLost
from loadstone.cluster.placement import Usage
from loadstone.cluster.threads import start_thread
from loadstone.cluster.wire.messages import AddAdapter, Exhaustion, Fault, Join, Load, Open, portable
from loadstone.cluster.wire.ports import Port
from loadstone.cluster.worker.holdings import Holdings
from loadstone.cluster.worker.pages import Pages
from loadstone.cluster.worker.peers import Halted, Peers
from loadstone.cluster.worker.running import OutOfRoom
from loadstone.cluster.worker.stepping import Stepper, Tally

logger = logging.getLogger(__name__)


class Shift:
    def __init__(
        self, order: Join, port: Port, tell: Callable[[object], None], holdings: Holdings, tally: Tally
    ) -> None:
        self._formation, self._wiring = order.formation, order.wiring
        self._tell, self._holdings, self._tally = tell, holdings, tally
        self._peers = Peers(order, port, tell)
        self._runner = holdings.backend.runner(self._wiring, self._peers)
        self._pages = Pages(self._runner, self._wiring, self._peers, tell)

    def join(self) -> None:
        self._peers.connect()
        with self._with_ranks():
            self._runner.connect()
        self._require_unhalted()

    def load(self, order: Load) -> Usage | None:
        with self._with_ranks():
            return self._holdings.load(order, self._runner)

    def open(self, order: Open) -> None:
        with self._with_ranks():
            self._holdings.open(order.pages, self._runner)
        self._require_unhalted()
        stepper = Stepper(self._runner, self._wiring, self._peers, self._pages, self._tally)
        start_thread("steps", self._guarded, self._step, stepper)
        if self._wiring.sources:
            start_thread("fetch", self._guarded, self._pages.fetch)
        for customer in self._wiring.customers:
            start_thread("pages", self._guarded, self._pages.serve, customer)

    def add_adapter(self, ticket: int, order: AddAdapter) -> None:
        self._holdings.add_adapter(ticket, order, self._runner)

    def halt(self) -> None:
        self._peers.close()  # First, since a sum that is aborted gives nonsense, which must reach nobody.
        self._runner.halt()
        self._pages.wake()

    def _require_unhalted(self) -> None:
        """What was made while the order to halt came must be halted too."""
        if self._peers.halted.is_set():
            self.halt()
            raise Halted

    def _step(self, stepper: Stepper) -> None:
        with self._holdings.in_use:
            stepper.run()

    def _guarded(self, work: Callable[..., None], *arguments: Any) -> None:
        try:
            with self._with_ranks():
                work(*arguments)
        except Halted:
            pass
        except OutOfRoom:
            self._tell(Exhaustion(self._formation))
        except Exception as error:
            logger.exception("The worker could not go on.")
            self._tell(Fault(self._formation, portable(error)))

    @contextlib.contextmanager
    def _with_ranks(self) -> Iterator[None]:
        try:
            yield
        except RankLost as error:
            wiring, lost = self._wiring, self._runner.lost_rank
            others = [peer for peer in (*wiring.ranks, *wiring.paired) if peer != wiring.number]
            if lost is None:
                self._peers.complain(others[0], str(error))
            else:
                self._peers.complain(wiring.ranks[lost])
            raise Halted from None
