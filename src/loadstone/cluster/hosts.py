"""What the rest of the cluster asks of Ray: machines, and processes on them."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any, Protocol


@dataclass(frozen=True)
class Chip:
    """One of torch's devices."""

    place: str
    """Such as cuda:1, as its machine counts."""
    name: str
    dtype: str
    transport: str
    """What joins it to others: Gloo, or NCCL and its version."""
    identity: str = ""
    """A GPU's, which is the same in every process that sees it."""
    memory: int = 0
    """A GPU's, in all."""

    @property
    def is_gpu(self) -> bool:
        return bool(self.identity)

    @property
    def kind(self) -> tuple[str, str]:
        """The ranks of a stage are all of one."""
        return self.transport, self.dtype


@dataclass(frozen=True)
class Node:
    """A machine, where workers run on our CPU kernels; or with a `chip`, one of its devices."""

    id: str
    """New each time that the machine joins."""
    name: str
    """For users and topology files."""
    address: str
    """Where the other nodes reach it."""
    cores: int
    is_local: bool = False
    """Whether the engine runs here."""
    model: str | None = None
    """Its own copy of the model, if it was told of one."""
    device: str = "auto"
    """Which of its devices its owner lends."""
    free_gpus: int | None = None
    """Where Ray counts them, and so chooses each worker's."""
    chip: Chip | None = None

    @property
    def machine(self) -> "Node":
        return replace(self, chip=None) if self.chip else self

    @property
    def gpu(self) -> Chip | None:
        return self.chip if self.chip and self.chip.is_gpu else None

    @property
    def label(self) -> str:
        return f"{self.name} {self.gpu.place}" if self.gpu else self.name


class Process(Protocol):
    """An object that lives in a process of its own."""

    def call(self, method: str, *arguments: Any) -> Future[Any]:
        """Calls may overlap. The future holds a LoadstoneError as it was raised, or WorkerLost if the process died."""

    def kill(self) -> None:
        """End it, even if it is frozen. This neither waits nor fails."""


class Hosts(Protocol):
    def nodes(self) -> list[Node]:
        """Those that are thought to be alive, this machine first if it is one of them."""

    def start(self, node: Node, make: Callable[..., object], *arguments: Any, gpus: int = 0) -> Process:
        """Returns at once. `make(*arguments)` runs in the new process. Where Ray counts GPUs, it gets so many."""

    def close(self) -> None:
        """End every process that was started here, and any cluster that exists only for them."""
