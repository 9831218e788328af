"""Workers that are killed, frozen or cut off, and those that only seem so."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from loadstone.backends import native
from loadstone.cluster.lanes import WorkerLost
from loadstone.cluster.wire.pulse import Patience
from loadstone.cluster.worker import natively
from tests import tiny
from tests.cluster.harness import DRIVER, wait_until
from tests.cluster.rig import CALM, PARAMS, QUICK, Model, Rig, results

FAULTS = {
    "killed": (lambda hosts: hosts.running("b")[0].kill(), "has died"),
    "frozen": (lambda hosts: hosts.running("b")[0].freeze(), "frozen or cut off"),
    "cut from the driver": (lambda hosts: hosts.cut("b", DRIVER), "frozen or cut off"),
    "cut from peers": (lambda hosts: (hosts.cut("b", "a"), hosts.cut("b", "c")), "is cut off from node a, c"),
}


@pytest.fixture(scope="module")
def model(tiny_folder):
    return Model(tiny_folder)


@pytest.fixture
def rig(model, request):
    with Rig(model, patience=getattr(request, "param", QUICK)) as rig:
        yield rig


class Gate:
    """Holds up calls of a function, from the `first` on."""

    def __init__(self, monkeypatch, owner, name, first=1):
        self.calls, self.opened, real = 0, threading.Event(), getattr(owner, name)

        def gated(*arguments):
            self.calls += 1
            if self.calls >= first:
                self.opened.wait(60)
            return real(*arguments)

        monkeypatch.setattr(owner, name, gated)


def our_threads():
    return {thread for thread in threading.enumerate() if thread.name.startswith("loadstone-")}


def test_the_usual_patience_notices_within_ten_seconds():
    patience = Patience()
    assert (patience.beats + 2 + patience.beats // 4 + 1) * patience.beat < 10


@pytest.mark.parametrize("fault", FAULTS)
def test_an_idle_worker_is_missed_and_named(model, rig, fault):
    cause, words = FAULTS[fault]
    (lane,) = rig.form("a bc")
    cause(rig.hosts)
    error = wait_until(lambda: rig.losses and lane.executor.submit(model.step(), []).exception(60))
    assert isinstance(error, WorkerLost)
    assert rig.losses == [(str(error), rig.placement[0].stages[1][0])]
    assert str(error).startswith("The worker on node b ")
    assert words in str(error)
    wait_until(lambda: [each.node.name for each in rig.hosts.running()] == ["a", "c"])
    assert [each.post.node.name for each in rig.crew.status()] == ["a", "c"]


def test_of_two_that_cannot_reach_each_other_the_servers_own_is_kept(rig):
    rig.form(rig.lane("b", "prefill"), rig.lane("a", "decode"))
    rig.hosts.cut("a", "b")
    assert wait_until(lambda: rig.losses)[0][0] == "The worker on node b is cut off from node a."


def test_open_futures_of_all_lanes_fail_and_ranks_leave_their_sums(model, rig, monkeypatch):
    prefill, decode = (lane.executor for lane in rig.form(rig.lane("ab", "prefill"), rig.lane("c", "decode")))
    waiting, frozen, _ = rig.hosts.running()
    gate = Gate(monkeypatch, frozen.object._shift._runner._model, "run_stage")
    Gate(monkeypatch, frozen.object._shift._runner._model, "export_pages").opened = gate.opened
    futures = [prefill.submit(model.step(), []) for _ in range(3)] + [decode.pull(prefill, (((0, 0),),))]
    wait_until(lambda: gate.calls)
    frozen.freeze()
    assert all(isinstance(each.exception(60), WorkerLost) for each in futures)
    assert waiting.object._holdings.in_use.acquire(timeout=60)
    assert [post.node.name for _, post in rig.losses] == ["b"]
    gate.opened.set()


@pytest.mark.parametrize("stages", ["b a", "ab"])
@pytest.mark.parametrize("rig", [CALM], indirect=True)
def test_answers_go_on_after_a_loss(model, rig, stages):
    llm, params = rig.llm(stages), replace(PARAMS, max_tokens=20, repetition_penalty=1.5)
    prompts, steps = [tiny.prompt(length) for length in (5, 70, 33)], []
    expected = results(llm, prompts, params)
    llm._engine.observer = lambda *_: steps.append(None) or (len(steps) == 9 and rig.hosts.running("b")[0].kill())
    assert results(llm, prompts, params) == expected
    assert (len(rig.losses), len(rig.hosts.started)) == (1, 3)


@pytest.mark.parametrize("fault", ["killed", "frozen"])
def test_a_loss_while_loading_ends_the_wait_and_wastes_no_other_load(model, rig, fault, monkeypatch):
    gate = Gate(monkeypatch, natively, "Weights")
    with ThreadPoolExecutor() as pool:
        forming = pool.submit(rig.form, "a b")
        wait_until(lambda: gate.calls == 2)
        FAULTS[fault][0](rig.hosts)
        assert isinstance(forming.exception(60), WorkerLost)
    assert [post.node.name for _, post in rig.losses] == ["b"]
    gate.opened.set()
    assert results(rig.llm("a b"), tiny.prompt(9)) == results(model.plain, tiny.prompt(9))
    assert gate.calls == 3


@pytest.mark.parametrize("is_gone", [True, False])
def test_a_worker_that_never_starts_is_lost(model, is_gone):
    with Rig(model, patience=replace(QUICK, start=0.3)) as rig:
        lane = rig.lane("b")
        rig.hosts.remove("b") if is_gone else rig.hosts.cut("b")
        with pytest.raises(WorkerLost, match="node b could not be started" if is_gone else "node b did not start"):
            rig.form(lane)
        assert len(rig.losses) == 1


@pytest.mark.parametrize("rig", [CALM], indirect=True)
def test_a_worker_that_dies_between_formations_is_replaced(model, rig):
    rig.form("a b")
    rig.hosts.running("b")[0].kill()
    wait_until(lambda: rig.losses)
    rig.hosts.running("a")[0].kill()
    wait_until(lambda: not rig.crew.status())
    assert rig.form("a b")[0].executor.submit(model.step(), []).result(60) == []
    assert len(rig.losses) == 1


def test_a_long_step_and_a_driver_that_was_held_up_are_no_loss(model, rig, monkeypatch):
    (lane,) = rig.form("a bc")
    step = Gate(monkeypatch, native.NativeModel, "run_stage")
    future = lane.executor.submit(model.step(), [])
    time.sleep(1.5 * QUICK.silence)
    heartbeat = Gate(monkeypatch, rig.crew._watch, "_beat")
    time.sleep(1.5 * QUICK.silence)
    heartbeat.opened.set()
    wait_until(lambda: heartbeat.calls > 3)
    step.opened.set()
    assert (future.result(60), rig.losses) == ([], [])


def test_a_worker_whose_driver_vanishes_ends_itself(rig):
    rig.form("ab")
    rig.crew._watch.close()
    for remote in rig.crew._formation.remotes:
        for link in remote._links.values():
            link.close()
    wait_until(lambda: all(each.left for each in rig.hosts.started))


def test_closing_ends_a_load_and_leaves_no_thread(model, monkeypatch):
    before = our_threads()
    with Rig(model) as rig, ThreadPoolExecutor() as pool:
        (lane, _) = rig.form(rig.lane("ab", "prefill"), rig.lane("c d", "decode"))
        gate = Gate(monkeypatch, natively, "Weights")
        forming = pool.submit(rig.form, "ab", "c")
        wait_until(lambda: gate.calls)
        rig.close()
        assert isinstance(forming.exception(60), WorkerLost)
        gate.opened.set()
    with pytest.raises(WorkerLost, match="shut down"):
        rig.form("a")
    assert isinstance(lane.executor.submit(model.step(), []).exception(0), WorkerLost)
    assert (rig.hosts.running(), rig.losses) == ([], [])
    wait_until(lambda: our_threads() <= before)
