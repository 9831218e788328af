import asyncio
import threading
from concurrent.futures import Future

import pytest

from loadstone.cluster.home import discovery, gathering, reception, seeking, worker
from loadstone.cluster.home.addresses import host_name
from loadstone.cluster.home.handshake import own_versions
from loadstone.cluster.home.secret import key_of_this_user
from loadstone.cluster.home.server import open_home
from loadstone.cluster.home.settings import WorkerSettings
from loadstone.cluster.lanes import WorkerLost
from loadstone.cluster.settings import ClusterSettings
from loadstone.errors import LoadstoneError, SettingsError
from tests.cluster.harness import wait_until


def workers_of(hosts):
    return [node.name for node in hosts.nodes()[1:]]


def topology(folder, **hosts):
    path = folder / "topology.yml"
    path.write_text("".join(f"{name}:\n  host: {host}\n  layers: []\n" for name, host in hosts.items()))
    return path


def test_workers_join_the_head_with_its_token_and_become_nodes(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "copy").mkdir()
    server = home.serve(min_workers=2)
    home.work(join=server.address, name="cellar", threads=3, model="copy", device="CUDA:1")
    home.wait_for("Found the worker cellar")
    assert not server.hosts.done()
    home.work(join=server.address, name="attic", threads=1)

    own, attic, cellar = server.hosts.result(60).nodes()
    assert (own.name, own.is_local) == (host_name(), True)
    assert (attic.name, attic.cores, attic.model, attic.is_local) == ("attic", 1, None, False)
    assert (cellar.name, cellar.cores, cellar.model) == ("cellar", 3, str(tmp_path / "copy"))
    assert (attic.device, cellar.device) == ("auto", "cuda:1")
    (head,) = home.heads
    assert {(each.node_id, each.head, each.token, each.cores) for each in home.members} == {
        (node.id, head.address, head.token, node.cores) for node in (attic, cellar)
    }


def test_a_worker_outlasts_its_server_and_joins_the_next_with_a_new_token(home):
    first = home.serve(min_workers=1)
    home.work(join=first.address, name="attic")
    first.hosts.result(60).close()
    home.wait_for("No server answers yet")
    assert not home.members[0].alive

    assert workers_of(home.serve(first.port, min_workers=1).hosts.result(60)) == ["attic"]
    assert home.members[-1].token == home.heads[1].token != home.heads[0].token


def test_a_silent_worker_is_dropped_with_its_open_calls_and_returns_as_a_new_node(home, monkeypatch):
    monkeypatch.setattr(reception, "MOST_MISSED_BEATS", 25)
    server = home.serve(min_workers=1)
    attic = home.work(join=server.address, name="attic")
    hosts = server.hosts.result(60)
    (node,) = wait_until(lambda: hosts.nodes()[1:])
    call = hosts.start(node, Future).call("result", 60)
    with attic.loop.frozen():
        home.wait_for("The worker attic", "is gone: it was silent")
        assert workers_of(hosts) == []
        assert isinstance(call.exception(60), WorkerLost)
        assert isinstance(hosts.start(node, Future).call("result", 60).exception(60), WorkerLost)
    assert wait_until(lambda: hosts.nodes()[1:])[0].id != node.id


def test_a_worker_leaves_a_silent_server(home, monkeypatch):
    monkeypatch.setattr(seeking, "MOST_MISSED_BEATS", 25)
    server = home.serve(min_workers=1)
    home.work(join=server.address, name="attic")
    server.hosts.result(60)
    with server.loop.frozen():
        home.wait_for("No longer serving", "it was silent")
        assert not home.members[0].alive


def test_a_worker_whose_ray_dies_or_does_not_start_tells_the_server_and_tries_again(home):
    def fail_once():
        home.before_joining = lambda: None
        raise SettingsError("Ray did not start: no room in /tmp.")

    home.before_joining = fail_once
    server = home.serve(min_workers=1)
    home.work(join=server.address, name="attic")
    hosts = server.hosts.result(60)
    assert home.logged("The worker attic", "did not join: Ray did not start: no room in /tmp.")
    home.members[0].alive = False
    home.wait_for("The worker attic", "is gone: the worker's Ray node has ended")
    wait_until(
        lambda: [node.id for node in hosts.nodes()[1:]] == [member.node_id for member in home.members[1:2]] != []
    )


