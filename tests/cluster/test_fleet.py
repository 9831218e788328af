"""Workers under the real engine, by way of LLM's settings. They are threads, and their links are real."""

import gc
import os
import threading
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from loadstone import LLM, CheckpointError, LoRARequest, SamplingParams
from loadstone.cluster.driver.crew import Crew
from loadstone.cluster.lanes import Unavailable
from loadstone.cluster.placing.speeds import typical
from loadstone.cluster.upkeep import recovery, roster
from loadstone.cluster.upkeep.setbacks import Setbacks, Timing
from loadstone.cluster.wire import ports
from loadstone.cluster.worker import natively
from loadstone.diagnosis.checking import load_and_report
from loadstone.engine import spreading
from loadstone.engine.demand import PROCESS_BYTES
from loadstone.engine.settings import EngineSettings
from loadstone.errors import LoadstoneError, SettingsError
from loadstone.progress import no_progress
from tests import tiny
from tests.checkpoint.adapters import save_adapter
from tests.cluster.harness import ThreadHosts, in_thread, node, wait_until
from tests.cluster.rig import CALM, QUICK
from tests.cluster.stand_ins import sketch

PARAMS = SamplingParams(seed=1, max_tokens=6, ignore_eos=True, logprobs=2)
PROMPTS = [tiny.prompt(length) for length in (34, 3, 9)]
SIZES = {"threads": 1, "max_num_batched_tokens": 32, "max_model_len": 128}
TIMING = Timing(look=0.01, answer=30, last_answer=30, rest=0.01, calm=600)
SPLIT = {"prefill_workers": 1, "decode_workers": 1}
ONE_WORKER = PROCESS_BYTES + 1_500_000
"""Memory for two of the model's four layers."""


class Machines(ThreadHosts):
    """Their memory and speed are made up. The server runs on none of them, unless one is named "here"."""

    def __init__(self, names, memory=8 << 30, speeds=None):
        super().__init__(*(node(name, is_local=name == "here") for name in names))
        self.memory, self.speeds, self.surveys, self.closed = memory, speeds or {}, [], False
        self.before_worker = lambda node: None

    def start(self, node, make, *arguments, gpus=0):
        if make is not roster.Surveyor:
            self.before_worker(node)
            return super().start(node, make, *arguments)
        return super().start(node, partial(Surveyor, self, node.name))

    def workers(self, name=None):
        return [each for each in self.running(name) if not isinstance(each.object, Surveyor)]

    def join(self, name):
        self.alive.append(replace(node(name), id=f"again-{len(self.started)}"))

    def close(self):
        super().close()
        self.closed = True


class Surveyor:
    def __init__(self, hosts, name):
        self.hosts, self.name = hosts, name

    def survey(self, threads, probe, device, settings):
        self.hosts.surveys.append((self.name, probe is not None))
        if self.name == "outdated":
            raise SettingsError("The node outdated has another version.")
        speeds = replace(typical(threads), products={"any": ((1, self.hosts.speeds.get(self.name, 1) * 1e8),)})
        return self.hosts.memory, probe and speeds, None


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.save_folder(tiny.network("qwen2", num_hidden_layers=4), tmp_path_factory.mktemp("deep"))


@pytest.fixture(scope="module")
def plain(folder):
    return LLM(folder, enable_lora=True, **SIZES)


@pytest.fixture(scope="module")
def expected(plain):
    return results(plain)


@pytest.fixture
def use(monkeypatch):
    def use(hosts, timing=TIMING, patience=CALM):
        monkeypatch.setattr(spreading, "open_hosts", lambda settings: hosts)
        monkeypatch.setattr(spreading, "TIMING", timing)
        monkeypatch.setattr(spreading, "Crew", partial(Crew, patience=patience))

    return use


