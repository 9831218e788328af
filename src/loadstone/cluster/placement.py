"""Which worker holds what, as data."""

from dataclasses import dataclass

from loadstone.cluster.hosts import Node
from loadstone.cluster.lanes import Role
from loadstone.model.share import Share


@dataclass(frozen=True)
class Post:
    """One worker process."""

    node: Node
    share: Share
    threads: int


@dataclass(frozen=True)
class PlacedLane:
    role: Role
    stages: tuple[tuple[Post, ...], ...]
    """In the order of their layers, each with its ranks in order."""
    pages: tuple[int, ...]
    """For each cache group. Every worker of the lane has as many, each page holding its own layers and heads."""


Placement = tuple[PlacedLane, ...]


def posts_of(placement: Placement) -> list[Post]:
    return [post for lane in placement for stage in lane.stages for post in stage]


def nodes_of(placement: Placement) -> list[Node]:
    return list(dict.fromkeys(post.node for post in posts_of(placement)))


@dataclass(frozen=True)
class Usage:
    """Of a GPU's memory, as a worker measured it with its weights loaded."""

    free: int
    working: int
    """How much of that its largest step and its graphs take."""


@dataclass(frozen=True)
class WorkerStatus:
    """What a worker last told of itself."""

    post: Post
    role: Role
    lane: int
    stage: int
    process_id: int
    weight_bytes: int
    resident_bytes: int
    steps: int
    busy_seconds: float
    """In all of those steps."""
    step_seconds: float
    """The mean of the latest ones."""
    system: str
    """Its sys.platform."""
