"""Joining a cluster that runs already. Left to itself, Ray meets most faults by trying again for minutes."""

import socket
import sys
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
import ray
from ray._common.network_utils import parse_address
from ray._common.usage.usage_lib import get_cluster_metadata
from ray._private import services, state
from ray._raylet import GcsClient
from ray.exceptions import AuthenticationError
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from loadstone.cluster.hosts import Node
from loadstone.cluster.ray.inside import driver
from loadstone.cluster.ray.orders import Ready, Visit
from loadstone.errors import SettingsError

_PATIENCE = 5


def check_head(head: str) -> GcsClient:
    host, port = parse_address(head)
    try:
        socket.create_connection((host, int(port)), _PATIENCE).close()
    except OSError as error:
        raise SettingsError(
            f"No Ray cluster answers at {head}: {error.strerror or error}. Check the address, and that its head runs."
        ) from None
    try:
        client = ThreadPoolExecutor().submit(GcsClient, address=head).result(2 * _PATIENCE)
        theirs = get_cluster_metadata(client) or {}
    except AuthenticationError:
        raise SettingsError(
            f"The Ray cluster at {head} did not accept this machine's token. Set RAY_AUTH_MODE=token and put its token "
            "in RAY_AUTH_TOKEN or ~/.ray/auth_token, or set RAY_AUTH_MODE=disabled if it has none."
        ) from None
    except Exception:
        raise SettingsError(
            f"What listens at {head} does not answer as the head of a Ray cluster. Give the port of "
            "`ray start --head`, usually 6379, and not that of the dashboard or the client server."
        ) from None
    python = "{}.{}".format(*sys.version_info)
    versions = theirs.get("ray_version", "unknown"), theirs.get("python_version", "unknown")
    if versions[0] != ray.__version__ or not versions[1].startswith(f"{python}."):
        raise SettingsError(
            f"The cluster at {head} runs Ray {versions[0]} on Python {versions[1]}, and this machine Ray "
            f"{ray.__version__} on Python {python}. Install the same on all machines."
        )
    return client


def connect(visit: Visit) -> Ready:
    try:
        head = services.get_ray_address_from_environment(visit.head, None)
    except ConnectionError:
        raise SettingsError(
            "--ray-address auto found no Ray on this machine. Start one with `ray start`, or leave the flag out."
        ) from None
    own = {address.address for addresses in psutil.net_if_addrs().values() for address in addresses}
    running = services.find_node_ids()
    here = [
        row
        for row in check_head(head).get_all_node_info(timeout=_PATIENCE).values()
        if row.state == row.ALIVE and row.node_id.hex() in running and Path(row.raylet_socket_name).exists()
    ]
    if not here:
        raise SettingsError(
            f"This machine is not a node of the Ray cluster at {head}, and Ray can only be driven from one. Run "
            f"Loadstone on its head, or first join with `ray start --address {head} --num-cpus 0`."
        )
    # Containers may see each other's processes.
    address = max(here, key=lambda row: row.node_manager_address in own).node_manager_address
    driver.connect(head, _node_ip_address=address, runtime_env=visit.runtime_env)
    return Ready(head, ray.get_runtime_context().get_node_id())


class Guest(driver.Driver):
    """Takes only free CPUs and GPUs, and holds them against the cluster's other jobs while workers live."""

    def __init__(self, ready: Ready, threads: int | None) -> None:
        super().__init__(ready)
        self._threads = threads
        self._places: dict[str, Node] = {}
        self._reserved: dict[str, list[PlacementGroup]] = defaultdict(list)
        if not self.nodes():
            raise SettingsError(
                f"No node of the Ray cluster at {ready.head} has a free CPU. `ray status` shows what holds them."
            )

    def start(self, name: str, node: Node, recipe: bytes, gpus: int) -> None:
        super().start(name, node, recipe, gpus)
        if not gpus:
            self._places[name] = node
            self._reserve(node)

    def kill(self, name: str) -> None:
        super().kill(name)
        if node := self._places.pop(name, None):
            self._reserve(node)

    def _cores(self, row: dict[str, Any]) -> int:
        return _free(row, "CPU")

    def _free_gpus(self, row: dict[str, Any]) -> int:
        return _free(row, "GPU")

    def _reserve(self, node: Node) -> None:
        """Apart from the actors, since more workers than cores must still start."""
        each = min(self._threads or node.cores, node.cores)
        workers = sum(place.id == node.id for place in self._places.values())
        groups, wanted = self._reserved[node.id], min(workers, node.cores // each)
        while len(groups) < wanted:
            groups.append(placement_group([{"CPU": each}], bundle_label_selector=[{"ray.io/node-id": node.id}]))
        while len(groups) > wanted:
            remove_placement_group(groups.pop())


def _free(row: dict[str, Any], resource: str) -> int:
    return int(state.available_resources_per_node().get(row["NodeID"], {}).get(resource, 0))
