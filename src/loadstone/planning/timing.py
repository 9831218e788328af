"""How long each part of a placed lane takes over a step: kernels, sums, hand-overs, and the Python round them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

from loadstone.backends import native
from loadstone.cluster.hosts import Node
from loadstone.cluster.placement import PlacedLane, Post
from loadstone.cluster.placing.costs import USUAL_LOAD, Attending, Load, Prices, Product, total
from loadstone.engine.demand import Demand
from loadstone.model.carrying import carried_into
from loadstone.model.stage import as_stage
from loadstone.planning.machines import Machine
from loadstone.planning.wires import Wire

# Python's part, in multiples of `Speeds.overhead`, which carries it from one machine to another.
_PER_REQUEST, _PER_STEP, _PER_TOKEN, _PER_EVENT, _PER_MESSAGE = 100, 3, 2, 5, 5

# As kernels/ranks/collectives.cpp has them, in floats.
_PARCEL, _MOST_SUMMED_BY_ALL = 64 << 10, 16 << 10
_FLOAT = 4


@dataclass(frozen=True)
class Driver:
    """The seconds that the server's process spends."""

    node: Node
    request: float
    step: float
    token: float
    """In the engine's thread."""
    stream: float
    """In sending a token to its client."""

    @classmethod
    def on(cls, machine: Machine) -> "Driver":
        unit = machine.speeds[0].overhead
        return cls(machine.node, *(unit * count for count in (_PER_REQUEST, _PER_STEP, _PER_TOKEN, _PER_EVENT)))


