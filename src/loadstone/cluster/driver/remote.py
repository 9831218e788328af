"""The driver's end of one worker process, from its start to its end."""

import itertools
import logging
import threading
from collections.abc import Callable
from concurrent.futures import Future
from importlib.metadata import version

from loadstone.checkpoint import printable
from loadstone.cluster.hosts import Hosts, Process
from loadstone.cluster.lanes import WorkerLost
from loadstone.cluster.placement import Post, Usage
from loadstone.cluster.settings import DeviceSettings
from loadstone.cluster.supply.manifest import Request
from loadstone.cluster.supply.stock import Offer
from loadstone.cluster.threads import start_thread
from loadstone.cluster.wire.links import Link, LinkBroken
from loadstone.cluster.wire.messages import (
    CONTROL,
    SUPPLY,
    Complaint,
    Done,
    Exhaustion,
    Fault,
    Order,
    Ping,
    Remark,
    Report,
    portable,
)
from loadstone.cluster.wire.ports import Address, dial
from loadstone.cluster.wire.pulse import Patience
from loadstone.cluster.worker.process import Worker
from loadstone.errors import CheckpointError, LoadstoneError, SettingsError

logger = logging.getLogger(__name__)

Trouble = Complaint | Exhaustion | Fault
Notice = Callable[["Remote", Trouble | None], None]
"""Called from any thread, with what a worker said; or with None when it has a `fault`."""


class Remote:
    def __init__(
        self, hosts: Hosts, post: Post, devices: DeviceSettings, secret: bytes, patience: Patience, notice: Notice
    ) -> None:
        """Returns at once."""
        self.post, self.name = post, printable(post.node.name)
        self.fault: str | None = None
        """What became of it, as in "The worker ...". Then it is of no more use."""
        self.silent_beats = 0
        self.report, self.process_id, self.instruction_set = Report(), 0, ""
        self.address: Address = (post.node.address, 0)
        self.is_checked = self.is_loaded = False
        self.started: Future[None] = Future()
        """Like every future here, it is never finished if the worker is lost."""
        self._secret, self._patience, self._notice = secret, patience, notice
        self._lock, self._tickets = threading.Lock(), itertools.count()
        self._awaited: dict[int, Future[Usage | None]] = {}
        self._offers: dict[int, Offer] = {}
        self._links: dict[str, Link] = {}
        process = hosts.start(post.node.machine, Worker, post.node, secret, devices, gpus=int(bool(post.node.gpu)))
        self._process: Process | None = process
        process.call("introduce").add_done_callback(lambda call: start_thread("control", self._run, call))

    def dial(self, label: str) -> Link:
        return dial(self.address, self._secret, label)

    def expect(self) -> tuple[int, Future[Usage | None]]:
        ticket = next(self._tickets)
        future = self._awaited[ticket] = Future()
        return ticket, future

    def order(self, order: Order, offer: Offer | None = None) -> Future[Usage | None]:
        """The worker may ask for what is offered until `withdraw_offers`."""
        ticket, future = self.expect()
        if offer:
            self._offers[ticket] = offer
        self.tell((ticket, order))
        return future

    def withdraw_offers(self) -> None:
        self._offers = {}

    def forget_orders(self) -> None:
        self._awaited = {}

    def tell(self, message: object) -> None:
        if link := self._links.get(CONTROL):
            link.post(message)

    def beat(self) -> None:
        self.silent_beats += 1
        patience = self._patience
        if CONTROL not in self._links:
            if self.silent_beats * patience.beat > patience.start:
                self.give_up(f"did not start within {patience.start:g} seconds")
        elif self.silent_beats > patience.beats:
            self.give_up(f"has not answered for {patience.silence:g} seconds: it is frozen or cut off")
        else:
            self.tell(Ping())

    def give_up(self, fault: str) -> None:
        with self._lock:
            self.fault = self.fault or fault
        self._notice(self, None)

    def end(self) -> None:
        with self._lock:
            self.fault = self.fault or "was ended"
            process, self._process = self._process, None
        if process:
            process.kill()
        for link in self._links.values():
            link.close()

    def _run(self, introduction: Future[tuple[str, Address, int, str]]) -> None:
        try:
            self._connect(*introduction.result())
        except (WorkerLost, LinkBroken) as error:
            self.give_up(f"could not be started ({str(error).rstrip('.')})")
            return
        except Exception as error:
            self.started.set_exception(self._named(error))
            return
        self.started.set_result(None)
        try:
            while True:
                self._heed(self._links[CONTROL].receive())
        except LinkBroken:
            self.give_up("has died")

    def _connect(self, theirs: str, address: Address, process_id: int, instruction_set: str) -> None:
        if theirs != (ours := version("loadstone")):
            raise SettingsError(
                f"It has Loadstone {printable(theirs)}, and the server has {ours}. Install one version on all nodes."
            )
        self.address, self.process_id, self.instruction_set = address, process_id, instruction_set
        links = {label: self.dial(label) for label in (SUPPLY, CONTROL)}
        with self._lock:
            if self.fault:
                raise LinkBroken("it was ended")
            self.silent_beats, self._links = 0, links
        start_thread("supply", self._supply, links[SUPPLY])

    def _heed(self, message: Done | Remark | Report | Trouble) -> None:
        self.silent_beats = 0
        match message:
            case Report():
                self.report = message
            case Remark(level, text):
                logger.log(level, "On the node %s: %s", printable(self.post.node.label), printable(text, 1000))
            case Done(ticket, error, usage):
                if future := self._awaited.pop(ticket, None):
                    future.set_exception(self._named(error)) if error else future.set_result(usage)
            case Fault(formation, error):
                self._notice(self, Fault(formation, self._named(error)))
            case Complaint() | Exhaustion():
                self._notice(self, message)

    def _supply(self, link: Link) -> None:
        try:
            while True:
                link.send(self._answer(*link.receive()))
        except LinkBroken:
            self.give_up("has died")
        except Exception as error:
            self.give_up(f"could not be given its weights ({error!r})")

    def _answer(self, ticket: int, request: Request) -> object:
        try:
            return self._offers[ticket].answer(request)
        except Exception as error:
            return portable(error)

    def _named(self, error: BaseException) -> Exception:
        node = f"node {self.name}"
        if isinstance(error, CheckpointError):
            return error if node in error.model else CheckpointError(f"{error.model} on {node}", error.problems)
        if isinstance(error, LoadstoneError):
            return type(error)(f"The worker on {node} failed. {error}")
        return RuntimeError(f"The worker on {node} failed with {error!r}")