@pytest.fixture
def spread(folder, use):
    made = []

    def spread(hosts, timing=TIMING, patience=CALM, model=folder, **settings):
        use(hosts, timing, patience)
        made.append(LLM(model, ray_address="made-up", **SIZES | settings))
        return made[-1]

    yield spread
    for llm in made:
        llm._engine.close()


def results(llm, **options):
    return [(out.outputs[0].token_ids, out.outputs[0].logprobs) for out in llm.generate(PROMPTS, PARAMS, **options)]


def seats(llm):
    return [[names for names, _ in lane] for lane in sketch(llm._engine.fleet.placement)]


def in_mid_stream(llm, fault):
    """The fault comes between two steps, when some tokens have been sent."""
    tokens = []

    def observe(batch, grown):
        tokens.extend(grown)
        if len(tokens) >= 4:
            llm._engine.observer = None
            fault()

    llm._engine.observer = observe


@pytest.mark.parametrize("split", [{}, SPLIT], ids=["together", "split"])
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("stages", [1, 2])
def test_every_combination_answers_as_one_process_does_and_survives_a_node(spread, expected, stages, ranks, split):
    hosts = Machines("abc")
    sizes = {"pipeline_parallel_size": stages, "tensor_parallel_size": ranks, **split}
    llm = spread(hosts, **sizes)
    assert len(hosts.workers()) == (stages * ranks * (2 if split else 1) if split or stages * ranks > 1 else 3)
    calm = results(llm)
    assert [tokens for tokens, _ in calm] == [tokens for tokens, _ in expected]
    assert ranks > 1 or calm == expected
    in_mid_stream(llm, partial(hosts.remove, "a"))
    assert results(llm) == calm
    assert "a" not in str(seats(llm))


def test_a_killed_worker_is_started_again_even_when_idle_and_the_others_stay(spread, expected):
    llm = spread(hosts := Machines("ab"))
    [kept], [killed] = hosts.workers("a"), hosts.workers("b")
    killed.kill()
    wait_until(lambda: hosts.workers("b"))
    assert results(llm) == expected and hosts.workers("a") == [kept]
    assert sorted(hosts.surveys) == [("a", True), ("b", False), ("b", True)]


def test_work_leaves_a_silent_node_that_is_still_listed_and_comes_back(spread, expected):
    llm = spread(hosts := Machines("ab"), replace(TIMING, answer=0.05, restarts=9, losses=99), QUICK)
    in_mid_stream(llm, partial(hosts.cut, "b"))
    assert results(llm) == expected and seats(llm) == [["a"]]
    assert [each.name for each in llm._engine.fleet.nodes()] == ["a"]
    hosts.mend()
    wait_until(lambda: seats(llm) == [["a", "b"]])
    assert results(llm) == expected


def test_nodes_that_answer_but_cannot_reach_each_other_are_not_tried_for_ever(spread, expected, monkeypatch):
    llm = spread(hosts := Machines("ab"), replace(TIMING, rest=600, restarts=9, losses=99), QUICK)
    monkeypatch.setattr(ports, "dial", partial(ports.dial, seconds=0.1))  # Of one worker by another.
    in_mid_stream(llm, partial(hosts.cut, "a", "b"))
    assert results(llm) == expected and seats(llm) in ([["a"]], [["b"]])


def test_a_stream_lives_through_the_return_of_a_topologys_node(spread, expected, tmp_path):
    (path := tmp_path / "topology.yml").write_text("b: {layers: [model.layers.1-2]}")
    llm = spread(hosts := Machines(["here", "b"]), topology=path)
    assert seats(llm) == [["here", "b", "here"]] and hosts.surveys == [("b", False)]
    hosts.remove("b")
    wait_until(lambda: seats(llm) == [["here"]])
    in_mid_stream(llm, lambda: (hosts.join("b"), wait_until(lambda: len(seats(llm)[0]) == 3)))
    assert results(llm) == expected and seats(llm) == [["here", "b", "here"]]