class LaneTiming:
    def __init__(
        self,
        demand: Demand,
        placed: PlacedLane,
        machines: Mapping[Node, Machine],
        driver: Driver,
        *,
        sampled: bool,
        in_process: bool,
    ) -> None:
        self.placed, self.driver, self.depth = placed, driver, len(placed.stages)
        self.groups, self.machines = demand.spec.cache_groups, machines
        self._demand, self._sampled, self._in_process = demand, sampled, in_process
        self._width = as_stage(demand.spec).width
        encoder = demand.spec.encoder
        self._encoder_layers = len(encoder.layers) if encoder else 0
        self._layers = demand.spec.all_layers
        self._handed_widths = [self._handed_width(stage[0].share.layers.stop) for stage in placed.stages]
        self._products: list[tuple[Prices, list[tuple[Product, float]]]] = []
        self._attending: dict[tuple[Prices, Attending], list[tuple[int, float]]] = defaultdict(list)
        self._prices: dict[tuple[int, int, bool], Prices] = {}
        for index, stage in enumerate(placed.stages):
            self._add_stage(index, stage)
        self._among = [self.wire(stage, stage) for stage in placed.stages]
        self._between = [self.wire(*pair) for pair in itertools.pairwise(placed.stages)]
        ends = (machines[driver.node].wire_to(machines[placed.stages[end][0].node]) for end in (0, -1))
        self.delay = 0 if in_process else sum(wire.latency + _PER_MESSAGE * self._overhead(0) / 2 for wire in ends)
        """From the engine to the first stage, and from the last back."""
        self._without_attention = cache(self._by_rows)

    def seconds(self, load: Load) -> list[float]:
        """For each stage, and after each for the link that it hands on over."""
        seconds = self._without_attention(*load.rows.values()).copy()
        for (prices, kind), amounts in self._attending.items():
            price = prices.price(kind, load)
            for index, amount in amounts:
                seconds[2 * index] += price * amount
        return seconds

    def wire(self, posts: Sequence[Post], others: Sequence[Post]) -> Wire:
        """The worst between any two."""
        ends = ({post.node for post in each} for each in (posts, others))
        wires = [self.machines[one].wire_to(self.machines[other]) for one, other in itertools.product(*ends)]
        return Wire(max(wire.latency for wire in wires), min(wire.bandwidth for wire in wires))

    def _handed_width(self, end: int) -> int:
        """For each of the decoder's tokens, from a stage whose layers end there."""
        if (layer := end - self._encoder_layers) <= 0:
            return 0
        return self._width + sum(width for _, width in carried_into(self._demand.spec, layer))

    def _overhead(self, stage: int) -> float:
        return self.machines[self.placed.stages[stage][0].node].speeds[0].overhead

    def _add_stage(self, index: int, posts: Sequence[Post]) -> None:
        """Ranks wait for each other in every block, so a stage goes at the pace of its slowest."""
        layers = posts[0].share.layers
        work = total(self._demand.works[layers.start : layers.stop])
        weights = [self._demand.needs(post.share).weights for post in posts]
        ranks = [(self._prices_of(post), own / sum(weights)) for post, own in zip(posts, weights, strict=True)]
        prices, part = max(ranks, key=lambda rank: rank[0].seconds(work, USUAL_LOAD) * rank[1])
        self._products.append((prices, [(kind, n * part) for kind, n in work.items() if isinstance(kind, Product)]))
        for kind, amount in work.items():
            if isinstance(kind, Attending):
                self._attending[prices, kind].append((index, amount * part))

    def _prices_of(self, post: Post) -> Prices:
        """Ranks wait for each other as the threads of one process do, so they gain nothing from having fewer."""
        machine, is_rank = self.machines[post.node], post.share.ranks > 1
        if (key := (id(machine.speeds), post.threads, is_rank)) not in self._prices:
            speeds = machine.speeds[0].on(post.threads) if is_rank else machine.speeds_on(post.threads)
            self._prices[key] = Prices(speeds)
        return self._prices[key]

    def _by_rows(self, tokens: int, outputs: int, encoded: int) -> list[float]:
        load, seconds = Load({"tokens": tokens, "outputs": outputs, "encoded": encoded}, (), ()), []
        for index, (posts, (prices, products)) in enumerate(zip(self.placed.stages, self._products, strict=True)):
            layers, node = posts[0].share.layers, posts[0].node
            own = sum(amount * prices.price(kind, load) for kind, amount in products)
            own += self._overhead(index) * (1 if self._in_process else 1 + _PER_MESSAGE)
            if len(posts) > 1:
                rows = (encoded if layer < self._encoder_layers else tokens for layer in layers)
                sums = zip(rows, (len(self._layers[layer]) for layer in layers), strict=True)
                own += sum(blocks * self._sum(index, count * self._width) for count, blocks in sums)
            if node == self.driver.node:  # The server's work comes out of the same cores.
                stolen = outputs * self.driver.stream
                own += (stolen + (not self._in_process) * (self.driver.step + outputs * self.driver.token)) / node.cores
            handed = (encoded * self._width + tokens * self._handed_widths[index]) * _FLOAT
            seconds += [own, self._between[index].seconds(handed) if index + 1 < self.depth else 0]
        ranks, logits, speeds = len(self.placed.stages[-1]), outputs * self._demand.spec.vocab_size, prices.speeds
        seconds[-2] += logits / (speeds.sampled if self._sampled else speeds.greedy)
        if ranks > 1:
            seconds[-2] += self._exchanges(-1, math.ceil(logits / ranks / _PARCEL), logits * (ranks - 1) / ranks)
        return seconds

    def _sum(self, stage: int, floats: int) -> float:
        ranks = len(self.placed.stages[stage])
        if ranks > 2 and floats > _MOST_SUMMED_BY_ALL:
            return self._exchanges(stage, 2 * math.ceil(floats / ranks / _PARCEL), 2 * floats * (ranks - 1) / ranks)
        return self._exchanges(stage, math.ceil(floats / _PARCEL), floats * (ranks - 1))

    def _exchanges(self, stage: int, count: int, floats: float) -> float:
        wire = self._among[stage]
        return count * wire.latency + floats * _FLOAT / wire.bandwidth


def move_seconds(source: LaneTiming, target: LaneTiming, pages: Sequence[int]) -> float:
    """To copy this many pages of each cache group. Each worker of the lane that has fewer takes its part in turn."""
    sides = [[post for stage in lane.placed.stages for post in stage] for lane in (source, target)]
    size = sum(count * native.page_bytes(group) for count, group in zip(pages, source.groups, strict=True))
    wire = source.wire(*sides)
    return target.delay + 2 * wire.latency + size / min(map(len, sides)) / wire.bandwidth
