"""What a worker asks of a back end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint.messages import refusal
from loadstone.cluster.placement import Usage
from loadstone.cluster.wire.messages import Load
from loadstone.cluster.wire.wiring import Wiring
from loadstone.cluster.worker.peers import Peers
from loadstone.model.adapters import Changes
from loadstone.model.cutting import Part
from loadstone.model.regions import Region
from loadstone.model.step import Step
from loadstone.progress import Progress
from loadstone.resources import available_memory
from loadstone.sampling.draw import Answer, Ask

States = Mapping[str, NDArray[np.float32]]

MORE_MEMORY = "Free some memory on that node, or give it fewer layers."


class OutOfRoom(Exception):
    """The device's memory ran out in the middle of some work. The weights are unharmed."""


class Runner(Protocol):
    """The model in one formation. Once that ends, its methods raise Halted or RankLost. The first three go in order."""

    def connect(self) -> None: ...

    def rehearse(self, order: Load) -> Usage | None:
        """All ranks do this together. None, where nothing is measured."""

    def open(self, pages: Sequence[int]) -> None:
        """With an empty cache and no adapters."""

    def states(self, step: Step, taken: States) -> States:
        """For the next stage, and valid until the next step."""

    def answers(self, step: Step, taken: States, asks: Sequence[Ask]) -> list[Answer]: ...

    def export_pages(self, region: Region, pages: Sequence[int]) -> NDArray[np.uint8]: ...

    def import_pages(self, region: Region, pages: Sequence[int], values: NDArray[np.uint8]) -> None: ...

    def add_adapter(self, number: int, changes: Changes) -> None: ...

    def drop_adapter(self, number: int) -> None: ...

    def halt(self) -> None:
        """Any thread may call this, and more than once. It does not wait."""

    @property
    def lost_rank(self) -> int | None: ...

    @property
    def couriers(self) -> "Mapping[int, Courier]":
        """For each peer in `Wiring.paired`."""


class Courier(Protocol):
    """Takes pages straight from one device to another. Steps wait meanwhile, at both ends."""

    def send(self, region: Region, pages: Sequence[int], on_ready: Callable[[], None]) -> None:
        """`on_ready` is called between two steps, and the other end must not receive before it has heard of that."""

    def receive(self, region: Region, pages: Sequence[int]) -> None: ...


class Backend(Protocol):
    """It keeps the weights from one formation to the next."""

    def load(self, part: Part, threads: int, progress: Progress) -> int:
        """Once. Returns the bytes of the weights."""

    def runner(self, wiring: Wiring, peers: Peers) -> Runner: ...


def require_memory(subject: str, needed: int) -> None:
    if needed > (available := available_memory()):
        cause = f"The worker needs {needed / 1e6:,.0f} MB of memory, but {available / 1e6:,.0f} MB is available."
        raise refusal(subject, cause, MORE_MEMORY)
