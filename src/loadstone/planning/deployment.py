"""Puts a layout on machines, by the rules that `loadstone serve` follows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property

from loadstone.cluster.hosts import Node
from loadstone.cluster.placement import PlacedLane, Placement, Post, nodes_of, posts_of
from loadstone.cluster.placing.costs import USUAL_LOAD, Prices, total
from loadstone.engine.arranging import arrange
from loadstone.engine.capacity import plan_capacity
from loadstone.engine.demand import Demand
from loadstone.errors import CheckpointError, LoadstoneError, SettingsError
from loadstone.model.share import Share
from loadstone.planning.layouts import ONE_PROCESS, Layout
from loadstone.planning.machines import Machine
from loadstone.planning.simulation import simulate
from loadstone.planning.timing import Driver, LaneTiming
from loadstone.planning.workload import Trial, Workload


@dataclass(frozen=True)
class Deployment:
    layout: Layout
    demand: Demand
    timings: tuple[LaneTiming, ...]

    @cached_property
    def nodes(self) -> list[Node]:
        return nodes_of(tuple(each.placed for each in self.timings))

    def trial(self, workload: Workload, rate: float) -> Trial:
        return workload.judge(rate, simulate(self.timings, self.demand.scheduler, workload.at(rate)))


class Site:
    """A model, and the machines that it may run on. The first of them runs the server."""

    def __init__(self, demand: Demand, machines: Sequence[Machine], workload: Workload) -> None:
        self.demand, self.machines = demand, {machine.node: machine for machine in machines}
        self._context, self._sampled = workload.context(bool(demand.spec.encoder)), workload.settings.temperature > 0
        self.refusal: LoadstoneError | None = None
        """Why the latest layout did not fit."""
        self.alone: str | None = None
        """Why one process does not."""
        self._demand_with = cache(self._new_demand)

    def deploy(self, layout: Layout) -> Deployment | None:
        demand = self._demand_with(layout.chunk, layout.sequences)
        try:
            placement, context = self._alone(demand) if layout.kind == ONE_PROCESS else self._spread(demand, layout)
            if context < self._context:
                raise SettingsError(
                    f"The longest request needs a context of {self._context:,} tokens, but the model gets {context:,}. "
                    "Shorten the requests, or give it a larger --max-model-len and the memory for that."
                )
        except (CheckpointError, SettingsError) as refusal:
            self.refusal = refusal
            if layout.kind == ONE_PROCESS:
                self.alone = refusal.problems[0].cause if isinstance(refusal, CheckpointError) else str(refusal)
            return None
        if len(posts_of(placement)) != layout.workers:  # It fits only as another layout.
            return None
        in_process = layout.kind == ONE_PROCESS
        driver = Driver.on(self.machines[placement[0].stages[0][0].node if in_process else next(iter(self.machines))])
        timings = (
            LaneTiming(demand, lane, self.machines, driver, sampled=self._sampled, in_process=in_process)
            for lane in placement
        )
        return Deployment(layout, demand, tuple(timings))

    def _new_demand(self, chunk: int, sequences: int) -> Demand:
        # No two prompts begin alike, and looking for those that do would only slow the simulation.
        given = self.demand
        own = replace(given.settings, max_num_batched_tokens=chunk, max_num_seqs=sequences, enable_prefix_caching=False)
        return Demand(given.name, given.spec, given.tensors, own)

    def _spread(self, demand: Demand, layout: Layout) -> tuple[Placement, int]:
        cluster = replace(demand.settings, **layout.settings).cluster
        assert cluster is not None
        arranged = arrange(demand, cluster, [machine.offer for machine in self.machines.values()])
        return arranged.placement, arranged.context

    def _alone(self, demand: Demand) -> tuple[Placement, int]:
        """On the fastest machine that has room, or else the one that has the most."""
        needs, work = demand.whole(), total(demand.works)
        least = needs.weights + needs.working + needs.cache(self._context)

        def unfitness(machine: Machine) -> tuple[float, float]:
            return max(0, least - machine.memory), Prices(machine.speeds[0]).seconds(work, USUAL_LOAD)

        machine = min(self.machines.values(), key=unfitness)
        capacity = plan_capacity(demand.name, needs, machine.memory, demand.settings)
        post = Post(machine.node, Share(range(demand.layers)), demand.settings.threads or machine.node.cores)
        return (PlacedLane("both", ((post,),), demand.pages(capacity)),), capacity.max_model_len
