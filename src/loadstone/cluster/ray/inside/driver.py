"""The keeper's requests, as calls to Ray."""

import os
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import ray
from ray import cloudpickle
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from loadstone.cluster import release
from loadstone.cluster.hosts import Node
from loadstone.cluster.ray.inside import shell
from loadstone.cluster.ray.orders import Ready

_CALLS_AT_ONCE = 8


def connect(head: str, **options: Any) -> None:
    os.chdir("/")  # Ray puts the driver's folder on every worker's import path.
    ray.init(head, log_to_driver=False, **options)


class Driver:
    def __init__(self, ready: Ready) -> None:
        self._local = ready.node_id
        self._release = release.release()
        self._actors: dict[str, Any] = {}
        self._known: dict[str, Node] = {}
        for module in (shell, release):
            cloudpickle.register_pickle_by_value(module)
        self._shell: Any = ray.remote(shell.Shell)

    def nodes(self) -> list[Node]:
        """A node stays as it was first seen, whatever has been reserved on it or has joined since."""
        rows = {row["NodeID"]: row for row in ray.nodes() if row["Alive"]}
        self._known = {id: node for id, node in self._known.items() if id in rows}
        for id in sorted(rows.keys() - self._known.keys(), key=lambda id: (id != self._local, id)):
            row = rows[id]
            address = row["NodeManagerAddress"]
            name = row["NodeManagerHostname"] if row["NodeName"] in ("", address) else row["NodeName"]
            node = Node(id, name, address, self._cores(row), id == self._local, free_gpus=self._free_gpus(row))
            if any(name == other.name for other in self._known.values()):
                node = replace(node, name=f"{name}-{id[:6]}")
            if node.cores:
                self._known[id] = node
        return sorted(self._known.values(), key=lambda node: (not node.is_local, node.name))

    def start(self, name: str, node: Node, recipe: bytes, gpus: int) -> None:
        # This machine's workers read the server's own files, which a developer may edit while it runs.
        wanted = self._release.partition("+")[0] if node.is_local else self._release
        self._actors[name] = self._shell.options(
            num_cpus=0,
            num_gpus=min(gpus, node.free_gpus or 0),
            max_restarts=0,
            max_concurrency=_CALLS_AT_ONCE,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node.id, soft=False),
        ).remote(wanted, recipe)

    def call(self, name: str, method: str, arguments: bytes) -> Future[Any]:
        future: Future[Any] = self._actors[name].call.remote(method, arguments).future()
        return future

    def kill(self, name: str) -> None:
        if actor := self._actors.pop(name, None):
            ray.kill(actor)

    def _cores(self, row: dict[str, Any]) -> int:
        return int(row["Resources"].get("CPU", 0))

    def _free_gpus(self, row: dict[str, Any]) -> int | None:
        """A Ray of our own is told of none, so its processes see all that the user's do."""
        return None
