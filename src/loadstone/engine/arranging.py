"""From settings and nodes to a placement, with its context and pages. Nothing is read or started."""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass

from loadstone.checkpoint import printable
from loadstone.cluster.hosts import Node
from loadstone.cluster.placement import PlacedLane, Placement, Post, Usage, nodes_of
from loadstone.cluster.placing.gpus import too_few_gpus, too_few_on_a_machine
from loadstone.cluster.placing.moving import moved
from loadstone.cluster.placing.pinning import absences, conflicts, nodes_in, pinned, pins_layers
from loadstone.cluster.placing.placer import Offer, Placer, seating_of
from loadstone.cluster.placing.seating import Seating
from loadstone.cluster.placing.topology import Topology, ranges_of, read_topology, refusal
from loadstone.cluster.settings import ClusterSettings
from loadstone.engine.allowance import offload_ceiling
from loadstone.engine.capacity import (
    Capacity,
    Plan,
    least_context,
    shortened,
    size,
    together,
    wanted_context,
)
from loadstone.engine.demand import Demand
from loadstone.engine.paging import context_beside_states, needs_on, paged
from loadstone.engine.shortages import beyond_the_ceiling, shortage_on
from loadstone.errors import CheckpointError, Problem, SettingsError
from loadstone.model.cutting import cut
from loadstone.model.share import Share, layer_names
from loadstone.model.step import PAGE_TOKENS, pages_for

logger = logging.getLogger(__name__)

MOST_WORKERS = 1024
_MOST_LINES = 16
_LEFT_AFTER_RUNNING_OUT = 3 / 4


@dataclass(frozen=True)
class Arranged:
    placement: Placement
    context: int
    plan: Plan
    shortage: str | None = None
    """Why the context is shorter than the model's."""


def arrange(demand: Demand, cluster: ClusterSettings, offers: Sequence[Offer]) -> Arranged:
    return Arranger(demand, cluster).first(offers)


