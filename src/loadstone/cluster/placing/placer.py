"""Gives each worker a node, layers and threads. Nothing is read or started."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial, reduce
from typing import Protocol

import numpy as np

from loadstone.cluster.hosts import Chip, Node
from loadstone.cluster.lanes import Role
from loadstone.cluster.placement import PlacedLane, Placement, Post, posts_of
from loadstone.cluster.placing.dividing import Runs, divided, run_totals
from loadstone.cluster.placing.gpus import (
    can_be_a_stage,
    distinct_gpus,
    fewest_on_cpus,
    gpu_seating,
    most_teams,
    without_gpus,
)
from loadstone.cluster.placing.seating import SeatedLane, Seating, seatings, workers_on
from loadstone.cluster.placing.speeds import Speeds
from loadstone.cluster.settings import Side
from loadstone.model.share import Share

# A node is left out of a pipeline only if that gains more than measurements differ by.
_WORTH_A_NODE = 1.15
# Beside a GPU, a CPU counts as so much slower than it is that it gets only the layers that do not fit.
_RELUCTANCE = 1000


@dataclass(frozen=True)
class Offer:
    node: Node
    memory: int
    """Free before any of our workers ran there."""
    speeds: Speeds


class Weighable(Protocol):
    """What placing must know of a model."""

    @property
    def layers(self) -> int: ...

    def __hash__(self) -> int: ...

    def on(self, chip: Chip | None) -> "Weighable":
        """The same model, with its sizes on that device."""

    def seconds(self, speeds: Speeds, role: Role) -> Sequence[float]:
        """For each whole layer."""

    def taken(self, rank: int, ranks: int, context: int) -> Runs:
        """The bytes that a worker takes of each of its node's limits, which are on a further, first axis."""

    def room(self, offer: Offer) -> tuple[int, ...]:
        """Those limits."""


def seating_of(placement: Placement) -> Seating:
    return tuple(
        SeatedLane(
            lane.role,
            tuple(tuple(post.node for post in stage) for stage in lane.stages),
            tuple(stage[0].share.layers for stage in lane.stages),
        )
        for lane in placement
    )


