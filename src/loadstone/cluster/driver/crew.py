"""The driver's end of all workers: it starts, loads and watches them."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from loadstone.backends import native
from loadstone.checkpoint import Tensor
from loadstone.cluster.driver.formation import Formation, joint_progress
from loadstone.cluster.driver.remote import Remote
from loadstone.cluster.driver.watch import Watch
from loadstone.cluster.hosts import Hosts, Node
from loadstone.cluster.lanes import Lane, WorkerLost
from loadstone.cluster.placement import Placement, Post, Usage, WorkerStatus, posts_of
from loadstone.cluster.settings import DeviceSettings
from loadstone.cluster.supply.stock import Stock
from loadstone.cluster.wire.messages import AddAdapter, Check, Load, Open
from loadstone.cluster.wire.ports import new_secret
from loadstone.cluster.wire.pulse import Patience
from loadstone.cluster.wire.wiring import wire
from loadstone.errors import CheckpointError
from loadstone.model.adapters import Changes
from loadstone.model.cutting import Part, cut
from loadstone.model.share import Share
from loadstone.model.spec import ModelSpec, Weight
from loadstone.model.step import StepLimits
from loadstone.progress import Progress, no_progress

logger = logging.getLogger(__name__)

_CLOSED = "The workers were shut down."

Fit = Callable[[Placement, Sequence[tuple[Node, Usage]]], Placement]
"""The same workers, with the pages that their GPUs turn out to have room for."""


class Crew:
    """Any thread may use it."""

    def __init__(
        self,
        hosts: Hosts,
        spec: ModelSpec,
        tensors: Mapping[Weight, Tensor],
        limits: StepLimits,
        on_loss: Callable[[WorkerLost, Post], None],
        patience: Patience | None = None,
        devices: DeviceSettings | None = None,
    ) -> None:
        """`on_loss` is called once for a formation, even while it loads, before its futures fail. It must not wait."""
        self._hosts, self._spec, self._tensors, self._limits = hosts, spec, tensors, limits
        self._patience, self._secret, self._stock = patience or Patience(), new_secret(), Stock(tensors)
        self._devices = devices or DeviceSettings()
        self._numbers = itertools.count(1)
        self._parts: dict[Share, Part] = {}
        self._adapters: dict[int, tuple[Changes, Stock]] = {}
        self._dropped: deque[int] = deque()
        self._formation: Formation | None = None
        self._is_closed = False
        self._lock = threading.Lock()
        self._busy = threading.Lock()
        """Held while workers or adapters are being loaded."""
        self._watch = Watch(self._patience, on_loss, self._drop_unless_busy)

    def form(self, placement: Placement, progress: Progress = no_progress, fit: Fit | None = None) -> tuple[Lane, ...]:
        """Lanes with empty caches; all earlier ones fail. A live worker whose Post is unchanged keeps its weights.

        `fit` settles the caches' sizes. Raises WorkerLost, or a worker's own error with the name of its node.
        """
        shares = {post.share for post in posts_of(placement)}
        parts = {share: self._parts.get(share) or cut(self._spec, self._tensors, share) for share in shares}
        if earlier := self._formation:
            earlier.end(WorkerLost("The model is being moved."))
        with self._busy:
            self._parts, formation = parts, self._muster(placement)
            try:
                formation.wait(remote.started for remote in formation.remotes)
                _warn_of_unlike_kernels(formation.remotes)
                lanes = formation.link()
                usages = self._load(formation, progress)
                fitted = fit(placement, usages) if fit and usages else placement
                self._open(formation, fitted)
                self._drop()
                lost = frozenset(number for number in self._adapters if not self._restore_adapter(formation, number))
            except BaseException as error:
                formation.end(WorkerLost("The workers could not be loaded."))
                if not isinstance(error, WorkerLost):
                    for remote in (each for each in formation.remotes if not each.is_loaded):
                        remote.end()
                raise
            for remote in formation.remotes:
                remote.withdraw_offers()
            return tuple(
                replace(lane, pages=placed.pages, lost_adapters=lost)
                for lane, placed in zip(lanes, fitted, strict=True)
            )

    def add_adapter(self, number: int, changes: Changes) -> None:
        """Returns once steps may name it. Without lanes, it is kept for the next ones. No number is used twice."""
        with self._busy:
            self._drop()
            self._adapters[number] = changes, Stock(changes)
            if not (formation := self._formation) or formation.has_ended:
                return
            given: list[Future[Any]] = []
            try:
                given = self._give_adapter(formation, number)
                formation.wait(given)
            except WorkerLost:
                pass
            except BaseException:
                del self._adapters[number]
                for future in given:  # Slower workers may yet take it.
                    future.add_done_callback(lambda _: self.drop_adapter(number))
                raise
            finally:
                for remote in formation.remotes:
                    remote.withdraw_offers()

    def drop_adapter(self, number: int) -> None:
        """Once no later step will name it. This takes no lock, so the garbage collector may call it."""
        self._dropped.append(number)

    def status(self) -> list[WorkerStatus]:
        """Of the live workers, as of the latest heartbeat."""
        return formation.status() if (formation := self._formation) else []

    def close(self) -> None:
        with self._lock:
            self._is_closed = True
        self._watch.close()
        if formation := self._formation:
            formation.end(WorkerLost(_CLOSED))
            for remote in formation.remotes:
                remote.end()

    def _muster(self, placement: Placement) -> Formation:
        wirings, posts = wire(self._spec, placement), posts_of(placement)
        with self._lock:
            if self._is_closed:
                raise WorkerLost(_CLOSED)
            idle: list[Remote] = []
            if earlier := self._formation:
                earlier.end(WorkerLost("The model is being moved."))
                idle += earlier.remotes
            kept = [_take(idle, post) for post in posts]
            for remote in idle:  # First, since the new ones may need their memory.
                remote.end()
            remotes: list[Remote] = []
            try:
                for old, post in zip(kept, posts, strict=True):
                    remotes.append(
                        old or Remote(self._hosts, post, self._devices, self._secret, self._patience, self._watch.note)
                    )
            except BaseException:
                for remote in remotes:
                    remote.end()
                raise
            self._formation = Formation(next(self._numbers), placement, wirings, remotes, self._patience)
            self._watch.follow(self._formation)
            return self._formation

    def _load(self, formation: Formation, progress: Progress) -> list[tuple[Node, Usage]]:
        new = [remote for remote in formation.remotes if not remote.is_loaded]
        sizes = [native.weight_bytes(self._parts[remote.post.share].tensors) for remote in new]

        def report() -> None:
            if (told := joint_progress(new, sizes))[1]:
                progress(*told)

        unchecked = [remote for remote in new if not remote.is_checked]
        offers = {share: self._stock.offer(self._parts[share]) for share in {it.post.share for it in unchecked}}
        checks = []
        for remote in unchecked:
            post, offer = remote.post, offers[remote.post.share]
            checks.append(remote.order(Check(post.node, post.threads, offer.manifest), offer))
        formation.wait(checks, report)
        loads = []
        for remote in formation.remotes:
            remote.is_checked = True
            loads.append(remote.order(Load(self._limits)))
        formation.wait(loads, report)
        pairs = zip(formation.remotes, loads, strict=True)
        return [(remote.post.node, usage) for remote, load in pairs if (usage := load.result())]

    def _open(self, formation: Formation, fitted: Placement) -> None:
        pairs = zip(formation.remotes, formation.wirings, strict=True)
        formation.wait([remote.order(Open(fitted[wiring.lane].pages)) for remote, wiring in pairs])
        for remote in formation.remotes:
            remote.is_loaded = True

    def _restore_adapter(self, formation: Formation, number: int) -> bool:
        """The model is served without an adapter whose files are no longer as they were."""
        try:
            given = self._give_adapter(formation, number)
        except CheckpointError as error:
            logger.warning("Requests for one adapter will fail. %s", error.problems[0].cause)
            return False
        formation.wait(given)
        return True

    def _give_adapter(self, formation: Formation, number: int) -> list[Future[Any]]:
        changes, stock = self._adapters[number]
        offers = {share: stock.offer(part.adapted(changes)) for share, part in self._parts.items()}
        pairs = ((remote, offers[remote.post.share]) for remote in formation.remotes)
        return [remote.order(AddAdapter(number, offer.manifest), offer) for remote, offer in pairs]

    def _drop_unless_busy(self) -> None:
        if self._dropped and self._busy.acquire(blocking=False):
            try:
                self._drop()
            finally:
                self._busy.release()

    def _drop(self) -> None:
        while self._dropped:
            self._adapters.pop(number := self._dropped.popleft(), None)
            for executor in self._formation.executors if self._formation else ():
                executor.drop_adapter(number)


def _take(remotes: list[Remote], post: Post) -> Remote | None:
    if found := next((each for each in remotes if each.post == post and not each.fault), None):
        remotes.remove(found)
    return found


def _warn_of_unlike_kernels(remotes: list[Remote]) -> None:
    kernels = {remote.name: remote.instruction_set for remote in remotes if not remote.post.node.chip}
    if len(set(kernels.values())) > 1:
        logger.warning(
            "The nodes run different kernels (%s), so results are not bit-identical to one machine's, and may change "
            "when work moves. For the same bits, set LOADSTONE_KERNELS on every node to one that all can run.",
            ", ".join(f"{name}: {each}" for name, each in kernels.items()),
        )
