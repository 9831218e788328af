"""Sampling on the device, against the samplers of the CPU."""

import itertools
import logging
import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.plain import sampling as plain
from loadstone.backends.torch.sampling import DeviceSampler, ratings, sampler
from loadstone.backends.torch.triton import sampling as fused
from loadstone.errors import DeadEndError
from loadstone.sampling.draw import MISGUESSED, Draw, Drawn, Failed, Score
from loadstone.sampling.guesses import answers_in_turn
from loadstone.sampling.order import DEFAULT_ORDER
from tests.gpu.hardware import ON_GPU
from tests.sampling.helpers import END, draw, probabilities

COMMON = ("temperature", "top_k", "top_p", "min_p")
WIDTH = 250


@pytest.fixture(params=["plain", "triton"])
def on_device(request, place, caplog):
    yield DeviceSampler(Device(place, torch.float32, request.param))
    assert not caplog.get_records("call")


def logits_of(rng, rows, width=WIDTH, spread=3.0):
    return rng.normal(0, spread, (rows, width)).astype(np.float32)


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        if isinstance(theirs, Failed) or theirs.ratings is None:
            assert ours == theirs
            continue
        assert (ours.token_id, ours.memory) == (theirs.token_id, theirs.memory)
        assert [(it.token_id, it.rank) for it in ours.ratings] == [(it.token_id, it.rank) for it in theirs.ratings]
        assert [it.logprob for it in ours.ratings] == pytest.approx([it.logprob for it in theirs.ratings], abs=1e-5)


def compare(on_device, place, logits, asks, stays_on_device=True):
    tensor = torch.tensor(logits, device=place)
    sampled = on_device.start(tensor, asks)
    assert np.array_equal(tensor.cpu().numpy(), logits, equal_nan=True)
    tensor.zero_()  # As the next step does.
    assert_same(sampled.answers(), answers_in_turn(logits, asks))
    assert (sampled.tokens() is not None) == stays_on_device
    return sampled.answers()


def in_order(stages):
    return [*(name for name in DEFAULT_ORDER if name not in COMMON), *stages]


@pytest.mark.parametrize("has_ties", [False, True])
def test_the_common_samplers_in_every_order(on_device, place, rng, monkeypatch, has_ties):
    monkeypatch.setattr(fused, "_BLOCK", 128)
    asks = [
        draw(
            seed=seed,
            sampler_priority=in_order(stages),
            temperature=float(rng.choice([0, 0.01, 0.6, 1, 3, 3, 90])),
            top_k=int(rng.choice([0, 1, 5, 40, 40, WIDTH, 10**12])),
            top_p=float(rng.choice([1, 1e-60, 0.5, 0.9, 0.9, 0.999])),
            min_p=float(rng.choice([0, 0, 1e-300, 0.01, 0.2, 1])),
        )
        for seed, stages in enumerate(list(itertools.permutations(COMMON)) * 2)
    ]
    logits = logits_of(rng, len(asks)) * rng.choice([0.05, 0.3, 1], (len(asks), 1)).astype(np.float32)
    logits[rng.random(logits.shape) < 0.1] = -np.inf
    compare(on_device, place, logits.round() if has_ties else logits, asks)


@pytest.mark.parametrize("has_ties", [False, True])
def test_the_last_token_that_each_cut_keeps(on_device, place, rng, monkeypatch, has_ties):
    """Logits fall with their ids and the chance is almost 1, so the token shows where the cut was."""
    monkeypatch.setattr(Draw, "chance", lambda _: 1 - 2**-48)
    settings = {"temperature": 2, "top_k": 60, "top_p": 0.8, "min_p": 0.5}
    chains = [stages for count in (1, 2, 3) for stages in itertools.permutations(COMMON, count)]
    asks = [
        draw(sampler_priority=in_order(dict.fromkeys(stages + COMMON)), **{name: settings[name] for name in stages})
        for stages in chains
    ]
    logits = -np.sort(logits_of(rng, len(asks), spread=0.6))
    answers = compare(on_device, place, logits.round(1) if has_ties else logits, asks)
    assert len({answer.token_id for answer in answers}) > 15


