"""Seats workers where a topology file says."""

from collections import Counter
from collections.abc import Iterator, Sequence

from loadstone.checkpoint.messages import listing, printable
from loadstone.cluster.hosts import Node
from loadstone.cluster.placing.gpus import team_of
from loadstone.cluster.placing.seating import SeatedLane, Seating
from loadstone.cluster.placing.topology import Entry, Topology, runs_of
from loadstone.cluster.settings import Side


def pins_layers(topology: Topology) -> bool:
    """As in cake, a file that lists workers but no layers only says which machines to use."""
    return not topology or any(entry.layers for entry in topology)


def node_of(entry: Entry | None, nodes: Sequence[Node]) -> Node | None:
    """A machine. None stands for the server's."""
    nodes = list(dict.fromkeys(node.machine for node in nodes))
    here = [node for node in nodes if node.is_local]
    if entry is None:
        return next(iter(here), None)
    # A worker on the server's machine may have the machine's name too.
    named = sorted((node for node in nodes if node.name.casefold() == entry.name.casefold()), key=here.__contains__)
    host = (entry.host or "").removesuffix(".local")
    at_host = [node for node in nodes if host in (node.address, node.name.lower().removesuffix(".local"))]
    # Among several nodes at one address, it would be a guess.
    return next(iter(named or (at_host if len(at_host) == 1 else [])), None)


def nodes_in(topology: Topology, nodes: Sequence[Node]) -> list[Node]:
    """Those that it lists and the server's machine, with the GPUs that it leaves them."""
    devices = {node_of(entry, nodes): entry.device if entry else "auto" for entry in (None, *topology)}
    return [node for node in nodes if node.machine in devices and (not node.gpu or _is(node, devices[node.machine]))]


def _is(node: Node, device: str) -> bool:
    return node.gpu is not None and device in ("auto", node.gpu.place, node.gpu.place.partition(":")[0])


def conflicts(topology: Topology, sides: Sequence[Side], layers: int) -> Iterator[str]:
    """With the other settings."""
    with_role = [entry.name for entry in topology if entry.role != "both"]
    if with_role and (len(sides) == 1 or not pins_layers(topology)):
        yield (
            f"It gives a role to {listing(with_role)}. That needs layers, and --prefill-workers and --decode-workers."
        )
    for side in sides if pins_layers(topology) else ():
        if side.stages not in (None, 1, stages := len(runs_of(topology, side.role, layers))):
            yield (
                f"It makes {stages} stage{'s' * (stages > 1)}, counting layers that are left to the server's machine, "
                f"but the pipeline's size is {side.stages}. Leave the size out."
            )


def absences(topology: Topology, sides: Sequence[Side], layers: int, nodes: Sequence[Node]) -> Iterator[str]:
    runs = (run for side in sides for run in runs_of(topology, side.role, layers))
    wanted = dict.fromkeys(entry for entry, _ in runs) if pins_layers(topology) else topology
    for entry in wanted:
        if machine := node_of(entry, nodes):
            own = [node for node in nodes if node.gpu and node.machine == machine]
            if entry and entry.device not in ("auto", "cpu") and not any(_is(node, entry.device) for node in own):
                yield (
                    f"{printable(entry.name)} is to use {entry.device}, but the GPUs that it can use are "
                    f"{listing([node.gpu.place for node in own if node.gpu]) or 'none'}. Correct its device, or see "
                    "--device and CUDA_VISIBLE_DEVICES there."
                )
        elif entry is None:
            yield "It leaves layers to the server's machine, which is not a node of this cluster. List every layer."
        else:
            yield (
                f"{printable(entry.name)} is not in the cluster, whose nodes are "
                f"{listing([f'{node.name} ({node.address})' for node in nodes if not node.gpu])}. "
                "Start its worker, or correct its name or host."
            )


def pinned(topology: Topology, sides: Sequence[Side], layers: int, nodes: Sequence[Node]) -> Seating | None:
    """Every lane follows the entries of its role, with all ranks of a stage on its machine's GPUs, if it has any.

    None if a machine is absent, or has too few GPUs. Among GPUs that are equally busy, the first is taken.
    """
    lanes = [(side, runs_of(topology, side.role, layers)) for side in sides for _ in range(side.lanes)]
    seats = {
        (lane, stage): [node for node in nodes if node.machine == machine]
        for lane, (_, runs) in enumerate(lanes)
        for stage, machine in enumerate(node_of(entry, nodes) for entry, _ in runs)
    }
    teams, used = {}, Counter[str]()
    for lane, stage in sorted(seats, key=lambda each: len(seats[each])):  # Those with the least choice go first.
        if (team := _team(seats[lane, stage], lanes[lane][0].ranks, used)) is None:
            return None
        teams[lane, stage] = team
        used.update(node.gpu.identity for node in team if node.gpu)
    return tuple(
        SeatedLane(side.role, tuple(teams[lane, stage] for stage in range(len(runs))), tuple(run for _, run in runs))
        for lane, (side, runs) in enumerate(lanes)
    )


def _team(seats: Sequence[Node], ranks: int, used: Counter[str]) -> tuple[Node, ...] | None:
    """Stages share a GPU if they must, but Ray gives one to only one process."""
    if not (busy := {node: used[node.gpu.identity] for node in seats if node.gpu}):
        return (seats[0],) * ranks if seats else None
    open_to_it = [node for node in busy if node.free_gpus is None or not busy[node]]
    return team_of(sorted(open_to_it, key=busy.__getitem__), ranks)
