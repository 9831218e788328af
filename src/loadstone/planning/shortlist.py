"""Of the thousands of layouts, the few of each kind that the formulas think most of."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from loadstone.engine.settings import EngineSettings
from loadstone.model.ranks import most_ranks
from loadstone.planning.deployment import Deployment, Site
from loadstone.planning.estimate import Estimate, Estimator
from loadstone.planning.layouts import Copies, Layout, Shape, shapes
from loadstone.planning.workload import Workload

CHUNKS = (512, 256, 128, 64, 32, 16, 1024, 2048)
"""The default comes first, and keeps its place unless another does better."""
WORTH_A_CHANGE = 1.05
"""Smaller gains than this are within the noise of a run."""

_MOST_SEQUENCES = 4096
_MOST_SHARING = 4  # So many workers are tried even on fewer machines.
_PLACED_SPLITS, _OF_EACH_KIND = 12, 3


@dataclass(frozen=True)
class Contender:
    deployment: Deployment
    estimate: Estimate


class Shortlist:
    def __init__(self, site: Site, workload: Workload, chunk: int | None, sequences: int | None) -> None:
        """A `chunk` or a number of `sequences` that is given is not varied."""
        self.chunks = (chunk,) if chunk else CHUNKS
        self._site, self._workload, self._sequences = site, workload, sequences
        nodes, cores = len(site.machines), sum(node.cores for node in site.machines)
        threads = site.demand.settings.threads or 1
        self._budgets = range(nodes, max(nodes, min(cores // threads, _MOST_SHARING)) + 1)

    def by_kind(self) -> dict[str, list[Contender]]:
        demand, lanes = self._site.demand, {}
        found: dict[str, list[tuple[Layout, Estimate]]] = defaultdict(list)
        for shape in shapes(self._budgets[-1], demand.layers, most_ranks(demand.spec)):
            if deployment := self._site.deploy(self._plain(Copies(1, shape))):
                lanes[shape] = self._estimators(deployment)[0]
                found[deployment.layout.kind].append(self._tuned(deployment.layout, [lanes[shape]]))
        for layout in itertools.islice(self._splits(lanes), _PLACED_SPLITS):
            if deployment := self._site.deploy(layout):
                found[layout.kind].append(self._tuned(layout, self._estimators(deployment)))
        ranked = {kind: sorted(each, key=lambda pair: _order(*pair)) for kind, each in found.items()}
        placed = {kind: filter(None, (self.contender(layout) for layout, _ in each)) for kind, each in ranked.items()}
        return {kind: best for kind, each in placed.items() if (best := list(itertools.islice(each, _OF_EACH_KIND)))}

    def contender(self, layout: Layout) -> Contender | None:
        deployment = self._site.deploy(layout) or self._site.deploy(self._plain(*layout.sides))
        if deployment is None:
            return None
        return Contender(deployment, self._whole(deployment.layout, self._estimators(deployment)))

    def _plain(self, *sides: Copies) -> Layout:
        return Layout(sides, self.chunks[0], self._sequences or EngineSettings.max_num_seqs)

    def _estimators(self, deployment: Deployment) -> list[Estimator]:
        return [
            Estimator(timing, self._workload, bool(self._site.demand.spec.encoder)) for timing in deployment.timings
        ]

    def _whole(self, layout: Layout, lanes: Sequence[Estimator]) -> Estimate:
        if len(layout.sides) == 1:
            return lanes[0].estimate("both", layout.chunk, layout.sequences)
        readers = layout.sides[0].lanes
        prefill = [lane.estimate("prefill", layout.chunk, layout.sequences) for lane in lanes[:readers]]
        decode = [lane.estimate("decode", layout.chunk, layout.sequences) for lane in lanes[readers:]]
        return Estimate(
            rate=min(sum(each.rate for each in side) for side in (prefill, decode)),
            ceiling=min(sum(each.ceiling for each in side) for side in (prefill, decode)),
            strain=max(each.strain for each in prefill + decode),
            sequences=max(each.sequences for each in decode),
        )

    def _tuned(self, layout: Layout, lanes: Sequence[Estimator]) -> tuple[Layout, Estimate]:
        options = [replace(layout, chunk=chunk, sequences=self._sequences or _MOST_SEQUENCES) for chunk in self.chunks]
        estimates = [self._whole(option, lanes) for option in options]
        rate, strain = max(each.rate for each in estimates), min(each.strain for each in estimates)
        layout, best = next(
            (option, each)
            for option, each in zip(options, estimates, strict=True)
            if (each.rate * WORTH_A_CHANGE >= rate if rate else each.strain <= strain * WORTH_A_CHANGE)
        )
        roomy = max(EngineSettings.max_num_seqs, 1 << math.ceil(math.log2(1.25 * best.sequences + 1)))
        return replace(layout, sequences=self._sequences or min(roomy, _MOST_SEQUENCES)), best

    def _splits(self, lanes: dict[Shape, Estimator]) -> Iterator[Layout]:
        """The best first, if each copy did as well as it does alone. One count for each pair of shapes and budget."""
        most = self._sequences or _MOST_SEQUENCES

        def order(layout: Layout) -> tuple[float, int, float]:
            sides = [(side.lanes, each[side.shape]) for side, each in zip(layout.sides, estimates, strict=True)]
            rate = min(count * estimate.rate for count, estimate in sides)
            return _order(layout, Estimate(rate, rate, max(estimate.strain for _, estimate in sides), 0))

        estimates = [
            {
                shape: min(
                    (lane.estimate(role, chunk, most) for chunk in self.chunks), key=lambda e: (-e.rate, e.strain)
                )
                for shape, lane in lanes.items()
            }
            for role in ("prefill", "decode")
        ]
        layouts = []
        for budget, first, second in itertools.product(self._budgets, lanes, lanes):
            counts = range(1, (budget - second.workers) // first.workers + 1)
            fills = ((count, (budget - count * first.workers) // second.workers) for count in counts)
            if options := [self._plain(Copies(n, first), Copies(m, second)) for n, m in fills]:
                layouts.append(min(options, key=order))
        return iter(sorted(dict.fromkeys(layouts), key=order))


def _order(layout: Layout, estimate: Estimate) -> tuple[float, int, float]:
    return -estimate.rate, layout.workers if estimate.rate else 0, estimate.strain
