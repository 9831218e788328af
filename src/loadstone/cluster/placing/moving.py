"""Where work goes when nodes are lost. What is tried first moves the least."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from loadstone.cluster.hosts import Node
from loadstone.cluster.placement import Placement
from loadstone.cluster.placing.placer import Placer, seating_of
from loadstone.cluster.placing.seating import SeatedLane, Seating, workers_on
from loadstone.cluster.settings import Side


def moved(placer: Placer, placement: Placement, sides: Sequence[Side]) -> Placement | None:
    """`sides` are what was asked for. None if the model does not fit at all."""
    if not placer.offers:
        return None
    earlier, has_gpus = _rejoined(placer, seating_of(placement)), any(node.gpu for node in placer.offers)
    # A CPU is no spare for a GPU, and a GPU soon loads other layers.
    repairs = [earlier] * (not _lost(placer, earlier)) if has_gpus else _repairs(placer, earlier)
    for seating in repairs:
        if seating and (repaired := placer.filled(seating)):
            return repaired
    return next(filter(None, map(placer.place, [*[sides] * has_gpus, *_humbler(sides)])), None)


def _rejoined(placer: Placer, seating: Seating) -> Seating:
    by_name = {(node.name, node.chip): node for node in placer.offers if node not in workers_on(seating)}
    keys = {node: (node.name, node.chip) for node in _lost(placer, seating)}
    return _swapped(seating, {node: by_name.pop(key) for node, key in keys.items() if key in by_name})


def _repairs(placer: Placer, seating: Seating) -> Iterator[Seating | None]:
    if not (lost := _lost(placer, seating)):
        yield seating
    spares = [node for node in placer.offers if node not in workers_on(seating)]
    spares.sort(key=lambda node: -placer.offers[node].memory)
    seating = _swapped(seating, dict(zip(lost, spares, strict=False)))
    if not _lost(placer, seating):
        yield seating
        yield tuple(replace(lane, runs=None) for lane in seating)

    intact = tuple(lane for lane in seating if not _lost(placer, (lane,)))
    shorter = tuple(lane for each in seating if (lane := each if each in intact else _closed_up(placer, each)))
    yield _with_every_role(shorter)
    yield _with_every_role(intact)


def _lost(placer: Placer, seating: Seating) -> list[Node]:
    return [node for node in workers_on(seating) if node not in placer.offers]


def _swapped(seating: Seating, swaps: dict[Node, Node]) -> Seating:
    return tuple(
        replace(lane, stages=tuple(tuple(swaps.get(node, node) for node in stage) for stage in lane.stages))
        for lane in seating
    )


def _closed_up(placer: Placer, lane: SeatedLane) -> SeatedLane | None:
    """The nodes keep their order, and so most of their tensors. A stage keeps its ranks, and so its exact results."""
    stages: list[tuple[Node, ...]] = []
    for stage in lane.stages:
        left = [node for node in stage if node in placer.offers]
        seats = tuple(node if node in left else left[rank % len(left)] for rank, node in enumerate(stage) if left)
        if seats and seats not in stages:
            stages.append(seats)
    return SeatedLane(lane.role, tuple(stages)) if stages else None


def _with_every_role(seating: Seating) -> Seating:
    if {lane.role for lane in seating} == {"prefill", "decode"}:
        return seating
    return tuple(replace(lane, role="both") for lane in seating)


def _humbler(sides: Sequence[Side]) -> Iterator[Sequence[Side]]:
    """One lane of each role, then one lane, then one rank."""
    if sides[1:]:
        yield [replace(side, lanes=1) for side in sides]
    for ranks in dict.fromkeys((sides[-1].ranks, 1)):
        yield [Side("both", ranks=ranks)]
