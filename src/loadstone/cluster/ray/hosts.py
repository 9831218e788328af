"""`Hosts`, as requests to a keeper."""

import pickle
import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

from loadstone.cluster.hosts import Node
from loadstone.cluster.lanes import WorkerLost
from loadstone.cluster.ray.keeper import Keeper, settle
from loadstone.cluster.ray.orders import RayFailure
from loadstone.errors import SettingsError

_PATIENCE = 3.0
_SECONDS_BETWEEN_TRIES = 10.0


def _pickled(value: object) -> bytes:
    import cloudpickle  # Part of the extra, which is known to be there by now.

    return bytes(cloudpickle.dumps(value))


class Actor:
    def __init__(self, keeper: Keeper, node: Node, recipe: bytes, gpus: int) -> None:
        self._keeper, self._node, self._name = keeper, node, uuid.uuid4().hex
        self._open: set[Future[Any]] = set()
        self.killing: Future[None] | None = None
        keeper.ask("start", self._name, node, recipe, gpus)

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        pickled = _pickled(arguments)
        future: Future[Any] = Future()
        self._open.add(future)
        future.add_done_callback(self._open.discard)
        asked = self._keeper.ask("call", self._name, method, pickled)
        asked.add_done_callback(lambda reply: self._answer(future, reply))
        return future

    def kill(self) -> None:
        self.killing = self.killing or self._keeper.ask("kill", self._name)
        for future in self._open.copy():
            settle(future, self._lost())

    def _answer(self, future: Future[Any], reply: Future[tuple[str, Any]]) -> None:
        try:
            kind, content = reply.result()
            if kind == "unfit":
                raise SettingsError(f"The node {self._node.name} cannot run a worker: {content}")
            settle(future, pickle.loads(content), failed=kind == "raised")
        except RayFailure:
            settle(future, self._lost())
        except Exception as error:
            settle(future, error)

    def _lost(self) -> WorkerLost:
        return WorkerLost(f"The worker on {self._node.name} has stopped.")


class RayHosts:
    def __init__(
        self, keeper: Keeper, release: Callable[[Keeper], None], replace: Callable[[], Keeper] | None = None
    ) -> None:
        """`replace` gives another keeper if this one dies. `release` is called for each that was used."""
        self._keeper, self._release, self._replace = keeper, release, replace
        self._actors: list[Actor] = []
        self._known: list[Node] = []
        self._closed = False
        self._lock = threading.RLock()
        self._replacing = threading.Lock()

    @property
    def address(self) -> str:
        """The head's HOST:PORT."""
        return self._keeper.head

    def nodes(self) -> list[Node]:
        if self._closed:
            return []
        if not self._keeper.alive and self._replace and self._replacing.acquire(blocking=False):
            threading.Thread(target=self._recover, args=[self._replace], daemon=True).start()
        try:
            self._known = self._keeper.ask("nodes").result(_PATIENCE if self._known else 10 * _PATIENCE)
        except RayFailure:
            self._known = []
        except TimeoutError:
            pass  # A silent head says nothing about the other nodes.
        return list(self._known)

    def start(self, node: Node, make: Callable[..., object], *arguments: Any, gpus: int = 0) -> Actor:
        recipe = _pickled((make, arguments))
        with self._lock:
            actor = Actor(self._keeper, node, recipe, gpus)
            self._actors = [other for other in self._actors if not other.killing] + [actor]
            if self._closed:
                actor.kill()
        return actor

    def close(self) -> None:
        with self._lock:
            if self._closed:
                return
            self._closed = True
        for actor in self._actors:
            actor.kill()
        try:
            wait([actor.killing for actor in self._actors if actor.killing], _PATIENCE)
        finally:
            self._release(self._keeper)

    def _recover(self, replace: Callable[[], Keeper]) -> None:
        try:
            spare = replace()
        except SettingsError:
            time.sleep(_SECONDS_BETWEEN_TRIES)
        else:
            with self._lock:
                if not self._closed:
                    self._keeper, spare = spare, self._keeper
            self._release(spare)
        finally:
            self._replacing.release()
