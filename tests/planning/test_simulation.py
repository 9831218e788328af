"""The simulation against the real engine's steps, against queueing theory, and against sums done by hand."""

import itertools
import statistics
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import SamplingParams
from loadstone.cluster.placing.costs import Load
from loadstone.engine.loading import load_engine
from loadstone.engine.settings import EngineSettings
from loadstone.load.settings import LoadSettings
from loadstone.model.cutting import cut
from loadstone.model.step import Piece, Step
from loadstone.planning.deployment import Site
from loadstone.planning.layouts import Copies, Layout, Shape
from loadstone.planning.search import highest_passing
from loadstone.planning.simulation import simulate
from loadstone.planning.subject import open_subject
from loadstone.planning.timing import LaneTiming
from loadstone.planning.workload import Arrival, Workload
from tests.cli.harness import write_model
from tests.planning.models import (
    EXPERTS,
    KV_HEADS,
    LAYERS,
    LLAMA,
    RECURRENT,
    SHARING,
    SINKS,
    T5,
    WIDTH,
    WINDOWED,
    described,
    subject,
)

ONE, STAGES, RANKS = (Copies(1, shape) for shape in (Shape(), Shape(stages=2), Shape(ranks=2)))
SHORT = Workload(LoadSettings(url="", prompt_tokens=10, output_tokens=10))


def run(demand, machines, sides, arrivals, chunk=512):
    deployment = Site(demand, machines, SHORT).deploy(Layout(sides, chunk, 64))
    return simulate(deployment.timings, deployment.demand.scheduler, arrivals)


def test_its_steps_are_the_engines(tmp_path, monkeypatch):
    """The cache is so small that some answers are dropped and computed again."""
    sizes = {"max_num_batched_tokens": 16, "max_model_len": 96, "kv_cache_memory_bytes": 40_000}
    plain = {"enable_prefix_caching": False, "speculative_config": None}
    given = EngineSettings(model=write_model(tmp_path), threads=1, **plain, **sizes)
    lengths, real, simulated = [(30, 40), (5, 33), (20, 20), (50, 2)], [], []

    def shape(pieces):
        return [(each.start, len(each.token_ids)) for each in pieces]

    engine, ends = load_engine(given), threading.Semaphore(0)
    engine.observer = lambda batch, grown: real.append(shape(batch.pieces))
    asked = (
        (engine.requests.token_prompt([5] * prompt), SamplingParams(max_tokens=output)) for prompt, output in lengths
    )
    engine.submit([engine.requests.request(*each) for each in asked], lambda result: ends.release(), stream=False)
    assert all(ends.acquire(timeout=60) for _ in lengths)
    engine.close()

    seconds = LaneTiming.seconds
    monkeypatch.setattr(LaneTiming, "seconds", lambda *a: simulated.append(shape(a[1].pieces)) or seconds(*a))
    run(open_subject(given), described(tmp_path, {}), (ONE,), [Arrival(0, *each) for each in lengths], chunk=16)
    assert simulated == real and engine.preemptions


def test_a_queue_of_equal_jobs_waits_as_theory_says(tmp_path):
    """Pollaczek and Khinchine: at half load, the mean wait is half of a job."""
    demand, machines = subject(tmp_path), described(tmp_path, {})
    load = Workload(LoadSettings(url="", requests=2000, prompt_tokens=32, output_tokens=1, spread=0))
    job = run(demand, machines, (ONE,), [Arrival(0, 32, 1)], chunk=32)[0].time_to_first_token
    records = run(demand, machines, (ONE,), load.at(0.5 / job), chunk=32)
    assert statistics.mean(each.time_to_first_token for each in records) / job == pytest.approx(1.5, rel=0.06)


