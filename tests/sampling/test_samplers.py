"""Each sampler against transformers' logits processor for it, or else its formula, written slowly."""

import math

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.sampling.sample import answer
from tests.sampling.helpers import END, draw, logits_after, logits_of, probabilities, softmax

HISTORIES = st.lists(st.integers(0, 3), min_size=1, max_size=40)
quick = settings(max_examples=60, derandomize=True, deadline=None)


def processed(processor, logits, history=(0,)):
    return processor(torch.tensor([history]), torch.tensor(logits[None]).double())[0].numpy()


def rows():
    """Flat and peaked, whole and with tokens that something earlier has banned."""
    for seed in range(24):
        logits = logits_of(seed, spread=(0.3, 2.0, 6.0)[seed % 3])
        if seed % 2:
            logits[seed::3] = -np.inf
        yield logits


def entropy(logits):
    return -sum(p * math.log(p) for p in softmax(logits) if p)


def top_a(logits, a):
    p = softmax(logits)
    return np.where(p >= min(a * p.max() ** 2, p.max()), logits, -np.inf)


def nsigma(logits, n):
    return np.where(logits >= logits.max() - n * logits[logits > -np.inf].std(ddof=1), logits, -np.inf)


def tail_free(logits, share):
    order = np.argsort(-logits)
    curvature = np.abs(np.diff(np.diff(softmax(logits)[order])))
    kept = order[[True, *(np.cumsum(curvature / curvature.sum()) <= share), False]]
    return np.where(np.isin(np.arange(len(logits)), kept), logits, -np.inf)


def dynamic(logits, low, high, exponent):
    return logits / (low + (high - low) * (entropy(logits) / math.log((logits > -np.inf).sum())) ** exponent)


def quadratic(logits, f, c):
    gaps = [float(z - logits.max()) for z in logits]
    return np.array([d if d == -np.inf else -f * (3 - c) * d**2 / 2 + f * (c - 1) * d**3 / 2 for d in gaps])


def xtc(logits, threshold):
    likely = [token for token in np.argsort(-logits) if softmax(logits)[token] >= threshold]
    return np.where(np.isin(np.arange(len(logits)), likely[:-1]), -np.inf, logits)


def warper(kind, value):
    return lambda logits: processed(kind(value), logits)


CASES = [
    *(({"typical_p": p}, warper(transformers.TypicalLogitsWarper, p)) for p in (1e-6, 0.2, 0.9, 0.999)),
    *(({"epsilon_cutoff": p}, warper(transformers.EpsilonLogitsWarper, p)) for p in (3e-4, 0.02, 0.99)),
    *(({"eta_cutoff": p}, warper(transformers.EtaLogitsWarper, p)) for p in (3e-4, 0.02, 0.99)),
    *(({"top_a": a}, lambda z, a=a: top_a(z, a)) for a in (0.05, 0.9, 500)),
    *(({"nsigma": n}, lambda z, n=n: nsigma(z, n)) for n in (0.5, 2)),
    *(({"tfs": share}, lambda z, share=share: tail_free(z, share)) for share in (0.01, 0.6, 0.97)),
    ({"tfs": 0.9, "top_k": 6}, lambda z: tail_free(warper(transformers.TopKLogitsWarper, 6)(z), 0.9)),
    ({"dynatemp_min": 0.5, "dynatemp_max": 2}, lambda z: dynamic(z, 0.5, 2, 1)),
    ({"dynatemp_max": 1.5, "dynatemp_exponent": 0.4, "temperature": 9}, lambda z: dynamic(z, 0, 1.5, 0.4)),
    ({"smoothing_factor": 0.3}, lambda z: quadratic(z, 0.3, 1)),
    ({"smoothing_factor": 0.2, "smoothing_curve": 2, "temperature": 2}, lambda z: quadratic(z / 2, 0.2, 2)),
    *(({"xtc_probability": 1, "xtc_threshold": t}, lambda z, t=t: xtc(z, t)) for t in (0.008, 0.1, 0.6)),
    ({"custom_token_bans": [0, 5]}, warper(transformers.SuppressTokensLogitsProcessor, [0, 5])),
    ({"temperature": 3, "top_a": 0.5, "temperature_last": True}, lambda z: top_a(z, 0.5) / 3),
    ({"temperature": 3, "top_a": 0.5, "nsigma": 2}, lambda z: top_a(nsigma(z / 3, 2), 0.5)),
    (
        {"xtc_probability": 1, "top_a": 0.9, "temperature": 0.5, "sampler_priority": [*range(13, -1, -1)]},
        lambda z: top_a(xtc(z, 0.1) / 0.5, 0.9),
    ),
]


@pytest.mark.parametrize(("params", "reference"), CASES, ids=[f"{params!s:.60}" for params, _ in CASES])
def test_a_sampler_leaves_the_distribution_that_defines_it(params, reference):
    for logits in rows():
        ours, expected = logits_after(logits, draw(**params)), reference(logits)
        assert list(ours > -np.inf) == list(expected > -np.inf)
        np.testing.assert_allclose(softmax(ours), softmax(expected), atol=1e-5)


