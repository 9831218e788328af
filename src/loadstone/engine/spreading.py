"""Loads a model into workers."""

import contextlib
import logging
import os
import socket
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from loadstone.backends.precision import prefers_float16
from loadstone.checkpoint import printable
from loadstone.checkpoint.messages import listing
from loadstone.cluster.devices.finding import cpu_chip, device_sought
from loadstone.cluster.driver.crew import Crew
from loadstone.cluster.hosts import Node
from loadstone.cluster.opening import open_hosts
from loadstone.cluster.placement import Placement, nodes_of
from loadstone.cluster.placing.placer import Offer
from loadstone.cluster.placing.probe import probe_for
from loadstone.cluster.placing.speeds import typical
from loadstone.cluster.settings import ClusterSettings, DeviceSettings
from loadstone.cluster.upkeep.fleet import WorkerFleet, close_abandoned
from loadstone.cluster.upkeep.roster import Roster
from loadstone.cluster.upkeep.setbacks import Timing
from loadstone.engine.arranging import Arranged, Arranger
from loadstone.engine.capacity import size
from loadstone.engine.demand import Demand
from loadstone.engine.settings import EngineSettings
from loadstone.errors import CheckpointError, Problem, SettingsError
from loadstone.model.adapters import Changes
from loadstone.progress import Progress
from loadstone.resources import available_memory, usable_cores

logger = logging.getLogger(__name__)

TIMING = Timing()
_CONTEXT_KEPT = 0.9


def devices_of(demand: Demand) -> DeviceSettings:
    settings = demand.settings
    return DeviceSettings(
        device="cpu" if settings.backend == "native" or settings.gpu_layers == 0 else settings.device,
        falls_to_torch=settings.backend == "torch",
        dtype=settings.dtype,
        prefers_float16=prefers_float16(demand.tensors.values(), settings.dtype),
        graphs=not settings.enforce_eager,
    )


def own_offer(demand: Demand, cluster: ClusterSettings) -> Offer | None:
    """If the workers can only be on this machine's CPU, which is known without starting anything."""
    if cluster.ray_address or cluster.key or cluster.topology or os.environ.get("RAY_ADDRESS"):
        return None
    node = Node("", socket.gethostname(), "127.0.0.1", usable_cores(), is_local=True)
    if device_sought(node, devices := devices_of(demand)) != "cpu":
        return None
    node = replace(node, chip=cpu_chip(devices.dtype)) if devices.falls_to_torch else node
    return Offer(node, available_memory(), typical(node.cores))


class Spread:
    """A model on its workers. Whoever makes one must close or abandon its fleet."""

    def __init__(
        self, demand: Demand, cluster: ClusterSettings, adapters: Mapping[int, Changes], progress: Progress
    ) -> None:
        self._adapters, self._arranger = dict(adapters), Arranger(demand, cluster)
        close_abandoned()
        if own := own_offer(demand, cluster):
            self._arranger.first([own])
        probe = None if self._arranger.is_pinned else probe_for(demand.spec, demand.tensors)
        with contextlib.ExitStack() as on_failure:
            hosts = on_failure.enter_context(contextlib.closing(open_hosts(cluster)))
            roster = Roster(hosts, probe, cluster.threads, devices := devices_of(demand))
            arranged = _first_arrangement(self._arranger, roster, cluster)
            _log_those_without_effect(demand.settings, arranged.placement, self._arranger.named_gpus)
            if larger := _with_larger_steps(demand, cluster, roster, arranged):
                self._arranger, arranged = larger
            self.settings = (demand := self._arranger.demand).settings
            if arranged.shortage:
                logger.warning("%s, so the context is %d tokens.", arranged.shortage, arranged.context)
            new_crew = partial(Crew, hosts, demand.spec, demand.tensors, demand.limits, devices=devices)
            self.plan, self.fleet = arranged.plan, WorkerFleet(hosts, roster, new_crew, self._arranger, TIMING)
            on_failure.pop_all()
            on_failure.callback(self.fleet.close)
            for number, changes in adapters.items():
                self.fleet.crew.add_adapter(number, changes)
            self.fleet.start(arranged.placement, progress)
            on_failure.pop_all()
        logger.info(
            "Loaded %s: %s of weights in all, and a context of %d tokens.",
            *(printable(demand.name), size(arranged.plan.needs.weights), arranged.context),
        )

    def add_adapter(self, number: int, changes: Changes, name: str) -> None:
        self.fleet.lanes()
        demand = self._arranger.demand.with_adapters([*self._adapters.copy().values(), changes])
        if full := self._arranger.overfull(demand, self.fleet.placement):
            cause = f"There is no memory for the adapter on {listing([node.label for node in full])}."
            raise CheckpointError(name, [Problem(cause, "Lower max_loras or max_model_len, or add a node.")])
        self.fleet.crew.add_adapter(number, changes)
        self._adapters[number], self._arranger.demand = changes, demand

    def drop_adapter(self, number: int) -> None:
        """The garbage collector calls this."""
        self._adapters.pop(number, None)
        self._arranger.demand = self._arranger.demand.with_adapters(list(self._adapters.copy().values()))
        self.fleet.crew.drop_adapter(number)


