"""Samplers against transformers' logits processors."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from loadstone import SamplingParams
from loadstone.sampling.draw import Failed, Score
from loadstone.sampling.sample import answer
from tests.sampling.helpers import draw, logits_after, logits_of, probabilities


def reference(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    scores = transformers.TemperatureLogitsWarper(temperature)(None, torch.tensor(logits[None]).double())
    scores = transformers.TopKLogitsWarper(top_k or len(logits))(None, scores)
    scores = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, scores))
    return scores.softmax(-1)[0].numpy()


@given(
    seed=st.integers(0, 1000),
    spread=st.sampled_from([0.1, 1.0, 4.0]),
    top_k=st.sampled_from([0, 1, 5, 199, 200, 500]),
    top_p=st.sampled_from([1e-9, 0.3, 0.9, 0.99, 1.0]),
    min_p=st.sampled_from([0.0, 0.05, 1.0]),
)
def test_the_same_tokens_are_kept(seed, spread, top_k, top_p, min_p):
    logits, limits = logits_of(seed, spread=spread), {"top_k": top_k, "top_p": top_p, "min_p": min_p}
    assert list(np.flatnonzero(probabilities(logits, draw(**limits)))) == list(
        np.flatnonzero(reference(logits, **limits))
    )


@pytest.mark.parametrize("params", [{"temperature": 1e30, "top_k": 2}, {"top_k": np.uint32(2)}], ids=str)
def test_top_k_holds_for_odd_values(params):
    logits = np.float32([1, 3, 2, 3.1, 0])
    assert {answer(logits, draw(seed=seed, **params)).token_id for seed in range(50)} == {1, 3}


@pytest.mark.parametrize(
    "params", [{}, {"temperature": 0.5}, {"temperature": 3.0, "top_p": 0.8}, {"top_k": 3}], ids=str
)
@pytest.mark.parametrize("varied", ["seed", "position"])
def test_tokens_are_drawn_as_often_as_they_should_be(params, varied):
    logits, trials = logits_of(1, count=12, spread=1.5), 3000
    draws = (draw(seed=i, **params) if varied == "seed" else draw(np.zeros(i, int), **params) for i in range(trials))
    counts = np.bincount([answer(logits, each).token_id for each in draws], minlength=12)
    expected = reference(logits, **params) * trials
    assert (np.abs(counts - expected) <= 4 * np.sqrt(expected) + (expected > 0)).all()


def test_repetition_counts_the_prompt_and_the_other_penalties_do_not():
    logits, history = logits_of(2), [3, 3, 8, 5, 5, 5, 9, 3]
    penalise = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    expected = penalise(torch.tensor([history]), torch.tensor(logits[None]))[0].numpy()
    expected[[5, 9, 3]] -= np.array([3, 1, 1]) * 0.5 - 0.25
    asked = draw(history, 3, repetition_penalty=1.3, frequency_penalty=0.5, presence_penalty=-0.25)
    np.testing.assert_allclose(logits_after(logits, asked), expected, atol=1e-6)


def test_logprobs_are_the_models_own_whatever_the_settings():
    logits = logits_of(3)
    order, expected = np.argsort(-logits).tolist(), torch.tensor(logits).log_softmax(-1)
    drawn = answer(logits, draw(order[:6], 6, temperature=0.01, top_k=1, repetition_penalty=100, logprobs=3))
    assert [(each.token_id, each.rank) for each in drawn.ratings] == [(order[i], i + 1) for i in (6, 0, 1, 2)]
    assert [each.logprob for each in drawn.ratings] == pytest.approx(
        expected[[order[6], *order[:3]]].tolist(), abs=1e-5
    )
    assert len(answer(logits, Score(4, alternatives=-1)).ratings) == 200


def test_ties_rank_by_id():
    assert [(each.token_id, each.rank) for each in answer(np.zeros(9, "f"), Score(5, 2)).ratings] == [
        (5, 6),
        (0, 1),
        (1, 2),
    ]


@pytest.mark.parametrize("temperature", [0, 1e-5, 1e37])
def test_extreme_temperatures_never_choose_a_banned_token(temperature):
    logits = np.float32([-np.inf, 80, -np.inf])
    assert {answer(logits, draw(seed=seed, temperature=temperature)).token_id for seed in range(20)} == {1}


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_logits_that_are_not_finite_fail(value):
    logits = logits_of(4)
    logits[77] = value
    assert isinstance(answer(logits, draw()), Failed)


@pytest.mark.parametrize(
    "params",
    [
        *({"temperature": value} for value in (-1, float("nan"), float("inf"), "1", True, 10**400)),
        *({"top_p": value} for value in (0, 1.1)),
        *({"n": value} for value in (0, 129, 1.0)),
        {"top_k": -2},
        {"min_p": 2},
        {"presence_penalty": 2.5},
        {"repetition_penalty": 0},
        {"max_tokens": 0},
        {"min_tokens": 17},
        {"stop": [""]},
        {"stop": ["a"] * 257},
        {"stop": "a", "detokenize": False},
        {"bad_words": "word"},
        {"logit_bias": {"1": 1}},
        {"logit_bias": {1: 101}},
        {"allowed_token_ids": []},
        {"ignore_eos": "no"},
        {"eta_cutoff": 3},
        {"epsilon_cutoff": 1},
        {"tfs": 0},
        {"mirostat_mode": 1},
        {"no_repeat_ngram_size": 257},
        {"dry_base": 0.5},
        {"dry_allowed_length": 12, "dry_multiplier": 1},
        {"dry_sequence_breakers": "ab"},
        *({"exponential_decay_length_penalty": value} for value in ((1,), (-1, 2), (1, 0.5), 2)),
        *({"sampler_priority": value} for value in ([6, 0, 1], [*range(14), 0], [*range(13), 14], [[]], "dry")),
        {"structured_outputs": {"regex": "a"}},
    ],
    ids=lambda params: f"{params!s:.40}",
)
def test_a_bad_value_is_refused_by_name(params):
    with pytest.raises(ValueError) as refusal:
        SamplingParams(**params)
    assert refusal.value.param == next(iter(params))
