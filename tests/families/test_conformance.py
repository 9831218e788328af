"""What every registered family must do: match transformers, and give the same bits however the work is arranged."""

import copy
from dataclasses import replace
from functools import cached_property

import numpy as np
import pytest

from loadstone import LLM, SamplingParams
from loadstone.diagnosis.rounding import round_activations, round_weights
from loadstone.engine.in_process import needs_of
from loadstone.engine.inspection import open_and_audit
from loadstone.engine.settings import EngineSettings
from loadstone.engine.speculation import prices
from loadstone.families.registry import FAMILIES
from loadstone.model.ranks import most_ranks
from loadstone.model.share import layer_count
from loadstone.progress import no_progress
from tests import tiny
from tests.engine.speculation.guessing import Tally, always_draft, essence, is_clean
from tests.model.parts import FLOATS, Model, assert_close, logits, piece, step

EXACT = 0.02
"""In nats, at the worst position. The cache is 16-bit."""

CASES = {family.model_type: (family.model_type, {}) for family in FAMILIES} | {
    "gemma4 with experts": ("gemma4_text", tiny.GEMMA4_WITH_EXPERTS),
    "gemma4 with settings by layer": (
        "gemma4_text",
        {
            "num_hidden_layers": 6,
            "layer_types": ["sliding_attention", "full_attention"] * 3,
            "attention_k_eq_v": True,
            "per_layer_config": {index: {"head_dim": 48, "num_key_value_heads": 3} for index in (1, 3, 5)},
        },
    ),
}

CONTEXT = 160
_SHARED = tiny.prompt(75)["prompt_token_ids"]
PROMPTS = [
    *(tiny.prompt(length) for length in (1, 31, 32, 130)),
    *({"prompt_token_ids": _SHARED + tail} for tail in ([], [5, 6, 6] * 9)),
]
_USUAL = SamplingParams(seed=1, max_tokens=24, ignore_eos=True, logprobs=3)
PARAMS = [
    replace(_USUAL, allowed_token_ids=[5, 6], temperature=9, max_tokens=80, n=3),  # They repeat themselves a little.
    replace(_USUAL, temperature=0),
    *[_USUAL] * 4,
]


class Case:
    def __init__(self, family, settings, folder):
        self.net = tiny.network(family, **settings)
        self.folder = tiny.save_folder(self.net, folder)
        self.plain = self.answers_alone()

    def llm(self, **settings):
        return LLM(self.folder, **{"threads": 1, "max_model_len": CONTEXT, "enable_prefix_caching": False} | settings)

    def answers_alone(self, **settings):
        return answers(self.llm(max_num_seqs=1, **settings))

    @cached_property
    def rounding_error(self):
        """How far 8 bits move transformers itself. It is a median, since they can tip a near tie between experts."""
        round_weights(rounded := copy.deepcopy(self.net), 8)
        round_activations(rounded, 32)
        return np.median(tiny.errors(self.llm(), rounded))

    def least_cache(self, **settings):
        """Settings under which one whole context just fits."""
        settings |= {"max_model_len": CONTEXT, "max_num_batched_tokens": 50}
        full = EngineSettings(model=self.folder, **settings)
        return settings | {"kv_cache_memory_bytes": needs_of(open_and_audit(full, no_progress), full).cache(CONTEXT)}


def answers(llm):
    return essence(llm.generate(PROMPTS, PARAMS, use_tqdm=False))


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    return Case(*CASES[request.param], tmp_path_factory.mktemp("family"))


def test_against_transformers(case):
    assert tiny.worst_error(case.llm(), case.net) < EXACT


def test_batched(case):
    assert answers(case.llm(threads=2)) == case.plain


def test_chunked(case):
    assert answers(case.llm(max_num_batched_tokens=7)) == case.plain


def test_from_the_prefix_cache(case):
    llm = case.llm(enable_prefix_caching=True)
    assert answers(llm) == case.plain
    again = llm.generate(PROMPTS, PARAMS)
    assert essence(again) == case.plain
    assert min(result.num_cached_tokens for result in again[3:]) >= 64


def test_preempted(case):
    llm = case.llm(enable_prefix_caching=True, **case.least_cache())
    assert answers(llm) == case.plain
    assert llm._engine.preemptions > 0


def test_with_guesses_that_are_looked_up(case, monkeypatch):
    monkeypatch.setattr(prices, "_HIGHEST_BAR", 0.0)
    tally = Tally(llm := case.llm(speculative_config={"method": "ngram", "prompt_lookup_min": 2}))
    assert answers(llm) == case.plain
    assert 0 < tally.kept < tally.guessed and is_clean(llm)


def test_with_a_draft_model(case, monkeypatch):
    always_draft(monkeypatch)
    draft = {"model": case.folder, "quantization": "q4_0", "num_speculative_tokens": 4, "prompt_lookup_min": 999}
    tally = Tally(llm := case.llm(speculative_config=draft))
    assert answers(llm) == case.plain
    assert 0 < tally.kept < tally.guessed and is_clean(llm)


@pytest.mark.parametrize("rounding", [{"quantization": "q8_0"}, {"kv_cache_dtype": "int8"}], ids=["weights", "cache"])
def test_quantised(case, rounding):
    llm = case.llm(enable_prefix_caching=True, **case.least_cache(**rounding))
    assert answers(llm) == case.answers_alone(**rounding) != case.plain
    assert np.median(tiny.errors(llm, case.net)) < 2 * case.rounding_error < 1


def test_cut_by_layer(case):
    model = Model.at(case.folder)
    expected, places = logits(model.whole(), model.spec), range(1, layer_count(model.spec))
    for cuts in [*([place] for place in places), places]:
        np.testing.assert_array_equal(logits(model.spread(cuts), model.spec), expected)


def test_cut_by_tensor(case):
    model = Model.at(case.folder)
    for ranks in {2, min(3, most_ranks(model.spec))}:
        with model.spread(ranks=ranks) as spread:
            assert_close(logits(spread, model.spec), logits(model.whole(), model.spec), FLOATS)


def test_moved_between_cuts(case):
    model = Model.at(case.folder)
    spec, whole, last = model.spec, model.whole(), layer_count(model.spec) - 1
    whole.run(prompt := step(spec, piece(spec, 0, 0, 40)))
    expected = whole.run(step(spec, piece(spec, 0, 40, 43, outputs=3)))
    for first, second, ranks in [([1], [last], 1), ([last], [], 1), ([last], [1], [2, 1])]:
        with model.spread(first, ranks) as source, model.spread(second, 1 if ranks == 1 else ranks[::-1]) as target:
            source.run(prompt)
            target.pull(source, [1, 0], [8, 7])
            got = target.run(step(spec, piece(spec, 0, 40, 43, outputs=3, first_page=7)))
        assert_close(got, expected, 0 if ranks == 1 else FLOATS)