def _first_arrangement(arranger: Arranger, roster: Roster, cluster: ClusterSettings) -> Arranged:
    """At home, machines are started one by one. So if nothing says how many will come, this waits for enough."""
    may_grow = cluster.key and not cluster.topology
    while True:
        offers = roster.first_offers()
        if unfit := arranger.usable(list(roster.unfit)):
            faults = [str(roster.unfit[node]) for node in unfit]
            raise SettingsError("\n".join([*faults, "Or name the nodes to use with --topology."]))
        for offer in filter(arranger.is_too_full, offers):
            logger.warning(
                "The GPU %s is left out: the %s of it that may be used would not hold the last layer and the head.",
                *(printable(offer.node.label), size(arranger.demand.usable(offer))),
            )
        try:
            _require_a_gpu(offers, devices_of(arranger.demand))
            return arranger.first(offers)
        except (CheckpointError, SettingsError) as error:
            if not may_grow:
                raise
            if cluster.min_workers is not None or cluster.discovery_timeout is not None:
                fix = "To wait for more machines, raise --min-workers or --discovery-timeout."
                raise SettingsError(f"{error}\n\n{fix}") from None
            logger.warning("%s\n\nWaiting for more workers.", error)
        while roster.offers() == offers:
            time.sleep(TIMING.look)


def _require_a_gpu(offers: Sequence[Offer], devices: DeviceSettings) -> None:
    if offers and devices.device not in ("auto", "cpu") and not any(offer.node.gpu for offer in offers):
        cause = "Ray has none free" if all(offer.node.free_gpus == 0 for offer in offers) else "the log says why"
        raise SettingsError(f"device is {devices.device}, but no node can use such a GPU: {cause}. Leave device out.")


def _with_larger_steps(
    demand: Demand, cluster: ClusterSettings, roster: Roster, arranged: Arranged
) -> tuple[Arranger, Arranged] | None:
    """They would take long on a CPU, and are not worth much of the context."""
    if not _is_on_gpus(arranged.placement) or (settings := demand.settings.for_gpu()) == demand.settings:
        return None
    arranger = Arranger(demand.with_settings(settings), cluster)
    with contextlib.suppress(CheckpointError, SettingsError):
        larger = arranger.first(roster.offers())
        if _is_on_gpus(larger.placement) and larger.context >= _CONTEXT_KEPT * arranged.context:
            return arranger, larger
    return None


def _is_on_gpus(placement: Placement) -> bool:
    return all(node.gpu for node in nodes_of(placement))


def _log_those_without_effect(settings: EngineSettings, placement: Placement, named_gpus: Sequence[str]) -> None:
    nodes = nodes_of(placement)
    reasons: dict[str, str] = {}
    settings.log_those_without_effect(on_torch := any(node.chip for node in nodes))
    if on_torch and not any(node.gpu for node in nodes):
        given = filter(settings.is_given, ("gpu_memory_utilization", "cpu_offload_gb"))
        reasons |= dict.fromkeys(given, "no worker has a GPU")
    if on_torch and settings.gpu_layers:
        reasons["gpu_layers"] = "workers' GPUs take all that fits, or what a topology gives them"
    if settings.device not in ("auto", "cpu") and settings.gpu_layers == 0:
        reasons["device"] = "gpu_layers is 0, so the model runs on CPUs"
    elif ":" in settings.device and not any(node.gpu and node.is_local for node in nodes):
        reasons["device"] = "it numbers a GPU of the server's machine, and no worker runs on one"
    if any(node.gpu and node.free_gpus is not None for node in nodes):
        reasons |= {f"The number in {name}": "Ray chooses each worker's GPU" for name in named_gpus}
    for name, reason in reasons.items():
        logger.warning("%s has no effect: %s.", name, reason)
