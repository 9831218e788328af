"""What can be said of a model on workers without starting any, or contacting a node."""

from loadstone.cluster.ray.keeper import require_extra
from loadstone.cluster.settings import ClusterSettings
from loadstone.engine.arranging import Arranger
from loadstone.engine.capacity import Plan, size
from loadstone.engine.demand import Demand
from loadstone.engine.spreading import own_offer


def plan_and_notes(demand: Demand, cluster: ClusterSettings) -> tuple[Plan | None, list[str]]:
    """There is a plan only if all workers would be on this machine's CPU."""
    arranger = Arranger(demand, cluster)
    require_extra()
    if (own := own_offer(demand, cluster)) is None:
        weights = size(demand.whole().weights)
        return None, [f"No node was contacted, so whether they have room for {weights} of weights is not known."]
    arranged = arranger.first([own])
    stages = [line.strip() for line in arranger.described(arranged.placement).splitlines()[1:]]
    return arranged.plan, [*stages, f"{arranged.shortage}."] if arranged.shortage else stages