def test_stages_double_the_throughput_and_ranks_the_speed_of_one(tmp_path):
    demand, machines = subject(tmp_path), described(tmp_path, {"count": 2})

    def speed_up(side, arrivals):
        alone, spread = (run(demand, machines, (each,), arrivals)[-1].ended for each in (ONE, side))
        return alone / spread

    one, many = [Arrival(0, 1, 20)], [Arrival(0, 1, 20)] * 64
    assert speed_up(STAGES, one) == pytest.approx(1, rel=0.05)
    assert (speed_up(STAGES, many), speed_up(RANKS, one)) == pytest.approx((2, 2), rel=0.1)


@pytest.mark.parametrize(("sides", "crossings"), [((ONE,), 0), ((STAGES,), 2), ((RANKS,), 2 * LAYERS + 1)])
def test_a_token_pays_for_each_crossing(tmp_path, sides, crossings):
    def per_token(latency):
        machines = described(tmp_path, {"count": 2, "network_latency_ms": latency})
        return run(subject(tmp_path), machines, sides, [Arrival(0, 1, 3)])[0].time_per_token

    assert per_token(1001) - per_token(1) == pytest.approx(crossings, abs=1e-6)


def test_the_second_token_waits_for_the_pages(tmp_path):
    def first_gap(gigabits):
        machines = described(tmp_path, {"count": 2, "network_gbit_per_second": gigabits})
        first, second = run(subject(tmp_path), machines, (ONE, ONE), [Arrival(0, 64, 2)])[0].events
        return second - first

    cache_bytes = 64 * LAYERS * 2 * (WIDTH // 8 * KV_HEADS) * 2
    assert first_gap(0.004) - first_gap(0.008) == pytest.approx(cache_bytes / 1e6, rel=0.01)


def test_a_long_prompt_stalls_answers_unless_prefill_is_apart(tmp_path):
    demand, machines = subject(tmp_path), described(tmp_path, {"count": 2})

    def longest_gap(sides):
        events = run(demand, machines, sides, [Arrival(0, 4, 30), Arrival(1, 500, 1)])[0].events
        return max(later - earlier for earlier, later in itertools.pairwise(events))

    assert longest_gap((ONE,)) > 10 * longest_gap((ONE, ONE))


@pytest.mark.parametrize(
    "config", [RECURRENT, SHARING, SINKS, LLAMA, T5, EXPERTS, WINDOWED], ids=lambda config: config["model_type"]
)
def test_every_request_is_answered_in_full(tmp_path, config):
    sides = (Copies(2, Shape(2, 1)), Copies(1, Shape(2, 2)))
    arrivals = Workload(LoadSettings(url="", requests=20, prompt_tokens=40, output_tokens=4, spread=1)).at(50)
    records = run(subject(tmp_path, config), described(tmp_path, {"count": 5}), sides, arrivals, chunk=32)
    for record, arrival in zip(records, arrivals, strict=True):
        assert len(record.events) == arrival.output
        assert [arrival.time, *record.events] == sorted({arrival.time, *record.events})


@settings(max_examples=60)
@given(st.floats(1e-4, 1e4), st.floats(0, 1e4))
def test_the_search_ends_just_below_the_limit(limit, start):
    found = highest_passing(lambda rate: rate <= limit, start, 0.01, 100)
    assert found == 0 if limit < 0.01 else min(limit, 100) / 1.041 <= found <= min(limit, 100)


def test_what_later_layers_share_crosses_the_link_too(tmp_path):
    demand = subject(tmp_path, SHARING | {"hidden_size_per_layer_input": 512})
    link = {"count": 2, "network_gbit_per_second": 1, "network_latency_ms": 1}
    (timing,) = Site(demand, described(tmp_path, link), SHORT).deploy(Layout((STAGES,), 512, 64)).timings
    second = cut(demand.spec, demand.tensors, timing.placed.stages[1][0].share).spec
    _, handing_on, *_ = timing.seconds(Load.of(Step((Piece((0,) * 100, 0, (), 1),))))
    assert second.taken_width > 3 * WIDTH
    assert handing_on == pytest.approx(1e-3 + 100 * second.taken_width * 32 / 1e9)
