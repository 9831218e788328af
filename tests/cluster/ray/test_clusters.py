"""Real Ray on several hosts."""

from dataclasses import replace

import pytest

from loadstone.cluster.lanes import WorkerLost
from loadstone.errors import SettingsError
from tests.cluster.namespaces import wait_until
from tests.cluster.ray.program import Program

TOKEN = "0123456789abcdef" * 4


def test_three_nodes_contact_only_each_other_and_take_guests(network, home, tmp_path):
    machines = first, second, third = [network.host(name) for name in ("head", "box", "stale")]
    for machine in machines:
        machine.drop_default_route()
    head = f"{first.address}:6379"
    (stale := tmp_path / "loadstone-0.0.7.dist-info").mkdir()
    (stale / "METADATA").write_text("Name: loadstone\nVersion: 0.0.7\n")
    (awkward := tmp_path / "été 1").mkdir()
    owner, member = Program(first, home), Program(second, home)
    outdated = Program(third, home, PYTHONPATH=str(tmp_path), TMPDIR=str(awkward))
    guest = Program(first, home, RAY_AUTH_MODE="token", RAY_AUTH_TOKEN=TOKEN, RAY_ADDRESS="127.0.0.1:6379")

    owner.do("import socket; socket.setdefaulttimeout(0.001)")
    # The head has no CPUs to give, as in KubeRay.
    owner.do("import loadstone.cluster.ray.starting as starting; starting.usable_cores = lambda: 0")
    owner.do(f"hosts = start_head({first.address!r}, {TOKEN!r}, 6379)")
    assert owner.get("hosts.address") == head
    with pytest.raises(SettingsError, match=r"No Ray cluster answers at 10\.77\.0\.1:1: Connection refused"):
        guest.do("hosts_for(ray_address='10.77.0.1:1')")
    member.do(f"node = join_head({head!r}, {TOKEN!r}, {second.address!r}, 3)")
    outdated.do(f"node = join_head({head!r}, {TOKEN!r}, {third.address!r}, 1)")
    nodes = owner.get("hosts.nodes()")
    assert [(node.name, node.address, node.cores, node.is_local) for node in nodes] == [
        ("box", second.address, 3, False),
        ("stale", third.address, 1, False),
    ]
    assert nodes[0].id == member.get("node.node_id")

    guest.do("hosts = hosts_for(threads=2); box, stale = hosts.nodes(); worker = hosts.start(box, Guinea)")
    with pytest.raises(SettingsError, match=r"node stale .* It has Loadstone 0\.0\.7.* pip install"):
        guest.get("hosts.start(stale, Guinea).call('meet').result()")
    assert guest.get("worker.call('run', os.getpid).result()") in second.processes()
    guest.do("late = hosts_for(ray_address='10.77.0.1')")
    assert guest.get("[(node.name, node.cores) for node in late.nodes()]") == [("box", 1)]
    assert guest.get("hosts.nodes()") == [replace(node, free_gpus=0) for node in nodes]  # Only a guest counts GPUs.
    guest.do("hosts.close()")
    wait_until(lambda: guest.get("len(late.nodes())") == 2)

    guest.do("waiting = late.start(box, Guinea).call('meet')")
    owner.do("worker = hosts.start(hosts.nodes()[0], Guinea); worker.call('run', int).result()")
    second.cut_off()
    owner.do("worker.kill()")
    assert isinstance(guest.get("waiting.exception()"), WorkerLost)
    wait_until(lambda: owner.get("hosts.nodes()") == nodes[1:])
    guest.do("late.close()")
    member.do("node.close()")
    assert list(second.processes()) == [member.process.pid]
    assert outdated.get("node.alive")

    owner.do("hosts.close()")
    programs = owner, member, outdated, guest
    assert [program.end() for program in programs] == [0] * 4
    wait_until(lambda: not any(machine.processes() for machine in machines))
    assert [program.errors.read_text() for program in programs] == [""] * 4
    assert list(home.iterdir()) == []
    assert [machine.unroutable() for machine in machines] == [0] * 3
