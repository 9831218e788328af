"""The cost of a step against sums done by hand, and the measuring of a machine."""

import itertools
import math
import pickle
from dataclasses import replace

import pytest

from loadstone.backends import native
from loadstone.cluster.placing.costs import Load, Prices, layer_work, total
from loadstone.cluster.placing.probe import Probe, blank, probe_for, probe_spec
from loadstone.cluster.placing.speeds import kept_busy, measure, rated
from loadstone.model.step import Piece, Step
from tests.planning.models import EXPERTS, INNER, LAYERS, LLAMA, SHARING, T5, VOCAB, WIDTH, WINDOWED, subject

COUNTS_ARITHMETIC, COUNTS_BYTES = rated(1, math.inf, 1), rated(1, 1, math.inf)
KEYS = WIDTH // 4
OPENING, CLOSING, FEED = WIDTH * (WIDTH + 2 * KEYS), WIDTH * WIDTH, 3 * WIDTH * INNER


def cost(demand, speeds, *pieces, encodings=()):
    work = total(layer_work(demand.spec, demand.tensors))
    return Prices(speeds).seconds(work, Load.of(Step(pieces, encodings)))


def piece(tokens, start=0, outputs=1, encoded=0):
    return Piece((0,) * tokens, start, (), outputs, encoded)


def test_a_chunk_costs_its_multiply_adds(tmp_path):
    pairs = sum(range(101, 111))
    all_but_the_end = 10 * (LAYERS * OPENING + (LAYERS - 1) * (CLOSING + FEED)) + LAYERS * 2 * WIDTH * pairs
    demand = subject(tmp_path)
    assert cost(demand, COUNTS_ARITHMETIC, piece(10, 100, outputs=0)) == pytest.approx(all_but_the_end)
    with_logits = all_but_the_end + CLOSING + FEED + WIDTH * VOCAB
    assert cost(demand, COUNTS_ARITHMETIC, piece(10, 100)) == pytest.approx(with_logits)


@pytest.mark.parametrize(("config", "seen"), [(LLAMA, 100), (WINDOWED, 16)])
def test_weights_are_read_once_and_each_cache_too(tmp_path, config, seen):
    weights, cache = LAYERS * (OPENING + CLOSING + FEED) + WIDTH * VOCAB, LAYERS * 2 * KEYS * seen
    assert cost(subject(tmp_path, config), COUNTS_BYTES, *[piece(1, 99)] * 3) == pytest.approx(
        2 * (weights + 3 * cache)
    )


@pytest.mark.parametrize(("sequences", "read"), [(1, 2), (2, 3.5), (200, 8)])
def test_only_the_experts_that_are_chosen_are_read(tmp_path, sequences, read):
    mixed, dense = (cost(subject(tmp_path, each), COUNTS_BYTES, *[piece(1)] * sequences) for each in (EXPERTS, LLAMA))
    assert mixed - dense == pytest.approx(2 * LAYERS * ((read - 1) * FEED + 8 * WIDTH))


@pytest.mark.parametrize("outputs", [0, 1, 3])
def test_layers_that_borrow_their_keys_attend_only_for_tokens_that_need_logits(tmp_path, outputs):
    demand = subject(tmp_path, SHARING)
    early, late = (cost(demand, COUNTS_ARITHMETIC, piece(10, start, outputs)) for start in (0, 100))
    for_one_key = 2 * 8 * (256 + 512)  # In a sliding layer and a full one. One pair lends, and one borrows.
    assert late - early == pytest.approx(100 * for_one_key * (10 + outputs))


def test_an_encoder_costs_only_when_it_reads(tmp_path):
    demand, token, prompt = subject(tmp_path, T5), piece(1, encoded=50), piece(50, outputs=0, encoded=50)
    extra = cost(demand, COUNTS_ARITHMETIC, token, encodings=(prompt,)) - cost(demand, COUNTS_ARITHMETIC, token)
    encoder_layer, crossing = 4 * 512 * 512 + 2 * 512 * 1024 + 2 * 512 * 50, 2 * 512 * 512
    assert extra == pytest.approx(2 * 50 * (encoder_layer + crossing))


def test_rates_between_those_measured_lie_on_a_line_of_times(tmp_path):
    demand, speeds = subject(tmp_path), replace(rated(1, math.inf, math.inf), products={"BF16": ((1, 1), (5, 2.5))})
    one, three, five, ten = (cost(demand, speeds, *[piece(1)] * count) for count in (1, 3, 5, 10))
    assert (three / one, five / one, ten / one) == pytest.approx((1.5, 2, 4))


def test_a_probe_is_like_its_model_and_holds_each_matrix(tmp_path):
    demand = subject(tmp_path, encoding="Q8_0")
    probe = probe_for(demand.spec, demand.tensors)
    assert replace(probe, weight_bytes=0) == Probe(("Q8_0",), WIDTH, INNER, 8, 2, 128, 0)
    held = native.weight_bytes({weight: blank(weight, "Q8_0") for weight in probe_spec(probe, LAYERS, "Q8_0").weights})
    assert held == pytest.approx(probe.weight_bytes, rel=0.01)


@pytest.mark.parametrize("encoding", ["F32", "Q4_K", "IQ2_XS", "INT4_G128_F16"])
def test_rates_follow_the_clock(encoding):
    probe = Probe((encoding,), 96, 160, 6, 2, 16, weight_bytes=1)
    quick, slow = (measure(1, probe, 1, itertools.count(0, tick).__next__) for tick in (1, 2))
    assert pickle.loads(pickle.dumps(quick)) == quick
    assert replace(quick, threads=2).on(1) == replace(slow, overhead=1, greedy=quick.greedy, sampled=quick.sampled)


def test_cores_can_be_kept_busy_meanwhile():
    with kept_busy(1, probe := Probe(("Q4_0",), 32, 32, 1, 1, 32, weight_bytes=1)):
        assert measure(1, probe, 1).bandwidth > 0