def test_an_outage_names_the_node_and_ends_when_it_returns(spread, expected):
    llm = spread(hosts := Machines(["attic", "cellar"], ONE_WORKER))
    in_mid_stream(llm, partial(hosts.remove, "cellar"))
    for _ in ("open", "new"):
        with pytest.raises(Unavailable, match="cannot run without cellar"):
            results(llm)
    hosts.join("cellar")
    wait_until(lambda: not llm._engine.failure)
    assert results(llm) == expected


def test_two_nodes_may_go_at_once(spread, expected):
    llm = spread(hosts := Machines("abc"))
    in_mid_stream(llm, lambda: (hosts.remove("a"), hosts.remove("c")))
    assert results(llm) == expected and seats(llm) == [["b"]]


def test_a_worker_that_keeps_dying_gives_an_outage_however_long_it_takes_to_load(spread, monkeypatch):
    llm = spread(hosts := Machines(["here"]), replace(TIMING, rest=600, longest_rest=600))
    monkeypatch.setattr(
        recovery, "time", SimpleNamespace(monotonic=lambda: time.monotonic() + 1e6 * len(hosts.started))
    )
    started, start = len(hosts.started), hosts.start
    hosts.start = lambda *arguments, gpus: (process := start(*arguments), process.kill())[0]
    in_mid_stream(llm, hosts.workers()[0].kill)
    with pytest.raises(Unavailable, match="keep failing on here"):
        results(llm)
    assert len(hosts.started) - started == TIMING.restarts


def test_a_stream_waits_while_its_only_node_rests(spread, expected):
    llm = spread(hosts := Machines(["here"]), replace(TIMING, restarts=0, rest=0.2))
    in_mid_stream(llm, hosts.workers()[0].kill)
    assert results(llm) == expected and len(hosts.started) == 2


@pytest.mark.parametrize("name", ["here", "attic"])
def test_an_outage_for_want_of_memory_ends_when_some_is_freed(spread, expected, monkeypatch, name):
    hosts = Machines([name])
    monkeypatch.setattr(roster, "available_memory", lambda: hosts.memory)
    llm, plenty = spread(hosts, replace(TIMING, longest_rest=0.05)), hosts.memory
    hosts.memory, hosts.alive = 1000, [replace(hosts.alive[0], id="again")]
    hosts.workers()[0].kill()
    wait_until(lambda: f"no longer fits in the free memory of {name}" in str(llm._engine.failure))
    assert not llm._engine.has_stopped
    hosts.memory = plenty
    wait_until(lambda: not llm._engine.failure)
    assert results(llm) == expected


def test_requests_do_not_follow_dying_workers_from_node_to_node_for_ever(spread, expected):
    llm = spread(hosts := Machines("ab"), replace(TIMING, restarts=99, losses=2, rest=0.5))
    llm._engine.observer = lambda batch, grown: hosts.workers()[0].kill()
    with pytest.raises(Unavailable, match="failed 3 times in a row"):
        llm.generate(PROMPTS[0], SamplingParams(max_tokens=80, ignore_eos=True))
    llm._engine.observer = None
    wait_until(lambda: not llm._engine.failure)
    assert results(llm) == expected


def test_a_new_node_that_cannot_load_is_passed_over(spread, expected, caplog):
    def refuse(node):
        if node.name == "b":
            raise SettingsError("b has other weights.")

    llm = spread(hosts := Machines("a"), replace(TIMING, rest=600))
    hosts.before_worker = refuse
    hosts.join("b")
    wait_until(lambda: "b has other weights" in caplog.text)
    assert results(llm) == expected and seats(llm) == [["a"]]


def test_rests_grow_with_setbacks_and_calm_clears_them():
    setbacks, a, now, rests = Setbacks(Timing()), node("a"), 0, []
    for _ in range(9):
        setbacks.note([a, a], now)
        rests.append(next(wait for wait in range(99) if not setbacks.rests(a, now + wait)))
        now += rests[-1]
    assert rests == [0, 0, 0, 2, 4, 8, 16, 30, 30] and setbacks.is_on_probation(a, now + 600)
    setbacks.note([a], now := now + 4000)
    assert not setbacks.rests(a, now) and not setbacks.is_on_probation(a, now + 5)


