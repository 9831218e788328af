"""Which node each worker runs on, before it is known what layers they hold."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from loadstone.cluster.hosts import Node
from loadstone.cluster.lanes import Role
from loadstone.cluster.settings import Side


@dataclass(frozen=True)
class SeatedLane:
    role: Role
    stages: tuple[tuple[Node, ...], ...]
    """A node for each rank."""
    runs: tuple[range, ...] | None = None
    """Each stage's layers, if they are settled."""


Seating = tuple[SeatedLane, ...]


def workers_on(seating: Seating) -> Counter[Node]:
    return Counter(node for lane in seating for stage in lane.stages for node in stage)


def seatings(sides: Sequence[Side], speed: Mapping[Node, float], memory: Mapping[Node, float]) -> Iterator[Seating]:
    """The best first: the fastest nodes, as many as there are workers, with a stage's ranks together if there are
    too few. The rest are for when memory is short."""
    lanes, widest = [side for side in sides for _ in range(side.lanes)], max(side.ranks for side in sides)

    def groups(together: int) -> list[int]:
        return [(lane.stages or 1) * -(-lane.ranks // together) for lane in lanes]

    usual = next((together for together in range(1, widest) if sum(groups(together)) <= len(speed)), widest)
    seen: set[Seating] = set()
    for together in dict.fromkeys((usual, 1, widest)):
        counts = groups(together)
        for strength, all_first in ((speed, True), (memory, True), (memory, False)):
            chosen = apportioned(sum(counts), strength, all_first)
            for in_turn in (False, True):
                hands = zip(lanes, _dealt(chosen, counts, in_turn), strict=True)
                # The strongest node comes last, since the head cannot be shared out.
                seating = tuple(_seated(lane, sorted(hand, key=strength.__getitem__)) for lane, hand in hands)
                if seating not in seen:
                    seen.add(seating)
                    yield seating


def apportioned(count: int, strength: Mapping[Node, float], all_first: bool) -> list[Node]:
    """Nodes as often as their strength warrants, strongest first. With `all_first`, none twice while one is idle."""
    nodes, taken = list(strength), Counter[Node]()
    claims = sorted((False, -strength[node], index) for index, node in enumerate(nodes))
    for _ in range(count):
        node = nodes[index := claims[0][2]]
        taken[node] += 1
        heapq.heapreplace(claims, (all_first, -strength[node] / (taken[node] + 1), index))
    return list(taken.elements())


def _dealt(nodes: Sequence[Node], counts: Sequence[int], in_turn: bool) -> list[list[Node]]:
    """Lanes with the fewest workers choose first, since each of those holds the most."""
    seats = [(seat * in_turn, count, lane) for lane, count in enumerate(counts) for seat in range(count)]
    hands: list[list[Node]] = [[] for _ in counts]
    for node, (*_, lane) in zip(nodes, sorted(seats), strict=True):
        hands[lane].append(node)
    return hands


def _seated(side: Side, nodes: Sequence[Node]) -> SeatedLane:
    span = len(nodes) // (side.stages or 1)
    stages = (
        tuple(nodes[first + rank * span // side.ranks] for rank in range(side.ranks))
        for first in range(0, len(nodes), span)
    )
    return SeatedLane(side.role, tuple(stages))
