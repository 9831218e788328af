"""What a worker keeps from one formation to the next: its back end, and the weights in it."""

import threading
from collections.abc import Sequence
from functools import partial
from typing import Any

from loadstone.checkpoint.system_errors import reading_weights
from loadstone.cluster.placement import Usage
from loadstone.cluster.supply.delivery import Delivery
from loadstone.cluster.supply.manifest import Request
from loadstone.cluster.wire.links import Link, LinkBroken
from loadstone.cluster.wire.messages import AddAdapter, Check, Load
from loadstone.cluster.worker.running import MORE_MEMORY, Backend, Runner

_reading = partial(reading_weights, for_memory=MORE_MEMORY, passing=(LinkBroken,))


class Holdings:
    def __init__(self, backend: Backend, supply: Link) -> None:
        self.backend, self.weight_bytes = backend, 0
        self.progress: tuple[str, int, int] | None = None
        self.in_use = threading.Lock()
        """Held by whoever checks, loads or steps, which may still be for a formation that has ended."""
        self._supply, self._asking = supply, threading.Lock()
        self._delivery: Delivery | None = None
        """Until the weights are loaded."""

    def check(self, ticket: int, order: Check) -> None:
        with self.in_use:
            self._node, self._threads = order.node, order.threads
            self._delivery = Delivery(order.manifest, order.node, partial(self._ask, ticket), self._note)

    def load(self, order: Load, runner: Runner) -> Usage | None:
        with self.in_use, _reading("the weights"):
            if self._delivery:
                self.weight_bytes = self.backend.load(self._delivery.receive(self._note), self._threads, self._note)
                self._delivery = None
            return runner.rehearse(order)

    def open(self, pages: Sequence[int], runner: Runner) -> None:
        with self.in_use, _reading("the weights"):
            runner.open(pages)

    def add_adapter(self, ticket: int, order: AddAdapter, runner: Runner) -> None:
        with _reading("the adapter"):
            runner.add_adapter(order.number, Delivery(order.manifest, self._node, partial(self._ask, ticket)).receive())

    def _ask(self, ticket: int, request: Request) -> Any:
        with self._asking:
            self._supply.send((ticket, request))
            if isinstance(reply := self._supply.receive(), Exception):
                raise reply
            return reply

    def _note(self, activity: str, done: int, total: int) -> None:
        self.progress = activity, done, total
