"""Groups of devices: NCCL on as many GPUs as there are, and otherwise Gloo. Members are threads, on real links."""

import itertools
import os
import socket

import numpy as np
import psutil
import pytest
import torch

from loadstone.backends.native.collectives import RankLost
from loadstone.backends.torch import collectives, transports
from loadstone.backends.torch.collectives import Group
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.graphs import Camera
from loadstone.cluster.threads import in_thread
from loadstone.cluster.wire.links import Link
from loadstone.errors import SettingsError
from tests.gpu.hardware import ON_GPU

MOST = min(3, torch.cuda.device_count()) if ON_GPU else 3
needs_two = pytest.mark.skipif(MOST < 2, reason="needs two GPUs")


class Team:
    def __init__(self, place, size, address="127.0.0.1"):
        self.devices = [Device(torch.device(place.type, n) if ON_GPU else place, torch.float32) for n in range(size)]
        self.lines = [{} for _ in range(size)]
        for one, other in itertools.combinations(range(size), 2):
            self.lines[one][other], self.lines[other][one] = map(Link, socket.socketpair())
        self.groups = [Group(self.devices[rank], address, rank, self.lines[rank]) for rank in range(size)]

    def start(self, rank, work):
        def on_its_device():
            self.devices[rank].enter()
            return work(self.groups[rank], self.devices[rank].place)

        return in_thread("member", on_its_device)

    def each(self, work):
        return [future.result(120) for future in [self.start(rank, work) for rank in range(len(self.groups))]]


@pytest.fixture
def team(place):
    made = []

    def team(size=MOST, formed=True, as_pair=False, **options):
        made.append(Team(place, size, **options))
        if formed:
            made[-1].each(lambda group, _: group.form(as_pair))
        return made[-1]

    yield team
    for each in made:
        for line in (line for lines in each.lines for line in lines.values()):
            line.close()
        for abort in [in_thread("abort", group.abort) for group in each.groups]:
            abort.result(120)


@pytest.mark.parametrize("rows", [0, 1, 37])
def test_all_get_the_same_sum_and_keep_their_terms(team, rng, rows):
    terms = rng.standard_normal((MOST, rows, 50), np.float32)

    def add(group, place):
        wide = torch.tensor(terms[group.rank], device=place)
        total = group.sum(wide[:, 3:44]).cpu().numpy()
        assert np.array_equal(wide.cpu().numpy(), terms[group.rank])
        return total

    sums = team().each(add)
    np.testing.assert_allclose(sums[0], terms[:, :, 3:44].sum(0, np.float64), atol=1e-5)
    assert all(np.array_equal(each, sums[0]) for each in sums)


@pytest.mark.parametrize("rows", [0, 5])
def test_columns_of_any_widths_are_gathered_in_order(team, rng, rows):
    widths = [7, 0, 12][:MOST]
    parts = [rng.standard_normal((rows, width), np.float32) for width in widths]

    def gather(group, place):
        own = torch.tensor(parts[group.rank], device=place)
        return group.gather(own, widths), group.gather_on_first(own, widths)

    everywhere, on_first = zip(*team().each(gather), strict=True)
    assert all(np.array_equal(each.cpu(), np.hstack(parts)) for each in (*everywhere, on_first[0]))
    assert on_first[1:] == (None,) * (MOST - 1)


@needs_two
def test_a_pair_passes_bytes_and_leaves_its_line_free(team, rng):
    values, pair = torch.tensor(rng.integers(256, size=300_001, dtype=np.uint8)), team(2, as_pair=True)

    def trade(group, place):
        return group.receive([len(values)], torch.uint8).cpu() if group.rank else group.send(values.to(place))

    assert torch.equal(pair.each(trade)[1], values)
    pair.groups[0]._meeting.set("exception_dump", b"0")  # As torch's watchdog does when NCCL fails.
    pair.lines[0][1].post("next")
    assert pair.lines[1][0].receive() == "next"