class Placer:
    """Its placements have room for one whole context in each lane, and no pages yet. None means that none fits."""

    def __init__(
        self, model: Weighable, context: int, offers: Sequence[Offer], threads: int | None = None, spills: bool = True
    ) -> None:
        """Where there are GPUs, CPUs get stages only for want of them; or with `spills`, for want of their memory."""
        self.offers = {offer.node: offer for offer in offers}
        self._gpus, self._cpus = distinct_gpus(self.offers), [node for node in self.offers if not node.gpu]
        self._layers, self._threads, self._spills = model.layers, threads, spills
        self._room = {it.node: np.array(model.room(it), np.float64) for it in offers}
        self._sizes = cache(lambda sized, rank, ranks: sized.taken(rank, ranks, context))
        self._sized = {node: model.on(node.chip) for node in self.offers}
        speeds = {offer.node: offer.speeds for offer in offers}
        self._seconds: Callable[[Node, int, Role], Runs] = cache(
            lambda node, threads, role: run_totals(model.seconds(speeds[node].on(threads), role))
        )

    def place(self, sides: Sequence[Side]) -> Placement | None:
        if not self._gpus:
            holds = self._cpus and all(map(self._holds_each_layer, sides))
            return self._best(sides, map(self._first_that_fits, self._choices(sides))) if holds else None
        for on_cpus, cpus in self._help_from_cpus(sides):
            options = (self._gpu_seatings(each, on_cpus, cpus) for each in self._choices(sides, on_cpus))
            if best := self._best(sides, (next(filter(None, map(self.filled, each)), None) for each in options)):
                return best
        return None

    def _best(self, sides: Sequence[Side], tried: Iterable[Placement | None]) -> Placement | None:
        fitting = (placement for placement in tried if placement)
        if not is_open_pipeline(sides):
            return next(fitting, None)
        timed = [(self._slowest(placement), placement) for placement in fitting]
        least = min((seconds for seconds, _ in timed), default=0)
        return next((placement for seconds, placement in timed if seconds <= least * _WORTH_A_NODE), None)

    def filled(self, seating: Seating) -> Placement | None:
        """Shares out the layers that are not settled, so that each lane's slowest stage is as fast as can be."""
        if not all(can_be_a_stage(stage) for lane in seating for stage in lane.stages):
            return None
        if (fastest := self._fill(seating, self._time)) and not self.overfull(fastest):
            return fastest
        # A node's memory goes to its workers as if all those of a lane held alike.
        held: dict[Node, float] = defaultdict(float)
        for stages in (lane.stages for lane in seating):
            for node, ranks in ((node, len(stage)) for stage in stages for node in stage):
                held[node] += 1 / (len(stages) * ranks)

        def time_if_it_fits(lane: SeatedLane, post: Post) -> Runs:
            part = 1 / (len(lane.stages) * post.share.ranks) / held[post.node]
            return np.where(self._strain(lane, post) <= part, self._time(lane, post), np.inf)

        fitted = self._fill(seating, time_if_it_fits)
        return fitted if fitted and not self.overfull(fitted) else None

    def nearest(self, sides: Sequence[Side]) -> Placement | None:
        """For when none fits: one that asks as little as it can of its fullest node."""
        if not self._gpus:
            return self.lightest(next(self._seatings(next(self._choices(sides)))))
        widest = (
            seating
            for on_cpus, cpus in reversed(self._help_from_cpus(sides))
            for each in sorted(self._choices(sides, on_cpus), key=lambda it: -(it[0].stages or 1))
            for seating in self._gpu_seatings(each, on_cpus, cpus)
        )
        return next(filter(None, map(self.lightest, widest)), None)

    def lightest(self, seating: Seating) -> Placement | None:
        return self._fill(seating, self._strain)

    def taken(self, placement: Placement) -> dict[Node, Runs]:
        taken: dict[Node, Runs] = defaultdict(lambda: np.zeros(1))
        for post in posts_of(placement):
            share = post.share
            own = self._taken(post.node, share.rank, share.ranks)[:, share.layers.start, share.layers.stop]
            taken[post.node] = taken[post.node] + own
        return taken

    def overfull(self, placement: Placement) -> list[Node]:
        return [node for node, taken in self.taken(placement).items() if (taken > self._room[node]).any()]

    def roomiest(self, nodes: Sequence[Node]) -> list[Node]:
        """Those within a few megabytes of each other mostly keep their order."""
        return sorted(nodes, key=lambda node: -round(self.offers[node].memory / (1 << 30)))

    def _taken(self, node: Node, rank: int, ranks: int) -> Runs:
        taken: Runs = self._sizes(self._sized[node], rank, ranks)
        return taken

    def _slowest(self, placement: Placement) -> float:
        """The seconds of its slowest stage, before ranks share them."""
        return max(
            float(self._seconds(post.node, post.threads, lane.role)[post.share.layers.start, post.share.layers.stop])
            for lane in placement
            for post in posts_of((lane,))
        )

    def _choices(self, sides: Sequence[Side], on_cpus: int = 0) -> Iterator[Sequence[Side]]:
        """Where the stages are left open: as many as there are nodes, or with ranks, as few as will do."""
        if sides[0].stages is not None:
            return iter([sides])
        most = most_teams(self._gpus, sides[0].ranks) + on_cpus if self._gpus else len(self.offers)
        counts = range(on_cpus + 1, min(most, self._layers) + 1)
        return (
            [replace(sides[0], stages=count)] for count in counts[:: -1 if on_cpus or is_open_pipeline(sides) else 1]
        )

    def _seatings(self, sides: Sequence[Side]) -> Iterator[Seating]:
        return seatings(sides, *self._strengths(self._cpus))

    def _strengths(self, nodes: Sequence[Node]) -> tuple[dict[Node, float], dict[Node, float]]:
        speed = {node: 1 / self._seconds(node, self._threads or node.cores, "both")[0, -1] for node in nodes}
        return speed, {node: self.offers[node].memory for node in nodes}

    def _help_from_cpus(self, sides: Sequence[Side]) -> list[tuple[int, list[Node]]]:
        """How many stages go to CPUs, and to which they may go. The least comes first."""
        if (fewest := fewest_on_cpus(sides, nodes := list(self.offers))) is None:
            return []
        further = range(max(1, fewest), len(self._cpus) * self._spills + 1)
        return [(fewest, without_gpus(nodes)), *((count, self._cpus) for count in further)]

    def _gpu_seatings(self, sides: Sequence[Side], on_cpus: int, cpus: Sequence[Node]) -> list[Seating]:
        """The fastest nodes, and then the roomiest. Among GPUs that are alike, those that are idle come first."""
        speed, memory = self._strengths([*self._gpus, *cpus])
        roomiest = self.roomiest(self._gpus)
        found = (
            gpu_seating(sides, gpus, {node: strength[node] for node in cpus}, on_cpus)
            for gpus, strength in ((sorted(roomiest, key=lambda node: -speed[node]), speed), (roomiest, memory))
        )
        return list(dict.fromkeys(filter(None, found)))

    def _first_that_fits(self, sides: Sequence[Side]) -> Placement | None:
        hopeful = (seating for seating in self._seatings(sides) if self._has_room_in_all(seating))
        return next(filter(None, map(self.filled, hopeful)), None)

    def _holds_each_layer(self, side: Side) -> bool:
        dearest = self._taken(self._cpus[0], 0, side.ranks).diagonal(1, 1, 2).max(axis=1)
        return any(np.all(dearest <= room) for room in self._room.values())

    def _has_room_in_all(self, seating: Seating) -> bool:
        widths = (len(lane.stages[0]) for lane in seating)
        least = sum(self._taken(self._cpus[0], rank, ranks)[:, 0, -1] for ranks in widths for rank in range(ranks))
        return bool(np.all(least <= sum(self._room[node] for node in workers_on(seating))))

    def _time(self, lane: SeatedLane, post: Post) -> Runs:
        is_spilled = not post.node.gpu and any(stage[0].gpu for stage in lane.stages)
        return self._seconds(post.node, post.threads, lane.role) * (_RELUCTANCE if is_spilled else 1)

    def _strain(self, lane: SeatedLane, post: Post) -> Runs:
        room = np.maximum(self._room[post.node], 1)[:, None, None]
        strain: Runs = (self._taken(post.node, post.share.rank, post.share.ranks) / room).max(axis=0)
        return strain

    def _fill(self, seating: Seating, cost: Callable[[SeatedLane, Post], Runs]) -> Placement | None:
        threads = {node: self._shared_cores(node, workers) for node, workers in workers_on(seating).items()}
        lanes = []
        for lane in seating:
            stages = [
                [Post(node, Share(range(0), rank, len(stage)), threads[node].pop()) for rank, node in enumerate(stage)]
                for stage in lane.stages
            ]
            runs = lane.runs or divided([reduce(np.maximum, map(partial(cost, lane), stage)) for stage in stages])
            if runs is None:
                return None
            posts = (
                tuple(replace(post, share=replace(post.share, layers=run)) for post in stage)
                for stage, run in zip(stages, runs, strict=True)
            )
            lanes.append(PlacedLane(lane.role, tuple(posts), ()))
        return tuple(lanes)

    def _shared_cores(self, node: Node, workers: int) -> list[int]:
        if self._threads:  # A node's owner may have lent fewer.
            return [min(self._threads, node.cores)] * workers
        if node.gpu:
            return [1] * workers
        return [max(1, (node.cores + worker) // workers) for worker in reversed(range(workers))]


def is_open_pipeline(sides: Sequence[Side]) -> bool:
    """Whether no size was given, which asks for a pipeline over the nodes."""
    return tuple(sides) == (Side("both"),)
