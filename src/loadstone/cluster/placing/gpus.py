"""Seats workers on GPUs: one to each, and with all ranks of a stage on one kind."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from loadstone.checkpoint.messages import listing
from loadstone.cluster.hosts import Node
from loadstone.cluster.placing.seating import SeatedLane, Seating, apportioned
from loadstone.cluster.settings import Side


def distinct_gpus(nodes: Iterable[Node]) -> list[Node]:
    """A worker on the server's machine sees the same ones as the server."""
    found = [node for node in nodes if node.gpu]
    chosen = {node.gpu.identity: node for node in sorted(found, key=lambda it: not it.is_local) if node.gpu}
    return [node for node in found if node in chosen.values()]


def without_gpus(nodes: Sequence[Node]) -> list[Node]:
    with_gpus = {node.machine for node in nodes if node.gpu}
    return [node for node in nodes if node.machine not in with_gpus]


def can_be_a_stage(ranks: Sequence[Node]) -> bool:
    identities = [node.gpu.identity for node in ranks if node.gpu]
    kinds = {node.chip and (node.chip.is_gpu, node.chip.kind) for node in ranks}
    return len(kinds) == 1 and len(set(identities)) == len(identities)


def most_teams(gpus: Sequence[Node], ranks: int) -> int:
    return sum(count // ranks for count in Counter(node.gpu.kind for node in gpus if node.gpu).values())


def team_of(gpus: Sequence[Node], ranks: int) -> tuple[Node, ...] | None:
    """As near the front as can be, and on one machine if any has enough."""
    for within_a_machine in (True, False):
        teams: dict[object, list[Node]] = defaultdict(list)
        for node in gpus:
            (team := teams[node.gpu and node.gpu.kind, within_a_machine and node.id]).append(node)
            if len(team) == ranks:
                return tuple(team)
    return None


def gpu_seating(
    sides: Sequence[Side], gpus: Sequence[Node], cpus: Mapping[Node, float], on_cpus: int
) -> Seating | None:
    """The best GPUs come first. So many stages go to the CPUs, with one rank each, but never a lane's last."""
    lanes = [side for side in sides for _ in range(side.lanes)]
    counts = [side.stages or 1 for side in lanes]
    for _ in range(on_cpus):
        counts[counts.index(max(counts))] -= 1
    if min(counts) < 1 or (on_cpus and not cpus):
        return None
    left, hosts, seated = list(gpus), iter(apportioned(on_cpus, cpus, all_first=True)), {}
    for index in sorted(range(len(lanes)), key=lambda each: -lanes[each].ranks):
        side, teams = lanes[index], []
        for _ in range(counts[index]):
            if (team := team_of(left, side.ranks)) is None:
                return None
            teams.append(team)
            left = [node for node in left if node not in team]
        first = ((next(hosts),) for _ in range((side.stages or 1) - counts[index]))
        seated[index] = SeatedLane(side.role, (*first, *teams))
    return tuple(seated[index] for index in range(len(lanes)))


def fewest_on_cpus(sides: Sequence[Side], nodes: Sequence[Node]) -> int | None:
    """How many stages have no GPU. Only machines without any stand in, and if those are too few, this is None."""
    gpus, cpus = distinct_gpus(nodes), dict.fromkeys(without_gpus(nodes), 1.0)
    return next((count for count in range(len(cpus) + 1) if gpu_seating(sides, gpus, cpus, count)), None)


def too_few_gpus(sides: Sequence[Side], nodes: Sequence[Node]) -> Iterator[str]:
    if not (gpus := distinct_gpus(nodes)) or fewest_on_cpus(sides, nodes) is not None:
        return
    needed = sum(side.lanes * (side.stages or 1) * side.ranks for side in sides)
    found = listing([f"{node.label} ({node.gpu.name})" for node in gpus if node.gpu])
    yield f"These sizes make {needed} workers, each with a GPU of its own, and {len(gpus)} can be used: {found}."
    if len(kinds := {", ".join(node.gpu.kind) for node in gpus if node.gpu}) > 1:
        yield f"The ranks of a stage need GPUs of one kind, and these are of several: {'; '.join(sorted(kinds))}."
    yield (
        "Lower the sizes, or check CUDA_VISIBLE_DEVICES and --device. One process needs none of the sizes, and runs "
        "on the CPU what its GPU cannot hold. With --device cpu, all workers run on CPUs."
    )


def too_few_on_a_machine(sides: Sequence[Side], nodes: Sequence[Node]) -> str:
    counts = Counter(node.name for node in nodes if node.gpu)
    each = "each stage on it" if any(node.free_gpus for node in nodes) else "a stage"
    return (
        f"A machine needs a GPU for each of the {max(side.ranks for side in sides)} ranks of {each}, all of one kind, "
        f"but {listing([f'{name} has {count}' for name, count in counts.items()])}. Lower the tensor-parallel size, "
        "or write device: cpu in that machine's entry."
    )