class Arranger:
    """Making one refuses all that is wrong whatever the nodes are. After `first`, the context stays as it is."""

    def __init__(self, demand: Demand, cluster: ClusterSettings) -> None:
        self.demand, self._cluster, self._sides = demand, cluster, cluster.sides
        self._names = layer_names(demand.spec)
        self._topology = self._checked_topology()
        self.is_pinned = self._topology is not None and pins_layers(self._topology)
        for side in self._sides:
            cut(demand.spec, demand.tensors, Share(range(1), 0, side.ranks))
            if (side.stages or 1) > demand.layers:
                raise SettingsError(
                    f"A pipeline of {side.stages} stages needs as many layers, but the model has {demand.layers}. "
                    f"Use a pipeline_parallel_size of at most {demand.layers}."
                )
        if (workers := sum(side.lanes * (side.stages or 1) * side.ranks for side in self._sides)) > MOST_WORKERS:
            raise SettingsError(f"These sizes make {workers} workers, and the limit is {MOST_WORKERS}. Lower them.")
        self._context = wanted_context(demand.whole(), demand.settings)
        self._first: Placement = ()
        self._known: dict[Node, Offer] = {}
        self._cache_shares: dict[Node, float] = {}

    @property
    def named_gpus(self) -> list[str]:
        """Those that the settings or the topology ask for by number."""
        devices = [self.demand.settings.device, *(entry.device for entry in self._topology or ())]
        return [device for device in devices if ":" in device]

    def first(self, offers: Sequence[Offer]) -> Arranged:
        self._require_nodes(offers)
        settings, shortage = self.demand.settings, None
        longest = wanted = wanted_context(self.demand.whole(), settings)
        modest = least_context(self.demand.whole(), settings)
        has_gpus = not self.is_pinned and any(offer.node.gpu for offer in self._usable_offers(offers))
        if spills := has_gpus and not self._as_asked(self._placer(offers, modest, spills=False)):
            longest = modest

        def placed(context: int) -> Placement | None:
            return self._as_asked(self._placer(offers, context, spills))

        if (placement := placed(context := longest)) is None:
            contexts = range(PAGE_TOKENS, pages_for(longest) * PAGE_TOKENS, PAGE_TOKENS)
            context = PAGE_TOKENS * bisect_left(contexts, True, key=lambda each: not placed(each))
            if (placement := placed(context) if context else None) is None:
                raise CheckpointError(self.demand.name, self._shortages(offers, PAGE_TOKENS, spills))
        if context < wanted:
            problems = self._shortages(offers, wanted, spills and context < longest)
            causes = " ".join(problem.cause for problem in problems[:3])
            shortage = f"A context of {wanted} tokens does not fit. {causes}".rstrip(". ")
            shortened(shortage, context, settings)
        context, crowded = context_beside_states(self.demand, placement, context, {it.node: it for it in offers})
        self._context, self._first = context, placement
        placement = self._paged(placement, offers)
        needs = together(list(needs_on(self.demand, placement).values()))
        available = sum(self.demand.usable(offer) for offer in offers if offer.node in nodes_of(placement))
        capacity = Capacity(min(map(self._pages_of, placement)), context)
        return Arranged(placement, context, Plan(needs, capacity, available), shortage or crowded)

    def moved(self, placement: Placement, offers: Sequence[Offer]) -> Placement | None:
        placer = self._placer(offers, self._context)
        nearest = moved(placer, placement, self._sides) or self._as_asked(placer)
        return nearest and self._paged(nearest, offers)

    def improved(self, placement: Placement, offers: Sequence[Offer]) -> Placement | None:
        """Only more GPUs or nodes, or the topology as it is written, are worth computing every sequence again."""
        placer = self._placer(offers, self._context)
        asked = self._as_asked(placer)
        if asked and self.is_pinned:
            return None if seating_of(asked) == seating_of(placement) else self._paged(asked, offers)
        best = asked or moved(placer, self._first, self._sides)
        if best and (_gpus_in(best), len(nodes_of(best))) > (_gpus_in(placement), len(nodes_of(placement))):
            return self._paged(best, offers)
        return None

    def fitted(self, placement: Placement, usages: Sequence[tuple[Node, Usage]]) -> Placement:
        fitted = paged(self.demand, placement, self._context, self._known, usages, self._cache_shares)
        if usages:
            tokens = (str(PAGE_TOKENS * self._pages_of(lane)) for lane in fitted)
            logger.info("The cache holds %s tokens.", " and ".join(tokens))
        return fitted

    def _pages_of(self, lane: PlacedLane) -> int:
        """A recurrent group's few pages say nothing of how many tokens fit."""
        groups = zip(self.demand.spec.cache_groups, lane.pages, strict=True)
        return min(pages for group, pages in groups if not group.recurrence)

    def make_room(self, node: Node) -> None:
        share = self._cache_shares[node] = self._cache_shares.get(node, 1) * _LEFT_AFTER_RUNNING_OUT
        logger.warning(
            "The cache on %s is cut to %.0f%% of its size, or to one context. If this comes again, lower "
            "--gpu-memory-utilization or --max-num-batched-tokens.",
            *(printable(node.label), 100 * share),
        )

    def usable(self, nodes: list[Node]) -> list[Node]:
        return nodes if self._topology is None else nodes_in(self._topology, nodes)

    def is_too_full(self, offer: Offer) -> bool:
        """Whether it is a GPU that was not asked for, and has no room even for the last layer and the head."""
        demand, ranks = self.demand, max(side.ranks for side in self._sides)
        if not offer.node.gpu or demand.settings.device != "auto":
            return False
        needs = demand.on(offer.node.gpu).needs(Share(range(demand.layers - 1, demand.layers), 0, ranks))
        return needs.weights + needs.working + needs.page > demand.usable(offer)

    def overfull(self, demand: Demand, placement: Placement) -> list[Node]:
        return Placer(demand, self._context, list(self._known.copy().values())).overfull(placement)

    def described(self, placement: Placement) -> str:
        lines = []
        for number, lane in enumerate(placement, 1):
            role = "" if lane.role == "both" else f"{lane.role} "
            for stage in lane.stages:
                layers, seats = stage[0].share.layers, " + ".join(map(_seat, stage))
                weights = sum(self.demand.on(post.node.chip).needs(post.share).weights for post in stage)
                label = f"{role}copy {number}: " if placement[1:] else ""
                lines.append(
                    f"{label}{ranges_of(self._names[layers.start : layers.stop])}, {size(weights)}, on {seats}"
                )
        more = [f"and {len(lines) - _MOST_LINES} more stages"] if lines[_MOST_LINES:] else []
        return "\n  ".join(["Placing the model:", *lines[:_MOST_LINES], *more])

    def _checked_topology(self) -> Topology | None:
        if (path := self._cluster.topology) is None:
            return None
        topology = read_topology(path, self._names)
        if faults := list(conflicts(topology, self._sides, self.demand.layers)):
            raise refusal(path, faults)
        return topology

    def _require_nodes(self, offers: Sequence[Offer]) -> None:
        if not (nodes := [offer.node for offer in offers]):
            raise SettingsError("No node of the cluster can run a worker. Check that each has CPUs, and Loadstone.")
        topology = self._topology
        if topology is not None and (faults := list(absences(topology, self._sides, self.demand.layers, nodes))):
            raise refusal(self._cluster.topology or "", faults)
        usable = [offer.node for offer in self._usable_offers(offers)]
        if self.is_pinned and not self._pinned(self._placer(offers, self._context)):
            raise refusal(self._cluster.topology or "", [too_few_on_a_machine(self._sides, usable)])
        if not self.is_pinned and (sentences := list(too_few_gpus(self._sides, usable))):
            raise SettingsError(" ".join(sentences))

    def _usable_offers(self, offers: Sequence[Offer]) -> list[Offer]:
        usable = set(self.usable([offer.node for offer in offers]))
        return [each for each in offers if each.node in usable and not self.is_too_full(each)]

    def _placer(self, offers: Sequence[Offer], context: int, spills: bool = True) -> Placer:
        return Placer(self.demand, context, self._usable_offers(offers), self._cluster.threads, spills)

    def _pinned(self, placer: Placer) -> Seating | None:
        return pinned(self._topology or (), self._sides, self.demand.layers, placer.roomiest(list(placer.offers)))

    def _as_asked(self, placer: Placer) -> Placement | None:
        placement = self._whatever_the_ceiling(placer)
        return placement if placement and self._is_under_the_ceiling(placement) else None

    def _whatever_the_ceiling(self, placer: Placer) -> Placement | None:
        if not self.is_pinned:
            return placer.place(self._sides)
        seating = self._pinned(placer)
        return placer.filled(seating) if seating else None

    def _is_under_the_ceiling(self, placement: Placement) -> bool:
        return not _gpus_in(placement) or self._weights_on_cpus(placement) <= offload_ceiling(self.demand.settings)

    def _weights_on_cpus(self, placement: Placement) -> int:
        return sum(needs.weights for node, needs in needs_on(self.demand, placement).items() if not node.gpu)

    def _paged(self, placement: Placement, offers: Sequence[Offer]) -> Placement:
        self._known |= {offer.node: offer for offer in offers}
        return self.fitted(placement, ())

    def _shortages(self, offers: Sequence[Offer], context: int, spills: bool) -> list[Problem]:
        """What is lacking where, in the placement that comes nearest."""
        placer, ceiling = self._placer(offers, context, spills), self.demand.settings.cpu_offload_gb
        if ceiling is not None and (fitting := self._whatever_the_ceiling(placer)):
            return [beyond_the_ceiling(self._weights_on_cpus(fitting), ceiling)]
        seating = self._pinned(placer) if self.is_pinned else None
        placement = (placer.lightest(seating) if seating else placer.nearest(self._sides)) or ()
        overfull = placer.overfull(placement)
        return [
            shortage_on(placer.offers[node], needs, context, self.demand, bool(seating))
            for node, needs in needs_on(self.demand, placement).items()
            if node in overfull
        ][:_MOST_LINES]


def _gpus_in(placement: Placement) -> int:
    return sum(1 for node in nodes_of(placement) if node.gpu)


def _seat(post: Post) -> str:
    threads, chip = f"{post.threads} thread{'s' * (post.threads > 1)}", post.node.chip
    facts = [chip.name, chip.dtype] if chip else []
    return printable(f"{post.node.label} ({', '.join(facts if post.node.gpu else [*facts, threads])})", 300)
