"""Workers on torch give the answers of one process. Their GPUs are made up, and are all the CPU."""

import logging
import threading
import weakref
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from loadstone import LLM, CheckpointError, LoRARequest, StructuredOutputsParams
from loadstone.backends.torch import cache, collectives, transports
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.model import TorchModel
from loadstone.cluster.devices import backend, courier, finding, rating, runner
from loadstone.cluster.devices.finding import Found, Gpu, cpu_chip
from loadstone.cluster.driver.crew import Crew
from loadstone.cluster.driver.executor import LaneExecutor
from loadstone.cluster.hosts import Chip
from loadstone.cluster.lanes import WorkerLost
from loadstone.cluster.placement import Usage
from loadstone.cluster.placing.speeds import typical
from loadstone.cluster.upkeep import roster
from loadstone.cluster.upkeep.setbacks import Timing
from loadstone.cluster.wire.messages import Halt
from loadstone.engine import spreading
from loadstone.errors import SettingsError
from tests import tiny
from tests.checkpoint.adapters import save_adapter
from tests.cluster.harness import ThreadHosts, node, wait_until
from tests.cluster.rig import CALM, PARAMS, Model, Rig, results
from tests.server.harness import serving

PROMPTS = [tiny.prompt(length) for length in (3, 40, 130, 33)]
GREEDY = replace(PARAMS, temperature=0, logprobs=0)
GB = 10**9


@pytest.fixture(scope="module")
def model(tiny_folder):
    return Model(tiny_folder, backend="native")


@pytest.fixture(scope="module")
def expected(model):
    return answers(model.plain)


@pytest.fixture
def rig(model):
    with Rig(model) as rig:
        yield rig


def on_torch(lane, stages=None):
    def moved(post):
        return replace(post, node=replace(post.node, chip=cpu_chip("auto")))

    chosen = range(len(lane.stages)) if stages is None else stages
    return replace(lane, stages=tuple(tuple(map(moved, it)) if n in chosen else it for n, it in enumerate(lane.stages)))


def answers(llm, params=GREEDY, **options):
    """Each token, and its log-probability."""
    choices = (choice for _, each in results(llm, PROMPTS, params, **options) for choice in each)
    return np.array(
        [(token, row[token].logprob) for ids, rows in choices for token, row in zip(ids, rows, strict=True)]
    )


def assert_alike(found, expected):
    np.testing.assert_allclose(found, expected, atol=0.01)


@pytest.mark.parametrize(
    ("stages", "torch_stages"), [("abc", None), ("a b", None), ("ab c", [1]), ("ab cd", [0])], ids=str
)
def test_ranks_stages_and_both_back_ends_in_one_pipeline(rig, expected, stages, torch_stages):
    assert_alike(answers(rig.llm(on_torch(rig.lane(stages), torch_stages))), expected)


def test_every_kind_of_sampling_and_an_adapter(model, rig, tmp_path):
    save_adapter(tiny.network("qwen2"), tmp_path, "nowhere/never-opened", target_modules="all-linear")
    llm = rig.llm(on_torch(rig.lane("ab")))
    kinds = [
        {},
        {"n": 2, "repetition_penalty": 1.7, "frequency_penalty": 1.0, "top_k": 20},
        {"mirostat_mode": 2, "mirostat_tau": 3.0, "mirostat_eta": 0.9},
        {"structured_outputs": StructuredOutputsParams(regex="[0-9]{12}"), "min_tokens": 2},
    ]
    options = {"params": [replace(PARAMS, **kind) for kind in kinds], "lora_request": LoRARequest("it", 1, tmp_path)}
    assert_alike(answers(llm, **options), answers(model.plain, **options))


@pytest.mark.parametrize(
    ("prefill", "decode", "sides"),
    [("ab", "c d", (1, 1)), ("ab", "cda", (1, 1)), ("a b", "cd", (0, 1)), ("a", "b", (1, 0))],
)
def test_pages_go_from_device_to_device_or_else_over_links(rig, expected, monkeypatch, prefill, decode, sides):
    monkeypatch.setattr(courier, "_BYTES_AT_ONCE", 10_000)
    sent, send = [], collectives.Group.send
    monkeypatch.setattr(collectives.Group, "send", lambda self, x: sent.append(x.dtype) or send(self, x))
    if all(sides):
        monkeypatch.delattr(cache.Pages, "read")
    lanes = rig.lane(prefill, "prefill"), rig.lane(decode, "decode")
    llm = rig.llm(*(on_torch(lane) if side else lane for lane, side in zip(lanes, sides, strict=True)))
    assert_alike(answers(llm), expected)
    assert (torch.uint8 in sent) == all(sides)


