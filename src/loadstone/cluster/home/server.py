"""The server's machine and the workers that have joined it, as Hosts."""

import contextlib
import dataclasses
import logging
import threading
import weakref
from collections.abc import Callable
from typing import Any

from loadstone.checkpoint.messages import listing
from loadstone.cluster.home.addresses import LOOPBACK, host_name, is_loopback, own_interfaces, resolved
from loadstone.cluster.home.background import Background
from loadstone.cluster.home.discovery import advertise
from loadstone.cluster.home.door import Door, listening
from loadstone.cluster.home.gathering import Gathering
from loadstone.cluster.home.reception import Reception
from loadstone.cluster.home.secret import ADD_A_KEY, key_of_this_user, new_secret
from loadstone.cluster.home.settings import EVERY_ADDRESS, SERVER_PORT, WORKER_PORT, host_and_port
from loadstone.cluster.hosts import Hosts, Node, Process
from loadstone.cluster.placing.topology import Topology, read_topology
from loadstone.cluster.ray.starting import start_head
from loadstone.cluster.settings import ClusterSettings
from loadstone.errors import SettingsError

logger = logging.getLogger(__name__)

_FLAG = "--cluster-address"


def open_home(settings: ClusterSettings) -> Hosts:
    """Returns once the workers that are expected have joined. More may come, and go, until it is closed."""
    topology = () if settings.topology is None else read_topology(settings.topology)
    host, port = host_and_port(settings.address, LOOPBACK if settings.key is None else EVERY_ADDRESS)
    _check_reach(settings, topology, host)
    host = resolved(host, _FLAG)
    # An entry may name the server's own machine, which needs no worker.
    names = [entry.name for entry in topology if entry.host or entry.name.casefold() != host_name().casefold()]
    least = settings.min_workers if settings.topology is None else 0
    secret = new_secret(settings.key or key_of_this_user())
    with contextlib.ExitStack() as undo:
        listener = undo.enter_context(listening(host, port, SERVER_PORT, _FLAG))
        port = listener.getsockname()[1]
        background, reception = Background(), Reception(secret, names)
        undo.callback(background.close)
        background.start(Door(listener, reception.greet).stay_open())
        if settings.key is not None:
            background.start(advertise(host, port, reception.notices))
        for entry in topology:
            if entry.host:
                background.start(reception.invite(entry.name, (entry.host, entry.port or WORKER_PORT)))

        gathering = Gathering(reception, names, least, settings.discovery_timeout, _how_to_join(host, port))
        background.run(gathering.arrived())
        # A Ray node has one address, so it is chosen only now that the workers have shown which of them works.
        address = (reception.address_most_reached() if host == EVERY_ADDRESS else None) or _likeliest(host)
        logger.info("Starting the cluster at %s.", address)
        head = start_head(address, secret.token)
        undo.callback(head.close)
        undo.callback(background.close)  # Workers hear of the end before they miss the head.
        background.run(reception.open(head.address))
        background.run(gathering.joined())
        return HomeHosts(head, reception, undo.pop_all())


class HomeHosts:
    def __init__(self, head: Hosts, reception: Reception, undo: contextlib.ExitStack) -> None:
        self._head, self._reception, self._undo = head, reception, undo
        self._own = dataclasses.replace(head.nodes()[0], name=reception.name)
        self._processes: dict[str, weakref.WeakSet[Process]] = {}
        self._lock = threading.Lock()
        reception.on_gone = self._give_up

    def nodes(self) -> list[Node]:
        """Workers are in the order of their names, so that one that returns has its old place."""
        joined = [guest.node for guest in self._reception.guests if guest.node]
        return [self._own, *sorted(joined, key=lambda node: node.name)]

    def start(self, node: Node, make: Callable[..., object], *arguments: Any, gpus: int = 0) -> Process:
        process = self._head.start(node, make, *arguments, gpus=gpus)
        with self._lock:
            self._processes.setdefault(node.id, weakref.WeakSet()).add(process)
        if all(other.id != node.id for other in self.nodes()):
            self._give_up(node)
        return process

    def close(self) -> None:
        self._undo.close()

    def _give_up(self, node: Node) -> None:
        """Ray would take up to a minute to fail the calls to a node that is cut off."""
        with self._lock:
            processes = list(self._processes.pop(node.id, ()))
        for process in processes:
            process.kill()


def _check_reach(settings: ClusterSettings, topology: Topology, host: str) -> None:
    if unusable := [entry.name for entry in topology if ":" in (entry.host or "")]:
        raise SettingsError(
            f"The topology has an IPv6 address for {listing(unusable)}. Give a name or an IPv4 address."
        )
    elsewhere = [entry.name for entry in topology if entry.host and not is_loopback(entry.host)]
    if settings.key is None and (elsewhere or not is_loopback(host)):
        cause = f"The topology has {listing(elsewhere)} on other machines" if elsewhere else f"{_FLAG} is not loopback"
        raise SettingsError(f"{cause}, and the machines of a cluster can run code on each other. {ADD_A_KEY}")
    if elsewhere and is_loopback(host):
        raise SettingsError(f"{listing(elsewhere)} of the topology cannot reach {host}. Leave {_FLAG} out.")


def _likeliest(host: str) -> str:
    return host if host != EVERY_ADDRESS else next((str(interface.ip) for interface in own_interfaces()), LOOPBACK)


def _how_to_join(host: str, port: int) -> str:
    address = _likeliest(host) + ("" if port == SERVER_PORT else f":{port}")
    return f"On each machine, run: loadstone worker --cluster-key KEY (with --join {address} if mDNS does not pass)."