@quick
@given(history=HISTORIES, size=st.integers(1, 5))
def test_no_ngram_is_repeated(history, size):
    logits = logits_of(0, count=6)
    expected = processed(transformers.NoRepeatNGramLogitsProcessor(size), logits, history)
    assert list(logits_after(logits, draw(history, no_repeat_ngram_size=size))) == list(expected)


@quick
@given(history=HISTORIES, window=st.integers(0, 50))
def test_the_repetition_penalty_sees_only_its_range(history, window):
    logits = logits_of(1, count=6)
    expected = processed(transformers.RepetitionPenaltyLogitsProcessor(1.5), logits, history[-window:])
    asked = draw(history, repetition_penalty=1.5, repetition_penalty_range=window)
    np.testing.assert_allclose(logits_after(logits, asked), expected, rtol=1e-6)


@pytest.mark.parametrize("made", [0, 3, 4, 9])
@pytest.mark.parametrize("sign", [1, -1])
def test_the_end_grows_likelier_after_the_start_index(made, sign):
    logits, history = sign * logits_of(2), [1] * (5 + made)
    expected = processed(transformers.ExponentialDecayLengthPenalty((3, 1.4), END, 5), logits, history)
    asked = draw(history, 5, exponential_decay_length_penalty=(3, 1.4), stop_token_ids=[9])
    np.testing.assert_allclose(logits_after(logits, asked), expected, rtol=1e-6)


def dry_losses(history, breakers, allowed, longest, occurrences, enough):
    def common(end):
        length = 0
        while length <= min(end, longest) and history[end - length] == history[-1 - length] not in breakers:
            length += 1
        return length

    losses, last = np.zeros(6), len(history) - 1
    if min(common(last), last, longest) > allowed:
        for end in [end for end in reversed(range(last)) if history[end] == history[-1]][:occurrences]:
            if (length := common(end)) >= 2:
                losses[history[end + 1]] = max(losses[history[end + 1]], 0.8 * 1.75 ** (length - allowed))
                if length >= enough:
                    break
    return losses


@settings(quick, max_examples=150)
@given(
    history=st.tuples(HISTORIES, HISTORIES).map(lambda parts: [*parts[0], *parts[1], *parts[0]]),
    breakers=st.sampled_from([[], [3]]),
    allowed=st.integers(0, 3),
    longest=st.sampled_from([4, 12]),
    occurrences=st.sampled_from([1, 8, 100]),
    enough=st.sampled_from([3, 100]),
    window=st.sampled_from([0, 12]),
)
def test_dry_penalises_what_would_lengthen_a_repeat(history, breakers, allowed, longest, occurrences, enough, window):
    bounds = {"dry_max_ngram": longest, "dry_max_occurrences": occurrences, "dry_early_exit_match_len": enough}
    params = {"dry_allowed_length": allowed, "dry_range": window, "dry_sequence_breaker_ids": breakers, **bounds}
    ours = logits_after(np.zeros(6, "f"), draw(history, dry_multiplier=0.8, **params))
    expected = dry_losses(history[-window:], breakers, allowed, longest, occurrences, enough)
    np.testing.assert_allclose(-ours, expected, rtol=1e-6)


def test_dry_by_hand():
    ours = logits_after(np.zeros(6, "f"), draw([1, 2, 3, 4, 0, 2, 3, 5, 1, 2, 3], dry_multiplier=2))
    assert list(ours) == [0, 0, 0, 0, -2 * 1.75, -2]


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({"skew": 0.7}, lambda z: np.diff(np.cumsum(softmax(z)) ** math.exp(0.7), prepend=0)),
        ({"xtc_probability": 0.3}, lambda z: 0.3 * softmax(xtc(z, 0.1)) + 0.7 * softmax(z)),
    ],
    ids=["skew", "xtc"],
)
def test_samplers_that_throw_dice_give_the_right_frequencies(params, expected):
    logits, trials = logits_of(1, count=12, spread=1.5), 1500
    counts = np.bincount([answer(logits, draw(seed=seed, **params)).token_id for seed in range(trials)], minlength=12)
    assert (np.abs(counts - expected(logits) * trials) <= 4 * np.sqrt(expected(logits) * trials) + 1).all()
    assert np.abs(counts - probabilities(logits, draw()) * trials).max() > 60


def test_mirostat_steers_the_surprise_to_its_target():
    memory, surprises = None, []
    for position in range(300):
        logits, most = logits_of(position, spread=2.0), 2 * 4.5 if memory is None else memory
        asked = draw([0] * position, 0, memory=memory, mirostat_mode=2, mirostat_tau=4.5, mirostat_eta=0.2, top_k=1)
        drawn = answer(logits, asked)
        surprises.append(-math.log2(softmax(logits)[drawn.token_id]))
        assert surprises[-1] <= most or drawn.token_id == logits.argmax()
        assert drawn.memory == pytest.approx(most - 0.2 * (surprises[-1] - 4.5), abs=1e-4)
        memory = drawn.memory
    assert np.mean(surprises) == pytest.approx(4.5, abs=0.1)