def test_moves_between_several_copies_with_ranks_never_wait_in_a_circle(model, rig):
    sides = ("ab", "prefill"), ("cd", "prefill"), ("ac", "decode"), ("bd", "decode")
    llm, prompts = rig.llm(*(on_torch(rig.lane(*side)) for side in sides)), [tiny.prompt(n) for n in range(20, 44)]
    found, expected = ([ids for _, [(ids, _)] in results(each, prompts, GREEDY)] for each in (llm, model.plain))
    assert found == expected


class Machines(ThreadHosts):
    """With so many GPUs each."""

    def __init__(self, **gpus):
        super().__init__(*(node(name) for name in gpus))
        self.gpus, self.sought = gpus, []

    def start(self, node, make, *arguments, gpus=0):
        return super().start(node, partial(Surveyor, self, node.name) if make is roster.Surveyor else make, *arguments)

    def workers(self):
        return [each for each in self.running() if not isinstance(each.object, Surveyor)]


class Surveyor:
    def __init__(self, hosts, name):
        self.hosts, self.name = hosts, name

    def survey(self, threads, probe, device, settings):
        self.hosts.sought.append(device)
        chips = [
            Chip("cpu", "Made-up", "float32", "Gloo", f"{self.name}{n}", 4 * GB)
            for n in range(self.hosts.gpus[self.name])
        ]
        found = Found(tuple(Gpu(chip, 4 * GB, typical(1)) for chip in chips), ("One is too old.",))
        return 16 * GB, probe and typical(threads), None if device == "cpu" else found


@pytest.fixture
def spread(tiny_folder, monkeypatch):
    made = []

    def spread(hosts, **settings):
        monkeypatch.setattr(spreading, "open_hosts", lambda settings: hosts)
        monkeypatch.setattr(spreading, "TIMING", Timing(look=0.01, answer=30, last_answer=30, rest=0.01, calm=600))
        monkeypatch.setattr(spreading, "Crew", partial(Crew, patience=CALM))
        made.append(LLM(tiny_folder, ray_address="made-up", max_model_len=256, **settings))
        return made[-1]

    yield spread
    for llm in made:
        llm._engine.close()


def after_some_tokens(llm, fault):
    tokens = []

    def observe(batch, grown):
        tokens.extend(grown)
        if len(tokens) >= 6:
            llm._engine.observer = None
            fault()

    llm._engine.observer = observe


def test_a_killed_rank_returns_and_the_other_keeps_its_weights_but_not_its_cache(spread, expected, caplog):
    caplog.set_level(logging.INFO, "loadstone")
    llm = spread(hosts := Machines(box=2, laptop=0), tensor_parallel_size=2, gpu_layers=1, enforce_eager=True)
    assert "on box cpu (Made-up, float32) + box cpu (Made-up, float32)" in caplog.text
    assert "On the node box: One is too old." in caplog.text and "gpu_layers has no effect: workers'" in caplog.text
    assert "enforce_eager" not in caplog.text and llm._engine.settings.max_num_batched_tokens == 4096
    kept, killed = hosts.workers()
    weights, earlier = kept.object._backend._held.weights, weakref.ref(kept.object._shift._runner._model)
    after_some_tokens(llm, killed.kill)
    assert_alike(answers(llm), expected)
    assert kept.object._backend._held.weights is weights and kept in hosts.workers() and earlier() is None
    assert hosts.sought.count("auto") == 2


