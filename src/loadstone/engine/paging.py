"""How many pages each lane of a placement gets."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from loadstone.cluster.hosts import Node
from loadstone.cluster.placement import PlacedLane, Placement, Usage
from loadstone.cluster.placing.placer import Offer, nodes_of, posts_of
from loadstone.engine.capacity import Capacity, Needs, cache_budget, pages_within, together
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
    estimates, settings = needs_on(demand, placement), demand.settings

    def pages_on(node: Node) -> int:
        needs = together([each for other, each in estimates.items() if _share_memory(node, other)])
        if node.gpu:
            budget = _spare_on_gpu(demand, placement, offers[node], needs, usages)
            if settings.kv_cache_memory_bytes:
                budget = settings.kv_cache_memory_bytes
            elif not settings.is_given("gpu_memory_utilization"):  # More could only keep old prefixes.
                budget = min(budget, needs.cache_for(context, settings.max_num_seqs))
        else:
            budget = cache_budget(needs, offers[node].memory, context, settings)
        return max(1, pages_within(int(budget * shares.get(node, 1)), needs, context))

    pages = {node: pages_on(node) for node in estimates}

    def with_pages(lane: PlacedLane) -> PlacedLane:
        return replace(lane, pages=demand.pages(Capacity(min(pages[node] for node in nodes_of((lane,))), context)))

    return tuple(map(with_pages, placement))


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
