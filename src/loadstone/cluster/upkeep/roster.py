"""Which nodes really answer, with their free memory, speed and GPUs. Ray takes up to a minute to give a dead one up."""

import logging
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, replace

from loadstone.checkpoint import printable
from loadstone.cluster.devices.finding import Found, cpu_chip, device_sought, find_gpus
from loadstone.cluster.hosts import Hosts, Node, Process
from loadstone.cluster.placing.placer import Offer
from loadstone.cluster.placing.probe import Probe
from loadstone.cluster.placing.speeds import Speeds, measure, typical
from loadstone.cluster.settings import DeviceSettings
from loadstone.errors import LoadstoneError, SettingsError
from loadstone.resources import available_memory

logger = logging.getLogger(__name__)

_SECONDS_TO_ANSWER = 120
_SECONDS_BETWEEN_TRIES = 5
_SECONDS_BETWEEN_LOOKS = 0.02
_BESIDE_EACH_GPU = 2 << 30
"""Of the machine's own memory, for a worker's libraries."""

Survey = tuple[int, Speeds | None, Found | None]


class Surveyor:
    """Lives on a node for one call."""

    def survey(self, threads: int, probe: Probe | None, device: str, settings: DeviceSettings) -> Survey:
        memory, speeds = available_memory(), measure(threads, probe) if probe else None
        return memory, speeds, None if device == "cpu" else find_gpus(device, settings)


@dataclass
class _Record:
    memory: int = 0
    speeds: Speeds | None = None
    found: Found | None = None
    answers: bool = False
    is_stale: bool = False
    """It is offered as it was, but asked again."""
    asked: float = 0
    fault: Exception | None = None
    process: Process | None = None
    reply: Future[Survey] | None = None
    next_try: float = 0
    """When the open question is given up, or the next is asked."""

    def note(self, memory: int, speeds: Speeds | None = None, found: Found | None = None) -> None:
        """Our own workers take memory too, so the highest figure stands."""
        self.memory, self.speeds, self.answers = max(memory, self.memory), speeds or self.speeds, True
        if found:
            before = {gpu.chip: gpu for gpu in (self.found or found).gpus}
            gpus = (max(before.get(gpu.chip, gpu), gpu, key=lambda it: it.free) for gpu in found.gpus)
            self.found = replace(found, gpus=tuple(gpus))

    def offers(self, node: Node) -> list[Offer]:
        gpus = self.found.gpus if self.found else ()
        own = Offer(node, max(0, self.memory - len(gpus) * _BESIDE_EACH_GPU), self.speeds or typical(node.cores))
        return [own, *(Offer(replace(node, chip=gpu.chip), gpu.free, gpu.speeds) for gpu in gpus)]


class Roster:
    """For one thread at a time. Without a `probe`, or with too few nodes to compare, all cores count as alike."""

    def __init__(
        self, hosts: Hosts, probe: Probe | None, threads: int | None, devices: DeviceSettings, fewest_measured: int = 2
    ) -> None:
        self._devices = devices
        self._hosts, self._probe, self._threads, self._fewest_measured = hosts, probe, threads, fewest_measured
        self._records: dict[Node, _Record] = {}

    @property
    def awaited(self) -> list[Node]:
        return [node for node, record in self._records.items() if record.reply]

    @property
    def unfit(self) -> dict[Node, SettingsError]:
        """Those that answered, but cannot run a worker, as with another version."""
        faults = ((node, record.fault) for node, record in self._records.items() if not record.answers)
        return {node: fault for node, fault in faults if isinstance(fault, SettingsError)}

    def offers(self) -> list[Offer]:
        """Of the machines that have answered, and their GPUs. The others are asked, and this does not wait for them."""
        nodes = self._hosts.nodes()
        for gone in self._records.keys() - set(nodes):
            _dismiss(self._records.pop(gone))
        probe = self._probe if len(nodes) >= self._fewest_measured else None
        for node in nodes:
            self._tend(node, self._records.setdefault(node, _Record()), probe)
        records = ((node, self._records[node]) for node in nodes)
        offers = [offer for node, record in records if record.answers for offer in record.offers(node)]
        if self._devices.falls_to_torch and not any(offer.node.gpu for offer in offers):
            return [replace(offer, node=replace(offer.node, chip=cpu_chip(self._devices.dtype))) for offer in offers]
        return offers

    def first_offers(self) -> list[Offer]:
        """Waits until each node has answered or failed to, once."""
        offers, awaited = self.offers(), set(self.awaited)
        while awaited:
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            offers = self.offers()
            awaited &= set(self.awaited)
        return offers

    def doubt(self, nodes: Iterable[Node]) -> None:
        """These must answer again before they are offered."""
        for record in filter(None, map(self._records.get, nodes)):
            record.answers = False

    def ask_again(self, seconds: float) -> None:
        """Those that were last asked longer ago than this, since they may have more memory free by now."""
        for record in self._records.values():
            record.is_stale = time.monotonic() - record.asked >= seconds

    def close(self) -> None:
        for record in self._records.values():
            _dismiss(record)

    def _tend(self, node: Node, record: _Record, probe: Probe | None) -> None:
        probe, is_due = None if record.speeds else probe, time.monotonic() >= record.next_try
        is_wanted = probe or record.is_stale or not record.answers
        if record.reply:
            if record.reply.done() or is_due:
                self._hear(node, record, record.reply)
        elif is_wanted and node.is_local and not probe and self._sought(node, record) == "cpu":
            record.asked, record.is_stale = time.monotonic(), False
            record.note(available_memory())
        elif is_wanted and is_due:
            device, threads = self._sought(node, record), min(self._threads or node.cores, node.cores)
            record.asked, record.is_stale = time.monotonic(), False
            record.process = self._hosts.start(node, Surveyor, gpus=0 if device == "cpu" else node.free_gpus or 0)
            record.reply = record.process.call("survey", threads, probe, device, self._devices)
            record.next_try = time.monotonic() + _SECONDS_TO_ANSWER

    def _sought(self, node: Node, record: _Record) -> str:
        """Opening GPUs takes long, so it is done again only in an outage, and never for those that Ray holds for us."""
        is_known = record.found and not (record.is_stale and node.free_gpus is None)
        return "cpu" if is_known else device_sought(node, self._devices)

    def _hear(self, node: Node, record: _Record, reply: Future[Survey]) -> None:
        try:
            memory, speeds, found = reply.result(0)
            for remark in found.remarks if found and not record.found else ():
                logger.warning("On the node %s: %s", printable(node.name), printable(remark, 1000))
            record.note(memory, speeds, found)
            record.next_try = 0
        except Exception as error:
            if not record.memory and not record.fault:
                reason = str(error) if isinstance(error, LoadstoneError) else repr(error)
                reason = reason if reply.done() else f"It did not answer within {_SECONDS_TO_ANSWER} s."
                logger.warning("The node %s is not used. %s", printable(node.name), printable(reason, 500))
            record.fault, record.next_try = error, time.monotonic() + _SECONDS_BETWEEN_TRIES
        _dismiss(record)


def _dismiss(record: _Record) -> None:
    if record.process:
        record.process.kill()
    record.process = record.reply = None
