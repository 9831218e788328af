"""A machine, as far as its speed is concerned."""

import statistics
from dataclasses import dataclass, replace
from functools import cached_property

from loadstone.cluster.hosts import Node
from loadstone.cluster.placing.placer import Offer
from loadstone.cluster.placing.speeds import Speeds
from loadstone.planning.wires import Wire

_MOST_GAIN = 1.2
"""Of some cores over their share of all. More means that something disturbed the measuring of all."""


@dataclass(frozen=True)
class Machine:
    node: Node
    memory: int
    """Bytes that are free."""
    speeds: tuple[Speeds, ...]
    """On all of its cores, and then perhaps on fewer."""
    wire: Wire | None
    """To the others."""
    has_gpu: bool = False
    """It is not simulated."""

    @cached_property
    def offer(self) -> Offer:
        return Offer(self.node, self.memory, self.speeds[0])

    def speeds_on(self, threads: int) -> Speeds:
        """Fewer threads lose less time in waiting for each other, but get no more than their share of bandwidth."""
        nearest = min(self.speeds, key=lambda each: (each.threads < threads, abs(each.threads - threads)))
        measured, share = nearest.on(threads), self.speeds[0].on(threads)
        if _mean_rate(measured) > _MOST_GAIN * _mean_rate(share):
            return share
        return replace(measured, bandwidth=share.bandwidth)

    def wire_to(self, other: "Machine") -> Wire:
        if self.wire and other.wire and other.node != self.node:
            return Wire(max(self.wire.latency, other.wire.latency), min(self.wire.bandwidth, other.wire.bandwidth))
        return Wire(0, self.speeds[0].on(1).bandwidth / 2)  # One core writes it, and another reads it.


def _mean_rate(speeds: Speeds) -> float:
    return statistics.geometric_mean(rate for curve in speeds.products.values() for _, rate in curve)
