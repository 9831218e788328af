"""A worker process. Ray makes it and calls `introduce`; all else comes over its links."""

import logging
import os
import socket
import sys
from collections.abc import Callable
from functools import partial
from importlib.metadata import version

import psutil

from loadstone.backends.builds import INSTALL_EXTRA
from loadstone.backends.native import Machine
from loadstone.cluster.hosts import Node
from loadstone.cluster.placement import Usage
from loadstone.cluster.settings import DeviceSettings
from loadstone.cluster.threads import start_thread
from loadstone.cluster.wire import messages
from loadstone.cluster.wire.links import Link, LinkBroken
from loadstone.cluster.wire.messages import (
    AddAdapter,
    Check,
    Done,
    Halt,
    Join,
    Load,
    Open,
    Order,
    Ping,
    Report,
    portable,
)
from loadstone.cluster.wire.ports import Address, Port
from loadstone.cluster.worker.holdings import Holdings
from loadstone.cluster.worker.natively import NativeBackend
from loadstone.cluster.worker.peers import Halted
from loadstone.cluster.worker.remarks import warnings_told
from loadstone.cluster.worker.running import Backend
from loadstone.cluster.worker.shift import Shift
from loadstone.cluster.worker.stepping import Tally
from loadstone.errors import LoadstoneError, SettingsError

logger = logging.getLogger(__name__)

_DRIVER_SECONDS = 300
_UNACKNOWLEDGED_MILLISECONDS = 30_000


class Worker:
    def __init__(self, node: Node, secret: bytes, devices: DeviceSettings) -> None:
        self._backend = self._backend_for(node, devices)
        try:
            self.port = Port(node.address, secret)
        except OSError as error:
            raise SettingsError(
                f"It cannot listen at {node.address}: {error.strerror}. Give the node an address of its own machine."
            ) from None
        self._links: list[Link] = []
        self._shift: Shift | None = None
        self._tally, self._process = Tally(), psutil.Process()
        self._is_closed = False

    def introduce(self) -> tuple[str, Address, int, str]:
        """Plain values, with the version first, so that a driver of any version can read them."""
        introduction = version("loadstone"), self.port.address, os.getpid(), Machine(1).instruction_set
        start_thread("control", self._serve)
        return introduction

    def close(self) -> None:
        self._is_closed = True
        self.port.close()
        for link in self._links:
            link.close()
        self._halt()

    def leave(self) -> None:
        """At once: other threads may be deep in native code."""
        os._exit(0)

    def _backend_for(self, node: Node, devices: DeviceSettings) -> Backend:
        if node.chip is None:
            return NativeBackend()
        try:
            from loadstone.cluster.devices.backend import TorchBackend
        except ImportError as error:
            raise SettingsError(f"It cannot run torch: {error}. {INSTALL_EXTRA}") from None
        return TorchBackend(node, node.chip, devices, lambda: self.leave())

    def _serve(self) -> None:
        try:
            for label in (messages.CONTROL, messages.SUPPLY):
                self._links.append(self.port.accept(label, _DRIVER_SECONDS))
            self._control, supply = self._links
            if hasattr(socket, "TCP_USER_TIMEOUT"):  # Keep-alives are not sent while a reply is on its way.
                option = socket.TCP_USER_TIMEOUT
                self._control.socket.setsockopt(socket.IPPROTO_TCP, option, _UNACKNOWLEDGED_MILLISECONDS)
            self._holdings = Holdings(self._backend, supply)
            with warnings_told(self._control.post):
                while not self._is_closed:
                    self._heed(self._control.receive())
        except LinkBroken:
            pass
        except Exception:
            logger.exception("The worker has stopped.")
        self.close()
        self.leave()

    def _heed(self, message: Ping | Halt | tuple[int, Order]) -> None:
        """Nothing here waits, so the heartbeat goes on whatever the worker does."""
        match message:
            case Ping():
                self._report()
            case Halt():
                self._halt()
            case (ticket, order):
                start_thread("order", self._obey, ticket, self._work_for(ticket, order))

    def _work_for(self, ticket: int, order: Order) -> Callable[[], Usage | None]:
        if isinstance(order, Join):
            self._shift = Shift(order, self.port, self._control.post, self._holdings, self._tally)
        if not (shift := self._shift):  # It was sent just as its formation ended.
            return _too_late
        match order:
            case Join():
                return shift.join
            case Check():
                return partial(self._holdings.check, ticket, order)
            case Load():
                return partial(shift.load, order)
            case Open():
                return partial(shift.open, order)
            case AddAdapter():
                return partial(shift.add_adapter, ticket, order)

    def _obey(self, ticket: int, work: Callable[[], Usage | None]) -> None:
        try:
            usage = work()
        except (Halted, LinkBroken):  # The supply link's, and the driver sees that too.
            return
        except Exception as error:
            if not isinstance(error, LoadstoneError):
                logger.exception("The worker could not do as it was told.")
            self._control.post(Done(ticket, portable(error)))
            return
        self._report()
        self._control.post(Done(ticket, usage=usage))

    def _halt(self) -> None:
        shift, self._shift = self._shift, None
        if shift:
            shift.halt()

    def _report(self) -> None:
        holdings, resident = self._holdings, self._process.memory_info().rss
        figures = self._tally.figures()
        self._control.post(Report(holdings.weight_bytes, resident, *figures, holdings.progress, sys.platform))


def _too_late() -> None:
    raise Halted