def test_another_key_is_refused_in_both_logs(home):
    server = home.serve(min_workers=1)
    home.work(join=server.address, name="attic", key="another key altogether")
    home.wait_for("Refused the worker attic at 127.0.0.1: it has another key")
    home.wait_for(f"The server {host_name()} at 127.0.0.1 has another key")
    assert (home.heads, home.members) == ([], [])


@pytest.mark.parametrize("key", ["\ufeffcaf\u00e9 au lait chaud\r\n", " cafe\u0301 au lait chaud"])
def test_a_key_is_the_same_however_it_was_saved(home, key):
    server = home.serve(min_workers=1, key="caf\u00e9 au lait chaud")
    home.work(join=server.address, name="attic", key=key)
    assert workers_of(server.hosts.result(60)) == ["attic"]


@pytest.mark.parametrize("part", ["Loadstone", "Ray", "Python"])
def test_another_version_is_refused_in_both_logs(home, monkeypatch, part):
    monkeypatch.setattr(worker, "own_versions", lambda: own_versions() | {part: "0.0"})
    home.work(join=home.serve().address, name="attic")
    cause = f"the worker has {part} 0.0 and the server has {own_versions()[part]}. Install"
    home.wait_for("Refused the worker attic", cause)
    home.wait_for("refuses attic", cause)
    assert home.heads == []


def test_a_name_that_is_taken_is_refused_until_it_is_free(home):
    server = home.serve(min_workers=1)
    first = home.work(join=server.address, name="attic")
    hosts = server.hosts.result(60)
    home.work(join=server.address, name="Attic")
    home.wait_for("Refused the worker Attic", "is taken")
    home.wait_for("refuses Attic", "is taken")
    assert workers_of(hosts) == ["attic"]
    first.loop.close()
    wait_until(lambda: workers_of(hosts) == ["Attic"])
    assert len(home.logged("Refused the worker Attic")) == 1


def test_unnamed_workers_on_the_servers_machine_are_numbered(home):
    server = home.serve(min_workers=2)
    for _ in range(2):
        home.work(join=server.address)
    assert workers_of(server.hosts.result(60)) == [f"{host_name()}-2", f"{host_name()}-3"]


def test_a_worker_picks_its_own_among_announced_servers_and_speaks_of_others_only_without_it(home, monkeypatch):
    ours, theirs = home.serve(min_workers=1), home.serve(key="the neighbours' key")

    async def browse(browser):
        browser.servers = {"theirs": [("127.0.0.1", theirs.port)], "ours": [("127.0.0.1", ours.port)]}
        browser.found.set()
        await asyncio.Event().wait()

    monkeypatch.setattr(discovery.Browser, "browse", browse)
    monkeypatch.setattr(seeking, "GRACE_SECONDS", 60)
    home.work(name="attic")
    hosts = ours.hosts.result(60)
    assert (workers_of(hosts), home.logged("another key")) == (["attic"], [])
    monkeypatch.setattr(seeking, "GRACE_SECONDS", 0.01)
    hosts.close()
    home.wait_for("The server", "has another key")
    home.wait_for("Refused the worker attic")


def test_without_a_number_the_server_waits_for_one_worker_and_a_lull(home, monkeypatch):
    monkeypatch.setattr(gathering, "LULL_SECONDS", 0.02)
    monkeypatch.setattr(gathering, "_FIRST_REPORT_SECONDS", 0.1)
    server = home.serve()
    home.wait_for("Still waiting for workers")
    assert home.heads == []
    home.work(join=server.address, name="attic")
    assert workers_of(server.hosts.result(60)) == ["attic"]


def test_the_timeout_ends_the_wait_and_latecomers_are_still_taken(home):
    server = home.serve(min_workers=2, discovery_timeout=0.01)
    hosts = server.hosts.result(60)
    assert (workers_of(hosts), len(home.logged("Going on without 2 workers"))) == ([], 1)
    home.work(join=server.address, name="attic")
    wait_until(lambda: workers_of(hosts) == ["attic"])


