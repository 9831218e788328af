"""A worker on our own CPU kernels."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from loadstone.backends import native
from loadstone.backends.native.collectives import Collectives
from loadstone.backends.native.weights import Weights
from loadstone.cluster.wire.messages import Load
from loadstone.cluster.wire.wiring import Wiring
from loadstone.cluster.worker.peers import Halted, Peers
from loadstone.cluster.worker.running import Courier, States, require_memory
from loadstone.model.adapters import Changes
from loadstone.model.cutting import Part
from loadstone.model.regions import Region
from loadstone.model.step import Step
from loadstone.progress import Progress
from loadstone.sampling.draw import Answer, Ask
from loadstone.sampling.guesses import answers_in_turn


class NativeBackend:
    def load(self, part: Part, threads: int, progress: Progress) -> int:
        require_memory("the weights", needed := native.weight_bytes(part.tensors))
        self.spec, self.machine = part.spec, native.Machine(threads)
        self.weights = Weights(part.tensors, self.machine, progress)
        return needed

    def runner(self, wiring: Wiring, peers: Peers) -> "NativeRunner":
        return NativeRunner(self, wiring, peers)


class NativeRunner:
    def __init__(self, backend: NativeBackend, wiring: Wiring, peers: Peers) -> None:
        self.couriers: Mapping[int, Courier] = {}
        self._backend, self._wiring, self._peers = backend, wiring, peers
        self._collectives: Collectives | None = None
        self._is_open = False

    @property
    def lost_rank(self) -> int | None:
        return self._collectives.lost_rank if self._collectives else None

    def connect(self) -> None:
        ranks, own = self._wiring.ranks, self._wiring.number
        if len(ranks) > 1:
            # Copies, since it owns what it is given. Closing the links still wakes it.
            sockets = {rank: self._peers.links[peer].socket.dup() for rank, peer in enumerate(ranks) if peer != own}
            self._collectives = Collectives(ranks.index(own), sockets)

    def rehearse(self, order: Load) -> None:
        self._limits = order.limits

    def open(self, pages: Sequence[int]) -> None:
        held = self._backend
        self._model = native.NativeModel(
            held.spec, held.weights, held.machine, pages, self._limits, collectives=self._collectives
        )
        self._is_open = True

    def states(self, step: Step, taken: States) -> States:
        if (given := self._model.run_stage(step, taken)) is None:
            raise Halted
        return given

    def answers(self, step: Step, taken: States, asks: Sequence[Ask]) -> list[Answer]:
        return answers_in_turn(self.states(step, taken)[native.LOGITS], asks, self._model.crew)

    def export_pages(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]:
        return self._model.export_pages(region, pages)

    def import_pages(self, region: Region, pages: Sequence[int], values: NDArray[np.uint8]) -> None:
        self._model.import_pages(region, pages, values)

    def add_adapter(self, number: int, changes: Changes) -> None:
        require_memory("the adapter", native.adapter_bytes(changes))
        self._model.add_adapter(number, changes)

    def drop_adapter(self, number: int) -> None:
        self._model.drop_adapter(number)

    def halt(self) -> None:
        if self._collectives:
            self._collectives.abort()
        if self._is_open:
            self._model.set_interrupted(True)
