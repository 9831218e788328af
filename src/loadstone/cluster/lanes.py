"""All that the engine knows of where steps run, be that one process or many."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Protocol

from loadstone.cluster.hosts import Node
from loadstone.errors import GenerationError
from loadstone.model.step import Step
from loadstone.sampling.draw import Answer, Ask

if TYPE_CHECKING:
    from loadstone.cluster.placement import WorkerStatus

Role = Literal["both", "prefill", "decode"]

PagePairs = tuple[tuple[tuple[int, int], ...], ...]
"""For each cache group, which page of the source goes into which page of the target."""


class WorkerLost(GenerationError):
    """A worker died, froze or was cut off, and its cache with it. The message names its node."""


class Unavailable(GenerationError):
    """The model cannot run until a node returns, or cannot run in this process. The message says which."""


class OutOfMemory(GenerationError):
    """A device had no room for a step, of which nothing counts. The message names the device."""


class Executor(Protocol):
    """Every stage takes steps and pulls in the order of their submission. The scheduler relies on that."""

    def submit(self, step: Step, asks: Sequence[Ask]) -> Future[list[Answer] | None]:
        """An answer for each of the step's outputs. None, if it was interrupted, comes only in a future that is done.

        Futures are finished in order. All that are open fail with WorkerLost when any worker of the fleet is lost.
        OutOfMemory is raised here or not at all: once there is a future, the step's pages count as written.
        """

    def set_interrupted(self, interrupted: bool) -> None:
        """While set, an executor that works in the calling thread may give a step up. Any thread may call this."""

    def pull(self, source: "Executor", pages: PagePairs) -> Future[None]:
        """Copy pages that finished steps of `source` have written. Later steps need not wait for the copy."""


class Overlap(Protocol):
    """`submit` in two halves, so that a pass can start before the step ahead of it is answered.

    Either half may raise OutOfMemory. Only `start` may wait for the device, for a token that the host must choose.
    """

    def start(self, step: Step) -> bool:
        """Returns False if it was interrupted. A token id `~n` stands for answer `n` of the latest `sample`."""

    def sample(self, asks: Sequence[Ask | None]) -> Callable[[], list[Answer]]:
        """Of the latest pass. The function waits for the answers. A row that is asked nothing has none."""


@dataclass(frozen=True, eq=False)
class Lane:
    """One whole copy of the model, with a cache of its own."""

    executor: Executor
    pages: tuple[int, ...]
    """For each cache group."""
    role: Role = "both"
    depth: int = 1
    """How many steps it works on at once."""
    lost_adapters: frozenset[int] = frozenset()
    """Their files have changed or gone, so they could not be loaded again. No step may name one."""
    overlap: Overlap | None = None
    """If set, it takes the steps in place of the executor. Only a fleet's sole lane may have one."""


class Fleet(Protocol):
    @property
    def outage(self) -> Unavailable | None:
        """Set while the model does not fit on the nodes that are left."""

    def lanes(self) -> tuple[Lane, ...]:
        """The same tuple until a worker is lost, and then one with empty caches.

        This waits while work is being moved. It raises Unavailable in an outage, and once the fleet is closed.
        """

    def nodes(self) -> list[Node]: ...

    def status(self) -> "list[WorkerStatus]":
        """Of each worker process."""

    def close(self) -> None:
        """Fails all open futures, and ends the workers. Any thread may call this, and more than once."""