def test_the_timeout_does_not_cut_off_a_worker_that_is_joining(home, monkeypatch):
    clock, release = [0.0], threading.Event()
    monkeypatch.setattr(gathering, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    home.before_joining = lambda: release.wait(60)
    server = home.serve(discovery_timeout=10)
    home.work(join=server.address, name="attic")
    home.wait_for("Found the worker attic")
    clock[0] = 11
    home.wait_for("Joining it as attic")
    assert not server.hosts.done()
    release.set()
    assert workers_of(server.hosts.result(60)) == ["attic"]


@pytest.mark.parametrize("key", ["a key for cake's set-up", None])
def test_a_topologys_workers_are_invited_and_a_lost_one_is_dialled_again(home, tmp_path, key):
    named, unnamed = home.work(name="ATTIC", key=key), home.work(key=key)
    path = topology(tmp_path, attic=f"127.0.0.1:{named.port}", cellar=f"localhost:{unnamed.port}")
    hosts = home.serve(topology=path, key=key).hosts.result(60)
    assert workers_of(hosts) == ["attic", "cellar"]
    named.loop.close()
    wait_until(lambda: named.result.done() and workers_of(hosts) == ["cellar"])
    home.work(named.port, name="attic", key=key)
    wait_until(lambda: workers_of(hosts) == ["attic", "cellar"])


def test_a_worker_that_the_topology_lacks_is_refused_and_the_missing_one_is_named(home, tmp_path, monkeypatch):
    monkeypatch.setattr(gathering, "_FIRST_REPORT_SECONDS", 0)
    home.serve(topology=topology(tmp_path, attic=f"127.0.0.1:{home.work(name='atic').port}"))
    home.wait_for("Refused the worker atic", "the topology has only attic")
    home.wait_for("refuses atic", "the topology has only attic")
    home.wait_for("Still waiting for attic")


def test_a_topology_may_name_the_servers_own_machine(home, tmp_path):
    path = topology(tmp_path, **{host_name(): "", "attic": f"127.0.0.1:{home.work().port}"})
    assert [node.name for node in home.serve(topology=path).hosts.result(60).nodes()] == [host_name(), "attic"]


def test_addresses_that_cannot_work_are_refused_before_any_wait(home, tmp_path, monkeypatch):
    def refusal(**settings):
        with pytest.raises(SettingsError) as caught:
            open_home(ClusterSettings(sides=(), key="a key of this test", **settings))
        return str(caught.value)

    monkeypatch.setattr("socket.gethostbyname", lambda name: "127.0.1.1")
    assert "desk stands for 127.0.1.1 here" in refusal(address="desk")
    assert "IPv6 address for attic" in refusal(topology=topology(tmp_path, attic="'[::1]:10128'"))
    assert "cannot reach 127.0.0.1" in refusal(topology=topology(tmp_path, attic="192.0.2.1"), address="127.0.0.1")


def test_without_a_key_nothing_reaches_beyond_this_machine(home, tmp_path):
    with pytest.raises(SettingsError, match=r"has attic on other machines.*--cluster-key"):
        open_home(ClusterSettings(sides=(), topology=topology(tmp_path, attic="192.0.2.1:10128")))
    with pytest.raises(SettingsError, match=r"--cluster-address is not loopback.*--cluster-key"):
        open_home(ClusterSettings(sides=(), address="0.0.0.0"))
    for settings in ({}, {"address": "0.0.0.0:10128"}, {"address": "127.0.0.1", "join": "192.0.2.1"}):
        with pytest.raises(SettingsError, match="--cluster-key"):
            worker.work(WorkerSettings(**settings))


def test_the_secret_of_a_keyless_cluster_is_this_users_alone(home, tmp_path):
    assert key_of_this_user() == key_of_this_user()
    (path,) = (tmp_path / "cache/loadstone").iterdir()
    assert path.stat().st_mode & 0o777 == 0o600
    path.chmod(0o644)
    with pytest.raises(SettingsError, match="open to other users"):
        key_of_this_user()


def test_a_copy_of_the_model_that_is_not_there_is_refused_at_once(home, tmp_path):
    with pytest.raises(LoadstoneError, match="nowhere"):
        worker.work(WorkerSettings(address="127.0.0.1:0", model=str(tmp_path / "nowhere")))
