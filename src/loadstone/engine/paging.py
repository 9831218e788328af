"""How many pages each lane of a placement gets."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from loadstone.checkpoint import printable
from loadstone.cluster.hosts import Node
from loadstone.cluster.placement import PlacedLane, Placement, Usage, nodes_of, posts_of
from loadstone.cluster.placing.placer import Offer
from loadstone.engine.capacity import (
    Capacity,
    Needs,
    cache_budget,
    context_within,
    gpu_cache_budget,
    pages_for_states,
    pages_within,
    together,
)
from loadstone.engine.demand import Demand


def needs_on(demand: Demand, placement: Placement) -> dict[Node, Needs]:
    parts = defaultdict(list)
    for post in posts_of(placement):
        parts[post.node].append(demand.on(post.node.chip).needs(post.share))
    return {node: together(each) for node, each in parts.items()}


def paged(
    demand: Demand,
    placement: Placement,
    context: int,
    offers: Mapping[Node, Offer],
    usages: Sequence[tuple[Node, Usage]],
    shares: Mapping[Node, float],
) -> Placement:
    """A node shares out its cache as one process would, with as many pages for each of its workers.

    What workers have measured takes the place of estimates. `shares` cut some nodes' caches down.
    """
    pages = {
        node: max(1, pages_within(int(budget * shares.get(node, 1)), needs, context))
        for node, needs, budget in _cache_budgets(demand, placement, context, offers, usages)
    }

    def with_pages(lane: PlacedLane) -> PlacedLane:
        return replace(lane, pages=demand.pages(Capacity(min(pages[node] for node in nodes_of((lane,))), context)))

    return tuple(map(with_pages, placement))


def context_beside_states(
    demand: Demand, placement: Placement, context: int, offers: Mapping[Node, Offer]
) -> tuple[int, str | None]:
    """A placement has room for one whole context. That may be too long to leave room for several recurrent states."""
    shortage = None
    for node, needs, budget in _cache_budgets(demand, placement, context, offers, ()):
        if pages_for_states(budget, needs, demand.settings):
            context, why = context_within(budget, needs, context, demand.settings, printable(node.label))
            shortage = shortage or why
    return context, shortage


def _cache_budgets(
    demand: Demand,
    placement: Placement,
    context: int,
    offers: Mapping[Node, Offer],
    usages: Sequence[tuple[Node, Usage]],
) -> Iterator[tuple[Node, Needs, int]]:
    estimates, settings = needs_on(demand, placement), demand.settings
    for node in estimates:
        needs = together([each for other, each in estimates.items() if _share_memory(node, other)])
        if node.gpu and not settings.kv_cache_memory_bytes:
            spare = _spare_on_gpu(demand, placement, offers[node], needs, usages)
            yield node, needs, gpu_cache_budget(needs, spare, context, settings)
        else:
            yield node, needs, cache_budget(needs, offers[node].memory, context, settings)


def _spare_on_gpu(
    demand: Demand, placement: Placement, offer: Offer, needs: Needs, usages: Sequence[tuple[Node, Usage]]
) -> int:
    if not (measured := [usage for node, usage in usages if _share_memory(offer.node, node)]):
        return demand.usable(offer) - needs.weights - needs.working
    posts = (post for post in posts_of(placement) if _share_memory(offer.node, post.node))
    adapters = sum(demand.on(post.node.chip).adapter_bytes(post.share) for post in posts)  # They are loaded later.
    taken = offer.memory - min(usage.free for usage in measured)
    return demand.usable(offer) - taken - sum(usage.working for usage in measured) - adapters


def _share_memory(one: Node, other: Node) -> bool:
    """Two nodes of one machine may see the same GPU."""
    return one == other or bool(one.gpu and other.gpu and one.gpu.identity == other.gpu.identity)