def test_layers_follow_the_measured_speeds_and_one_machine_is_not_measured(spread):
    assert sketch(spread(Machines("ab", speeds={"a": 3}))._engine.fleet.placement) == [[("b", 1), ("a", 3)]]
    spread(alone := Machines(["here"]), pipeline_parallel_size=2)
    assert not alone.surveys


def test_a_node_with_another_version_is_refused_unless_a_topology_leaves_it_out(spread, tmp_path):
    with pytest.raises(SettingsError, match="outdated has another version"):
        spread(Machines(["a", "outdated"]))
    (path := tmp_path / "topology.yml").write_text("a: {layers: []}")
    assert seats(spread(Machines(["a", "outdated"]), topology=path)) == [["a"]]


def test_a_server_at_home_waits_for_enough_machines_unless_told_how_many(folder, use, caplog):
    use(hosts := Machines("a", ONE_WORKER))
    with pytest.raises(SettingsError, match=r"a needs(.|\n)*--min-workers"):
        LLM(folder, cluster_key="a long enough key", min_workers=0, **SIZES)
    in_thread(lambda: (wait_until(lambda: "Waiting for more workers" in caplog.text), hosts.join("b")))
    llm = LLM(folder, cluster_key="a long enough key", **SIZES)
    assert seats(llm) == [["a", "b"]]
    llm._engine.close()


def test_the_real_survey_measures_a_node(spread, expected):
    assert results(spread(ThreadHosts("here", "there"), pipeline_parallel_size=2)) == expected


def test_adapters_of_the_start_and_of_later_move_with_the_model(spread, plain, expected, tmp_path):
    for name in ("q_proj", "down_proj"):
        save_adapter(tiny.network("qwen2", num_hidden_layers=4), tmp_path / name, "none", target_modules=[name])
    chosen = [LoRARequest("first", 1, tmp_path / "q_proj"), LoRARequest("later", 2, tmp_path / "down_proj"), None]
    llm = spread(hosts := Machines("ab"), lora_modules={"first": tmp_path / "q_proj"})
    in_mid_stream(llm, partial(hosts.remove, "a"))
    assert results(llm, lora_request=chosen) == results(plain, lora_request=chosen) != expected


def test_an_adapter_whose_files_have_gone_fails_only_its_own_requests_after_a_loss(spread, expected, tmp_path):
    save_adapter(tiny.network("qwen2", num_hidden_layers=4), tmp_path / "tuned", "none", target_modules=["q_proj"])
    llm, choice = spread(hosts := Machines("ab"), enable_lora=True), LoRARequest("tuned", 1, tmp_path / "tuned")
    tuned = results(llm, lora_request=choice)
    (tmp_path / "tuned").rename(tmp_path / "away")
    in_mid_stream(llm, partial(hosts.remove, "a"))
    for _ in ("open", "new"):
        with pytest.raises(LoadstoneError, match="adapter's files have changed or gone"):
            results(llm, lora_request=choice)
    assert results(llm) == expected
    (tmp_path / "away").rename(tmp_path / "tuned")
    assert results(llm, lora_request=replace(choice, load_inplace=True)) == tuned


def test_a_worker_that_dies_in_the_first_load_is_named_with_a_fix(spread, monkeypatch):
    hosts = Machines("a")
    monkeypatch.setattr(natively, "Weights", lambda *_: hosts.close())
    with pytest.raises(LoadstoneError, match=r"not be loaded. The worker on node a has died. Check .* memory"):
        spread(hosts)


