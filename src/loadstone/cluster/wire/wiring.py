"""Which workers talk to which. They are numbered in the order of their lanes, stages and ranks."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, field

from loadstone.cluster.hosts import Chip
from loadstone.cluster.placement import Placement, posts_of
from loadstone.model.regions import Region, routes
from loadstone.model.spec import ModelSpec


@dataclass
class Wiring:
    number: int
    lane: int
    stage: int
    ranks: tuple[int, ...]
    """The workers of its stage, itself among them."""
    upstream: int | None = None
    downstream: list[int] = field(default_factory=list)
    samples: bool = False
    sources: Mapping[int, list[tuple[int, Region]]] = field(default_factory=dict)
    """For each prefill lane, who holds which of this worker's layers and heads."""
    customers: set[int] = field(default_factory=set)
    """Those that pull from it."""
    paired: set[int] = field(default_factory=set)
    """The sources or customers with which pages go straight from device to device."""

    @property
    def links(self) -> dict[int, str]:
        """Each peer, and what its link is for."""
        sources = {number for each in self.sources.values() for number, _ in each}
        stages = [*self.downstream, *([] if self.upstream is None else [self.upstream])]
        sums = {number: "sums" for number in self.ranks if number != self.number}
        return sums | dict.fromkeys(stages, "states") | dict.fromkeys(sources | self.customers, "pages")


def wire(spec: ModelSpec, placement: Placement) -> list[Wiring]:
    wirings: list[Wiring] = []
    for lane, placed in enumerate(placement):
        stages = []
        for stage, posts in enumerate(placed.stages):
            stages.append(ranks := tuple(range(len(wirings), len(wirings) + len(posts))))
            wirings += [Wiring(number, lane, stage, ranks) for number in ranks]
        wirings[stages[-1][0]].samples = True
        for earlier, later in itertools.pairwise(stages):
            for giver, taker in zip(itertools.cycle(earlier), later):  # All ranks hand on the same bits.
                wirings[taker].upstream = giver
                wirings[giver].downstream.append(taker)

    shares, chips = zip(*((post.share, post.node.chip) for post in posts_of(placement)), strict=True)
    prefill = {
        lane: [each.number for each in wirings if each.lane == lane]
        for lane, placed in enumerate(placement)
        if placed.role == "prefill"
    }
    for wiring in (each for each in wirings if placement[each.lane].role == "decode"):
        wiring.sources = sources = {}
        for lane, numbers in prefill.items():
            found = routes(spec, [shares[number] for number in numbers], shares[wiring.number])
            sources[lane] = [(numbers[index], region) for index, region in found]
            for index, _ in found:
                (source := wirings[numbers[index]]).customers.add(wiring.number)
                if _can_pair(chips[source.number], chips[wiring.number]):
                    source.paired.add(wiring.number)
                    wiring.paired.add(source.number)
    return wirings


def _can_pair(one: Chip | None, other: Chip | None) -> bool:
    """NCCL refuses two members on one GPU."""
    if not (one and other) or one.transport != other.transport:
        return False
    return not one.is_gpu or one.identity != other.identity
