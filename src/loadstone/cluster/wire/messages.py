"""What the driver and a worker say to each other. Steps and their answers are in `steps`."""

from collections.abc import Mapping
from dataclasses import dataclass

from loadstone.cluster.hosts import Node
from loadstone.cluster.lanes import PagePairs
from loadstone.cluster.placement import Usage
from loadstone.cluster.supply.manifest import Manifest
from loadstone.cluster.wire.pulse import Patience
from loadstone.cluster.wire.wiring import Wiring
from loadstone.errors import LoadstoneError
from loadstone.model.step import StepLimits

CONTROL, SUPPLY = "control", "supply"
"""The labels of the links that last as long as their worker. All others belong to one formation."""


def label(formation: int, purpose: str, caller: int | str = "driver") -> str:
    return f"{formation} {purpose} {caller}"


def portable(error: Exception) -> Exception:
    """Only our own errors are known to unpickle at the other end."""
    return error if isinstance(error, LoadstoneError) else RuntimeError(repr(error))


# From the driver, on the control link. These two are heeded at once.


@dataclass(frozen=True)
class Ping:
    """A worker speaks only when asked, so nothing piles up before a driver that is suspended."""


@dataclass(frozen=True)
class Halt:
    """Give up the formation's steps, links and cache, and keep the weights."""


# Each of these is sent with a ticket, and answered with Done.


@dataclass(frozen=True)
class Join:
    formation: int
    wiring: Wiring
    addresses: Mapping[int, tuple[str, int]]
    patience: Patience


@dataclass(frozen=True)
class Check:
    node: Node
    threads: int
    manifest: Manifest
    """Of the worker's Part."""


@dataclass(frozen=True)
class Load:
    limits: StepLimits


@dataclass(frozen=True)
class Open:
    pages: tuple[int, ...]


@dataclass(frozen=True)
class AddAdapter:
    number: int
    manifest: Manifest


Order = Join | Check | Load | Open | AddAdapter

# From the driver, among the steps, whose order they keep.


@dataclass(frozen=True)
class DropAdapter:
    number: int


@dataclass(frozen=True)
class Pull:
    ticket: int
    lane: int
    after: int
    """How many steps that lane has finished."""
    pages: PagePairs


# From a worker, on the control link.


@dataclass(frozen=True)
class Done:
    ticket: int
    error: Exception | None = None
    usage: Usage | None = None
    """After Load."""


@dataclass(frozen=True)
class Report:
    weight_bytes: int = 0
    resident_bytes: int = 0
    steps: int = 0
    busy_seconds: float = 0.0
    step_seconds: float = 0.0
    progress: tuple[str, int, int] | None = None
    system: str = ""


@dataclass(frozen=True)
class Remark:
    """For the server's log."""

    level: int
    text: str


@dataclass(frozen=True)
class Complaint:
    formation: int
    about: int
    """The number of the peer that it cannot reach; or its own, for the driver."""
    detail: str = ""


@dataclass(frozen=True)
class Exhaustion:
    """Its device's memory ran out. Its ranks may be waiting in a sum, so only a new formation can go on."""

    formation: int


@dataclass(frozen=True)
class Fault:
    """A step raised. It would again on any other worker, so this is no loss."""

    formation: int
    error: Exception