@pytest.mark.parametrize("settings", [{"top_k": 7}, {"top_k": 30, "top_p": 0.7}, {"min_p": 0.1}, {"temperature": 0}])
def test_a_step_that_needs_only_some_tokens_in_order(on_device, place, rng, settings):
    asks = [draw(seed=seed, **settings) for seed in range(6)]
    compare(on_device, place, logits_of(rng, len(asks), spread=1).round(1), asks)


@pytest.mark.parametrize("width", [151936, 32001] if ON_GPU else [32001])
def test_a_whole_vocabulary_differs_only_at_a_boundary(on_device, place, rng, width):
    settings = [{}, {"top_p": 0.9}, {"top_k": 20, "top_p": 0.8, "temperature": 0.7}, {"temperature": 0}]
    asks = [draw(seed=seed, **each) for seed, each in enumerate(settings * (64 if ON_GPU else 2))]
    logits = logits_of(rng, len(asks), width)
    logits[len(asks) // 2 :] /= 4
    wider = torch.tensor(np.pad(logits, ((0, 0), (0, 16)), constant_values=99), device=place)
    answers = on_device.answers(wider[:, :width], asks)
    assert answers == on_device.answers(wider[:, :width].flip(0), asks[::-1])[::-1]
    for row, ask, ours, theirs in zip(logits, asks, answers, answers_in_turn(logits, asks), strict=True):
        if ours != theirs:
            assert ask.sampler.params.temperature
            bounds = np.cumsum(shares := probabilities(row, ask))
            slack = 1e-6 + (2 * shares[shares > 0].min() if "top_p" in ask.sampler.chain else 0)
            assert bounds[ours.token_id] - shares[ours.token_id] - slack < ask.chance() < bounds[ours.token_id] + slack


def test_penalties_bans_biases_and_masks(on_device, place, rng):
    logits, asks = logits_of(rng, 36, spread=1), []
    logits[:, END] += 3
    logits[::3] -= 9
    for row, temperature in enumerate([0, 0.8] * 18):
        likely = np.argsort(-logits[row])[:12].tolist()
        settings = [
            {"repetition_penalty": 1.6},
            {"repetition_penalty": 1.6, "repetition_penalty_range": 3},
            {"frequency_penalty": 0.2, "presence_penalty": 0.5},
            {"repetition_penalty": 1.1, "frequency_penalty": -0.3, "logit_bias": {likely[3]: 2, likely[0]: -np.inf}},
            {"min_tokens": 21, "max_tokens": 30},
            {"min_tokens": 20, "max_tokens": 30},
            {"custom_token_bans": likely[:3], "logit_bias": {likely[0]: 100, likely[9]: 1.5}},
            {"allowed_token_ids": likely[2:], "permitted": likely[::3]},
            {"permitted": [31, 32, 63, WIDTH - 1]},
        ][row % 9]
        history = [*rng.integers(0, WIDTH, 30), *rng.choice(likely, 20)]
        asks.append(draw(history, 30, seed=row, temperature=temperature, logprobs=row % 5 or None, **settings))
    answers = compare(on_device, place, logits, asks)
    assert sum(answer.token_id != best for answer, best in zip(answers[::2], logits.argmax(1)[::2], strict=True)) > 9


def test_a_long_history_is_remembered_but_its_guesses_are_not(on_device, place, rng):
    logits, first = logits_of(rng, 1).repeat(2, 0), draw(temperature=0, repetition_penalty=9)
    order = np.argsort(-logits[0])

    def after(*tokens, guess=None):
        return Draw(first.sampler, 0, np.array(tokens), 1, guess=guess)

    compare(on_device, place, logits, [after(*[order[0]] * 128), after(*[order[0]] * 128, order[1], guess=order[1])])
    for tail, expected in [([order[0]] * 200, 1), ([*[order[0]] * 200, order[1], *[order[2]] * 200], 3)]:
        assert compare(on_device, place, logits[:1], [after(*tail)])[0].token_id == order[expected]


def test_ratings_and_scores_among_ties(on_device, place, rng, monkeypatch):
    monkeypatch.setattr(ratings, "LOGITS_AT_ONCE", 3 * WIDTH)
    asks = [ask for n in (0, 1, 5, 20) for ask in (draw(seed=n, logprobs=n), Score(100 + n, n), draw(seed=n))]
    logits = logits_of(rng, len(asks), spread=1).round()
    logits[-2, 8:] = -np.inf
    compare(on_device, place, logits, asks)
    compare(on_device, place, logits[:2, :9].copy(), [draw(logprobs=20), Score(3, 20)])


def test_a_bad_row_fails_alone(on_device, place, rng):
    asks = [draw(temperature=0), draw(top_p=0.5, logprobs=2), Score(3, 2), draw(custom_token_bans=[5])] * 4
    asks.append(draw(allowed_token_ids=[1], custom_token_bans=[1]))
    logits = logits_of(rng, len(asks))
    logits[:4, 5], logits[4:8, 5], logits[8:12] = np.nan, np.inf, -np.inf
    answers = compare(on_device, place, logits, asks)
    assert [isinstance(answer, Drawn) for answer in answers] == [False] * 12 + [True] * 4 + [False]
    assert answers[-1].kind is DeadEndError
    compare(on_device, place, logits[:3], asks[:3])


def test_rare_samplers_and_guesses_beside_common_ones(on_device, place, rng, monkeypatch):
    monkeypatch.setattr(sampler, "_LOGITS_AT_ONCE", 3 * WIDTH)
    settings = [
        {"mirostat_mode": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
        {"top_k": 9, "frequency_penalty": 1},
        {"typical_p": 0.5},
        {"temperature": 0},
        {"logprobs": -1},
        {"temperature": 1e30, "top_p": 0.1},
        {"skew": 2},
        {"exponential_decay_length_penalty": (0, 9)},
    ]
    logits, asks = logits_of(rng, 4 * len(settings)), []
    for each in settings:
        asks.append(draw(**each))
        for error in (0, 1, 0):
            before = answers_in_turn(logits[: len(asks)], asks)[-1]
            guess = (getattr(before, "token_id", 0) + error) % WIDTH
            asks.append(Draw(asks[-1].sampler, 0, np.append(asks[-1].history, guess), 1, guess=guess))
    answers = compare(on_device, place, logits, asks, stays_on_device=False)
    assert [answer is MISGUESSED for answer in answers] == [False, False, True, True] * len(settings)


def test_rows_that_are_asked_nothing_are_passed_over(on_device, place, rng, monkeypatch):
    monkeypatch.setattr(sampler, "_LOGITS_AT_ONCE", 2 * WIDTH)
    logits, best = logits_of(rng, 6), draw(temperature=0)
    sampled = on_device.start(torch.tensor(logits, device=place), [None, best, None, best, best, None])
    expected = logits.argmax(1)[[1, 3, 4]].tolist()
    assert sampled.tokens().tolist() == [answer.token_id for answer in sampled.answers()] == expected
    assert on_device.answers(torch.empty(0, WIDTH, device=place), []) == []


def test_nothing_waits_for_the_device_before_the_answers_are_wanted(monkeypatch):
    """Tensors on the meta device have no values, so reading one raises."""
    monkeypatch.setattr(sampler, "Download", lambda tensors, device: None)
    settings = {"top_p": 0.9, "repetition_penalty": 2, "presence_penalty": 1, "logit_bias": {1: 1}, "logprobs": 3}
    asks = [draw([1, 2], permitted=[3], **settings), None, Score(1, 2)]
    meta = DeviceSampler(Device(torch.device("meta"), torch.float32))
    assert meta.start(torch.empty(3, WIDTH, device="meta"), asks).tokens().shape == (2,)


@pytest.mark.parametrize("broken", [lambda *given: plain.choose(*given) + 1, lambda *_: 1 / 0])
def test_a_kernel_that_does_not_work_gives_way_to_its_twin(place, rng, monkeypatch, caplog, broken):
    monkeypatch.setattr(fused, "choose", broken)
    on_device = DeviceSampler(Device(place, torch.float32, "triton"))
    for _ in range(2):
        compare(on_device, place, logits_of(rng, 1), [draw(top_k=5)])
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


COMPILING = """
import torch
from loadstone.backends.torch.plain.sampling import Recipes
from loadstone.backends.torch.triton.sampling import choose
from tests.gpu.compiling import compiling_for

for capability in (80, 90):
    with compiling_for(capability) as kernels:
        for rows in (1, 7, 256):
            choose(torch.empty(rows, 151936, device="meta"), Recipes(torch.empty(rows, 8, device="meta"), True, 0))
    assert len(kernels) == 1
"""


def test_one_kernel_is_compiled_for_all_steps():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", COMPILING], env=environment, check=True)