def test_the_topology_routes_say_what_runs_where(tiny_folder, monkeypatch):
    monkeypatch.setattr(spreading, "open_hosts", lambda settings: Machines(box=1, laptop=0))
    with serving(tiny_folder, pipeline_parallel_size=2) as served:
        told, page = (served.web.get(route).json() for route in ("/api/v1/topology", "/page/stages"))
    stages = [(each["node"], each["backend"], each["gpu"]) for each in told["stages"]]
    assert stages == [("laptop", "native", None), ("box", "torch", "Made-up")]
    assert [(each["vram_bytes"], len(each["layers"])) for each in told["workers"]] == [(4 * GB, 1), (0, 1)]
    assert all(each["os"] for each in told["workers"])
    assert sorted(each["name"] for each in page["nodes"]) == ["box", "laptop"]


def test_ranks_check_their_kernels_together_though_only_one_is_new(rig, expected):
    rig.form(lane := on_torch(rig.lane("ab")))
    weights = rig.hosts.running()[1].object._backend._held.weights
    weights.are_kernels_checked = False
    assert_alike(answers(rig.llm(lane)), expected)
    assert weights.are_kernels_checked


def test_a_rank_that_runs_out_of_memory_goes_on_with_a_smaller_cache(spread, expected, monkeypatch, caplog):
    llm = spread(hosts := Machines(box=2), tensor_parallel_size=2)
    workers, [pages] = hosts.workers(), llm._engine.fleet.lanes()[0].pages

    def run_out(*_):
        raise torch.OutOfMemoryError

    after_some_tokens(llm, lambda: setattr(workers[1].object._shift._runner._model, "run_stage", run_out))
    assert_alike(answers(llm), expected)
    assert hosts.workers() == workers and llm._engine.fleet.lanes()[0].pages == (pages * 3 // 4,)
    assert "The worker on node box cpu ran out of memory." in caplog.text and "cut to 75%" in caplog.text


def test_a_gpu_that_fails_for_good_is_named_and_its_worker_replaced(spread, expected, monkeypatch, caplog):
    llm = spread(hosts := Machines(box=2), tensor_parallel_size=2)
    kept, failing = hosts.workers()
    device = failing.object._backend._device
    monkeypatch.setattr(runner, "_lasting_fault", lambda asked: "ECC error" if asked is device else None)

    def fail(*_):
        raise torch.AcceleratorError("ECC error")

    after_some_tokens(llm, lambda: setattr(failing.object._shift._runner._model, "run_stage", fail))
    assert_alike(answers(llm), expected)
    assert failing.dead and kept in hosts.workers()
    assert "On the node box cpu: the CPU has failed (ECC error), so the worker ends." in caplog.text


def test_no_answer_counts_once_a_rank_has_been_told_to_halt(model, rig, monkeypatch):
    """NCCL's kernels run on to their end when they are aborted, and so let the other ranks' sums end too."""
    finish, gate, heard = LaneExecutor._finish, threading.Event(), threading.Event()
    monkeypatch.setattr(LaneExecutor, "_finish", lambda *arguments: finish(*arguments) or heard.set())
    [lane], [remote], [worker] = rig.form("a"), rig.crew._formation.remotes, rig.hosts.running()
    monkeypatch.setattr(worker.object._shift._runner, "answers", lambda *_: gate.wait(60) and [])
    tell = remote.tell

    def answer_first(message):
        if isinstance(message, Halt):
            gate.set()
            assert heard.wait(60)
        tell(message)

    monkeypatch.setattr(remote, "tell", answer_first)
    future = lane.executor.submit(model.step(), [])
    rig.crew._formation.end(WorkerLost("Lost."))
    assert isinstance(future.exception(60), WorkerLost)


@pytest.mark.parametrize(
    ("gpus", "options", "settings", "warning"),
    [
        (0, {}, {"backend": "torch", "gpu_memory_utilization": 0.5}, "gpu_memory_utilization has no effect: no worker"),
        (1, {}, {"device": "cuda", "gpu_layers": 0}, "device has no effect: gpu_layers is 0"),
        (1, {}, {"device": "cuda:1"}, "device has no effect: it numbers a GPU of the server's machine"),
        (1, {"is_local": True, "free_gpus": 1}, {"device": "cuda:1"}, "The number in cuda:1 has no effect: Ray"),
    ],
)
def test_a_setting_for_gpus_that_workers_cannot_follow_is_warned_of(
    spread, monkeypatch, caplog, gpus, options, settings, warning
):
    (hosts := Machines(box=gpus)).alive = [node("box", **options)]
    monkeypatch.setattr(backend, "choose_device", lambda *_: Device(torch.device("cpu"), torch.float32, name="Made-up"))
    spread(hosts, **settings)
    assert [message.startswith(warning) for message in caplog.messages if "no effect" in message] == [True]


def test_the_cache_is_what_the_fullest_gpu_measures_room_for(spread, monkeypatch):
    rehearse, working = runner.TorchRunner.rehearse, [GB, 2 * GB]
    measured = lambda self, order: rehearse(self, order) or Usage(3 * GB, working.pop())  # noqa: E731
    monkeypatch.setattr(runner.TorchRunner, "rehearse", measured)
    llm = spread(hosts := Machines(box=2), pipeline_parallel_size=2, gpu_memory_utilization=0.751)
    [group] = hosts.workers()[0].object._backend._held.stage.cache_groups
    assert llm._engine.fleet.lanes()[0].pages == (4_000_000 // cache.page_bytes(group),)


def test_a_capture_that_fails_at_load_is_a_refusal_with_a_way_round(spread, monkeypatch):
    def fail(*_):
        raise torch.AcceleratorError("CUDA error: operation not permitted when stream is capturing\nSearch for")

    monkeypatch.setattr(TorchModel, "warm_up", fail)
    with pytest.raises(SettingsError, match=r"node box failed.*stream is capturing\. Try --enforce-eager"):
        spread(Machines(box=1))


@pytest.mark.parametrize(
    ("owner", "name", "what", "error"),
    [
        (backend, "Weights", "weights", torch.OutOfMemoryError()),
        (TorchModel, "warm_up", "cache", RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED")),
    ],
)
def test_running_out_at_load_is_a_refusal_with_numbers(spread, monkeypatch, owner, name, what, error):
    def run_out(*_):
        raise error

    monkeypatch.setattr(owner, name, run_out)
    with pytest.raises(CheckpointError, match=rf"(?s)the {what} on node box.*needs about [\d,]+ MB.*--gpu-memory-util"):
        spread(Machines(box=1))


def test_a_gpu_that_is_asked_for_must_be_there_and_the_cpu_is_used_when_asked_for(spread):
    with pytest.raises(SettingsError, match="device is cuda, but no node can use such a GPU"):
        spread(Machines(box=0), device="cuda")
    for settings, chip in (({"device": "cpu"}, None), ({"device": "cpu", "backend": "torch"}, cpu_chip("auto"))):
        llm = spread(hosts := Machines(box=2), **settings)
        assert [each.post.node.chip for each in llm._engine.fleet.status()] == [chip] and hosts.sought == ["cpu"]


def test_a_worker_whose_group_never_lets_go_ends_itself(rig, monkeypatch):
    rig.form(on_torch(rig.lane("ab")))
    stuck, other = rig.hosts.running()
    monkeypatch.setattr(runner, "_SECONDS_TO_LET_GO", 0.05)
    abort = transports.Gloo.abort
    monkeypatch.setattr(transports.Gloo, "abort", lambda self: wait_until(lambda: stuck.dead) and abort(self))
    other.kill()
    wait_until(lambda: stuck.dead)


def test_a_survey_rates_cards_of_one_name_alike_and_passes_on_why_others_are_left_out(monkeypatch):
    def usable_gpus(dtype):
        logging.getLogger("loadstone.backends").warning("A GPU is left out.")
        return [Device(torch.device("cpu"), torch.float32, name=name) for name in "aab"]

    monkeypatch.setattr(finding, "usable_gpus", usable_gpus)
    monkeypatch.setattr(rating, "_SIDE", 64)
    monkeypatch.setattr(rating, "_COPIED_BYTES", 1 << 16)
    found = finding.find_gpus("auto", finding.DeviceSettings(prefers_float16=True))
    first, twin, other = found.gpus
    assert first.speeds == twin.speeds != other.speeds and 0 < first.free <= first.chip.memory
    assert (first.chip.kind, found.remarks) == (("Gloo", "float16"), ("A GPU is left out.",))
    [remark] = finding.find_gpus("cuda:7", finding.DeviceSettings()).remarks
    assert "device is cuda:7, which cannot be used" in remark
