"""Measures real machines: this one, or each node of a cluster and its link to the first."""

import contextlib
import logging
import socket
import time
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any

from loadstone.checkpoint import printable
from loadstone.cluster.devices.finding import has_cards
from loadstone.cluster.hosts import Hosts, Node, Process
from loadstone.cluster.placing.probe import Probe, probe_for
from loadstone.cluster.placing.speeds import ANY_WEIGHTS, kept_busy, measure
from loadstone.cluster.settings import DeviceSettings
from loadstone.cluster.upkeep.roster import Roster
from loadstone.cluster.wire.ports import new_secret
from loadstone.engine.demand import Demand
from loadstone.errors import LoadstoneError
from loadstone.planning.machines import Machine
from loadstone.planning.wires import PATIENCE, Wire, WireTimer
from loadstone.resources import available_memory, usable_cores

logger = logging.getLogger(__name__)

_TRIALS = 7
_GLANCE, _IDLE_ENOUGH = 0.3, 0.75


def this_machine(demand: Demand) -> Machine:
    """On half of its cores too, as two workers would have them."""
    name, cores, probe = socket.gethostname(), usable_cores(), probe_for(demand.spec, demand.tensors)
    if (share := _share_of_cores(cores, probe)) < _IDLE_ENOUGH:
        logger.warning(
            "Other work leaves only %.0f%% of this machine's cores, so it will seem slower than it is. "
            "Plan again when it is idle.",
            100 * share,
        )
    speeds = [measure(cores, probe, _TRIALS)]
    if half := cores // 2:
        with kept_busy(cores - half, probe):
            speeds.append(measure(half, probe, _TRIALS))
    return Machine(
        Node(name, name, "127.0.0.1", cores, is_local=True), available_memory(), tuple(speeds), None, has_cards()
    )


def _share_of_cores(cores: int, probe: Probe) -> float:
    with kept_busy(cores, probe):
        began, used = time.perf_counter(), time.process_time()
        time.sleep(_GLANCE)
        return (time.process_time() - used) / (time.perf_counter() - began) / cores


def warn_of_other_weights(machines: Sequence[Machine], demand: Demand) -> None:
    """Saved speeds may be those of another model."""
    main = probe_for(demand.spec, demand.tensors).encodings[0]
    for machine in machines:
        if not (timed := machine.speeds[0].products).keys() & {main, ANY_WEIGHTS}:
            logger.warning(
                "%s was measured with %s weights, whose speed now stands in for %s. Measure it with this model.",
                *(machine.node.name, next(iter(timed)), main),
            )
            return


def survey(hosts: Hosts, demand: Demand) -> list[Machine]:
    with contextlib.closing(
        Roster(hosts, probe_for(demand.spec, demand.tensors), None, DeviceSettings(device="auto"), fewest_measured=1)
    ) as roster:
        everything = roster.first_offers()
    offered, gpus = [it for it in everything if not it.node.gpu], {it.node.machine for it in everything if it.node.gpu}
    if not offered:
        raise LoadstoneError("No node of the cluster could be measured. Check that each has CPUs, and Loadstone.")
    wires = _wires(hosts, [offer.node for offer in offered]) if offered[1:] else {}
    return [
        Machine(offer.node, offer.memory, (offer.speeds,), wires.get(offer.node), offer.node in gpus)
        for offer in offered
    ]


def _wires(hosts: Hosts, nodes: list[Node]) -> dict[Node, Wire]:
    secret, wires = new_secret(), {}
    with contextlib.ExitStack() as cleanup:
        timers: dict[Node, Process] = {}
        for node in nodes:
            timers[node] = hosts.start(node, WireTimer, node.address, secret)
            cleanup.callback(timers[node].kill)
        addresses = {node: _result(node, timer.call("address")) for node, timer in timers.items()}
        for node in nodes[1:]:
            timers[node].call("echo")
            wires[node] = _result(node, timers[nodes[0]].call("time_link", addresses[node]))
    # The first node's own link is at least as good as any that was seen through it.
    best = Wire(min(wire.latency for wire in wires.values()), max(wire.bandwidth for wire in wires.values()))
    return wires | {nodes[0]: best}


def _result(node: Node, call: Future[Any]) -> Any:
    try:
        return call.result(PATIENCE)
    except (TimeoutError, LoadstoneError) as error:
        reason = str(error) or f"It did not answer within {PATIENCE:.0f} s."
        raise LoadstoneError(f"Cannot measure the link to the node {printable(node.name)}. {reason}") from error