@pytest.mark.skipif(not ON_GPU, reason="needs a GPU")
def test_a_graph_replays_a_sum_and_a_gather(team):
    one = team(1)
    [group], [device] = one.groups, one.devices
    x, out = torch.zeros((2, 4, 8), device=device.place)
    replay = Camera(device).capture(lambda: out.copy_(group.gather(group.sum(x), [8])))
    x.fill_(3)
    replay()
    assert group.can_be_captured and (out == 3).all()


@needs_two
def test_an_abort_frees_a_member_that_waits_and_another_group_can_form(team):
    def add_for_ever(group, place):
        while True:
            group.sum(torch.ones(1, 1, device=place)).item()

    first = team(2)
    waiting = first.start(0, add_for_ever)
    with pytest.raises(TimeoutError):
        waiting.result(0.2)
    first.groups[0].abort()
    assert isinstance(waiting.exception(60), RankLost)
    assert team(2).each(lambda group, place: group.sum(torch.ones(1, 1, device=place)).item()) == [2, 2]


@needs_two
def test_a_member_that_never_comes_is_a_loss(team):
    pair = team(2, formed=False)
    forming = pair.start(1, lambda group, _: group.form())
    pair.lines[0][1].close()
    assert isinstance(forming.exception(60), RankLost)


def test_a_group_listens_only_at_its_address(team):
    def listening():
        return {each.laddr for each in psutil.Process().net_connections() if each.status == psutil.CONN_LISTEN}

    before = listening()
    team()
    assert {address.ip for address in listening() - before} in ({"127.0.0.1"}, *[set()] * (MOST == 1))


def test_a_transport_that_cannot_start_is_named_with_a_fix(team, monkeypatch):
    def refuse(*_):
        raise RuntimeError("no\nshared memory")

    for kind in (transports.Nccl, transports.Gloo):
        monkeypatch.setattr(kind, "open", refuse)
    with pytest.raises(SettingsError, match=r"could not join it to the other workers: no shared memory\. The nodes"):
        team(1)


def test_nccl_is_held_to_loopback_whatever_the_user_named(monkeypatch):
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "ib0")
    assert transports.nccl_environment("127.0.0.1")["NCCL_SOCKET_IFNAME"] in ("=lo", "=lo0")
    assert "NCCL_SOCKET_IFNAME" not in transports.nccl_environment("10.77.0.1")
    monkeypatch.delenv("NCCL_SOCKET_IFNAME")
    monkeypatch.setattr(psutil, "net_if_addrs", dict)
    with pytest.raises(RuntimeError, match=r"no interface has the address 10\.77\.0\.1"):
        transports.nccl_environment("10.77.0.1")


@pytest.mark.skipif(ON_GPU, reason="NCCL itself runs in the other tests")
def test_nccl_is_set_up_before_it_starts_and_aborted_by_name(team, monkeypatch):
    gloo, seen = torch.distributed.ProcessGroupGloo, []

    class StandIn:
        """With the signatures of torch's stubs."""

        Options = gloo._Options

        def __init__(self, store, rank, size, options):
            seen.append((os.environ["NCCL_SOCKET_IFNAME"][:3], os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"]))
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            self._real = gloo(store, rank, size, options)

        def allreduce(self, tensors, options):
            assert not options.asyncOp
            self._real.allreduce(tensors, options).wait()  # On the current stream, there is no Work.

        def abort(self):
            seen.append("abort")

    monkeypatch.setattr(os, "environ", dict(os.environ))
    monkeypatch.setattr(torch.distributed, "ProcessGroupNCCL", StandIn, raising=False)
    monkeypatch.setattr(collectives, "transport_name", lambda device: "NCCL 2.28")
    pair = team(2)
    assert pair.each(lambda group, _: (group.can_be_captured, group.sum(torch.ones(1, 1)).item())) == [(True, 2)] * 2
    pair.groups[0].abort()
    assert seen == [("=lo", "0"), ("=lo", "0"), "abort"]