def test_an_adapter_that_does_not_fit_names_the_node(spread, tmp_path):
    save_adapter(
        tiny.network("qwen2", num_hidden_layers=4),
        tmp_path,
        "none",
        target_modules="all-linear",
        rank_pattern={".*": 128},
    )
    llm = spread(Machines("ab", ONE_WORKER), enable_lora=True)
    with pytest.raises(CheckpointError, match="no memory for the adapter on a, b"):
        results(llm, lora_request=LoRARequest("large", 1, tmp_path))


def test_an_encoder_and_its_decoder_go_by_their_own_names(spread, tmp_path):
    folder = tiny.save_folder(tiny.network("t5"), tmp_path / "t5")
    (path := tmp_path / "topology.yml").write_text("b: {layers: [encoder.block.1, decoder.block.0]}")
    llm = spread(hosts := Machines(["here", "b"]), model=folder, topology=path, **SPLIT)
    assert sketch(llm._engine.fleet.placement) == [[("here", 1), ("b", 2), ("here", 1)]] * 2
    in_mid_stream(llm, partial(hosts.remove, "b"))
    assert results(llm) == results(LLM(folder, **SIZES))


def test_the_report_counts_all_nodes_when_none_could_hold_the_model(folder, use):
    use(Machines("ab", ONE_WORKER))
    engine, report = load_and_report(EngineSettings(model=folder, ray_address="made-up", **SIZES), no_progress)
    engine.close()
    assert report.memory.available == 2 * ONE_WORKER and report.context == 128
    assert ONE_WORKER < report.memory.weights + report.memory.working + report.memory.cache < 2 * ONE_WORKER


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"pipeline_parallel_size": 5}, "at most 4"),
        ({"tensor_parallel_size": 7}, "at most 6"),
        ({"topology": "absent.yml"}, "cannot be read"),
        ({"pipeline_parallel_size": 2, "kv_cache_memory_bytes": 1 << 50}, "is available"),
        ({"pipeline_parallel_size": 2, "hf_overrides": {"intermediate_size": 5}}, "shape"),
    ],
)
def test_refusals_come_before_any_cluster_is_started(folder, monkeypatch, settings, message):
    monkeypatch.setattr(spreading, "open_hosts", lambda settings: pytest.fail("A cluster was started."))
    with pytest.raises(LoadstoneError, match=message):
        LLM(folder, **settings)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SettingsError, CheckpointError])
def test_a_load_that_fails_or_is_interrupted_leaves_nothing(spread, error):
    def interrupt(node):
        if node.name == "b":
            raise error

    hosts = Machines("ab", 1000 if error is CheckpointError else 8 << 30)
    hosts.before_worker = interrupt
    with pytest.raises(error):
        spread(hosts)
    assert hosts.closed


def test_closing_in_the_middle_of_a_move_releases_open_requests(spread):
    llm = spread(hosts := Machines("ab"))
    closer = threading.Thread(target=lambda: (wait_until(lambda: len(hosts.surveys) > 2), llm._engine.close()))
    closer.start()
    in_mid_stream(llm, lambda: (hosts.workers("b")[0].kill(), hosts.cut("b")))
    with pytest.raises(LoadstoneError, match="shut down"):
        results(llm)
    closer.join()
    assert hosts.closed


def test_an_llm_that_is_dropped_ends_its_workers(folder, use):
    use(hosts := Machines("ab"))
    llm = LLM(folder, ray_address="made-up", enable_lora=True, **SIZES)
    results(llm)
    tiny.settle(llm)
    del llm
    gc.collect()
    wait_until(lambda: hosts.closed)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_is_refused_and_harms_nothing(spread, expected):
    llm = spread(Machines("ab"))
    if not (child := os.fork()):
        try:
            with pytest.raises(Unavailable, match="process that forked"):
                results(llm)
            llm._engine.close()
            os._exit(0)
        finally:
            os._exit(1)
    lanes = llm._engine.fleet.lanes()
    assert os.waitpid(child, 0)[1] == 0
    assert results(llm) == expected and llm._engine.fleet.lanes() is lanes
