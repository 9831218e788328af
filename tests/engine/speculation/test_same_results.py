"""With guesses, right and wrong, everything comes out as in the plain run, bit for bit."""

import itertools
import random
from dataclasses import replace

import pytest

from loadstone import LLM, LoRARequest, SamplingParams, StructuredOutputsParams
from loadstone.engine.in_process import needs_of
from loadstone.engine.inspection import open_and_audit
from loadstone.engine.settings import EngineSettings
from loadstone.engine.speculation.drafting import Drafting
from loadstone.progress import no_progress
from tests import tiny
from tests.checkpoint.adapters import save_adapter
from tests.cluster.rig import Model, Rig
from tests.engine.speculation.guessing import Tally, always_draft, essence, guess_from, is_clean
from tests.families.test_variants import long_rope

CONTEXT = 192
CHOSEN = [
    {"temperature": 0},
    {"seed": 1, "top_p": 0.9, "repetition_penalty": 1.3, "n": 3},
    {"seed": 2, "mirostat_mode": 2, "mirostat_tau": 3, "mirostat_eta": 0.5},
    {"seed": 3, "frequency_penalty": 0.5, "dry_multiplier": 1.0, "no_repeat_ngram_size": 2},
    {"seed": 4, "stop": ["a", "e"], "stop_token_ids": [7], "min_tokens": 20, "bad_words": ["xy"]},
    {"seed": 5, "structured_outputs": StructuredOutputsParams(regex="([a-f]{3}-[0-9]{2} ){8}")},
    {"seed": 6, "ignore_eos": False, "logit_bias": {tiny.END: 3}, "min_tokens": 9},
    {"seed": 7, "max_tokens": None},
]
PROMPTS = [tiny.prompt(length) for length in (1, 31, 32, 33, 60, 74, 90, 150)]
PARAMS = [SamplingParams(**{"max_tokens": 70, "ignore_eos": True, "logprobs": 2} | each) for each in CHOSEN]


def load(path, speculative_config, **settings):
    return LLM(path, threads=1, max_model_len=CONTEXT, speculative_config=speculative_config, **settings)


def least_cache(path):
    settings = EngineSettings(model=path, max_model_len=CONTEXT, max_num_batched_tokens=20)
    least = needs_of(open_and_audit(settings, no_progress), settings).cache(CONTEXT)
    return {"max_num_batched_tokens": 20, "kv_cache_memory_bytes": least}


@pytest.fixture(scope="module", params=["qwen3_5_text", "gemma2", "t5", "longrope"])
def model(request, tmp_path_factory):
    net = long_rope() if request.param == "longrope" else tiny.network(request.param)
    path = tiny.save_folder(net, tmp_path_factory.mktemp(request.param))
    return path, load(path, None).generate(PROMPTS, PARAMS)


@pytest.mark.parametrize("tight", [False, True])
def test_in_a_batch(model, tight, monkeypatch):
    path, plain = model
    guess_from(monkeypatch, plain)
    tally = Tally(llm := load(path, {}, **least_cache(path) if tight else {}))
    for _ in range(2):  # The second time, with whatever the first has left in the prefix cache.
        assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
    assert 300 < tally.kept < tally.guessed
    assert (llm._engine.preemptions > 0) == tight and is_clean(llm)


@pytest.mark.parametrize("kind", ["gemma2", "t5"])
def test_with_an_8_bit_cache(kind, tmp_path, monkeypatch):
    """A wrong guess must leave no trace in the scales of its page."""
    path = tiny.save_folder(tiny.network(kind), tmp_path)
    guess_from(monkeypatch, plain := load(path, None, kv_cache_dtype="int8").generate(PROMPTS, PARAMS))
    tally = Tally(llm := load(path, {}, kv_cache_dtype="int8"))
    assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
    assert 200 < tally.kept < tally.guessed


def test_a_model_that_drafts_for_itself_is_always_right(model, monkeypatch):
    path, plain = model
    always_draft(monkeypatch)
    tally = Tally(llm := load(path, {"model": path, "num_speculative_tokens": 5, "prompt_lookup_min": 999}))
    assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
    tally = Tally(llm)
    llm.generate(PROMPTS[:2], PARAMS[:2])
    assert tally.kept == tally.guessed > 150 and is_clean(llm)


def test_a_draft_with_little_room_that_keeps_starting_and_stopping(model, monkeypatch):
    (path, plain), chance = model, random.Random(1)
    always_draft(monkeypatch)
    monkeypatch.setattr(Drafting, "_round_cost", lambda *_: chance.choice([0, 0, 0, 0.3, 2]))
    monkeypatch.setattr(Drafting, "_reading_cost", lambda *_: chance.choice([1e-4, 0.02, 0.04, 0.1]))
    monkeypatch.setattr(Drafting, "_book", lambda _, record, saved: setattr(record, "balance", chance.choice([0, 9])))
    monkeypatch.setattr("loadstone.engine.speculation.draft_loading._MOST_CACHE_BYTES", 0)
    monkeypatch.setattr("loadstone.engine.speculation.draft_loading._SHORTEST_CONTEXT", 160)
    tally = Tally(llm := load(path, {"model": path}, max_num_batched_tokens=20, enable_prefix_caching=False))
    assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
    assert tally.guessed and is_clean(llm)


@pytest.mark.parametrize(("rows", "pages"), [(260, 1000), (320, 1000), (300, 4)])
def test_a_draft_that_is_often_wrong(tiny_folder, tmp_path, rows, pages, monkeypatch):
    net = tiny.network("qwen2")
    net.model.layers[1].mlp.down_proj.weight.mul_(0.7)
    net.resize_token_embeddings(rows, mean_resizing=False)
    always_draft(monkeypatch)
    monkeypatch.setattr("loadstone.engine.speculation.draft_loading._MOST_CACHE_BYTES", pages * 8192)
    monkeypatch.setattr("loadstone.engine.speculation.draft_loading._SHORTEST_CONTEXT", 128)
    tally = Tally(llm := load(tiny_folder, {"model": tiny.save_folder(net, tmp_path), "num_speculative_tokens": 4}))
    plain = load(tiny_folder, None).generate(PROMPTS, PARAMS)
    assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
    assert 20 < tally.kept < tally.guessed and is_clean(llm)


def test_the_next_turn_finds_the_pages_of_kept_guesses(tiny_folder, monkeypatch):
    plain, params = load(tiny_folder, None), replace(PARAMS[0], max_tokens=100)
    (first,) = plain.generate(PROMPTS[2], params)
    turn = {"prompt_token_ids": first.prompt_token_ids + first.outputs[0].token_ids}
    (second,) = plain.generate(turn, params := replace(params, max_tokens=9))
    guess_from(monkeypatch, [first, second])
    llm = load(tiny_folder, {})
    llm.generate(PROMPTS[2], replace(params, max_tokens=100))
    (ours,) = llm.generate(turn, params)
    assert (ours.outputs, ours.num_cached_tokens) == (second.outputs, 128)


def test_streamed_with_a_scored_prompt_and_an_adapter(tiny_folder, tmp_path, monkeypatch):
    save_adapter(tiny.network("qwen2"), tmp_path, "nowhere/never-opened", target_modules="all-linear")
    params, adapter = replace(PARAMS[4], prompt_logprobs=1), {"lora_request": LoRARequest("a", 1, tmp_path)}
    plain = load(tiny_folder, None, enable_lora=True)
    guess_from(monkeypatch, plain.generate(PROMPTS[3], params, **adapter))
    tally = Tally(llm := load(tiny_folder, {}, enable_lora=True))
    ours, theirs = (essence(each.stream(PROMPTS[3], params, **adapter)) for each in (llm, plain))
    assert ours == theirs and tally.kept > 9


@pytest.fixture(scope="module")
def spread(tmp_path_factory):
    return Model(tiny.save_folder(tiny.network("gemma2"), tmp_path_factory.mktemp("spread")))


@pytest.mark.parametrize("lanes", [{"both": "a b"}, {"both": "ab"}, {"prefill": "a", "decode": "b c"}], ids=str)
def test_on_workers_of_which_one_is_lost(spread, lanes, monkeypatch):
    with Rig(spread) as rig:
        llm = rig.llm(*(rig.lane(stages, role, pages=12) for role, stages in lanes.items()))
        plain = llm.generate(PROMPTS, PARAMS)
        guess_from(monkeypatch, plain)
        llm._engine.speculator = spread.plain._engine.speculator
        tally = Tally(llm, lambda steps: steps == 30 and rig.hosts.running("b")[0].kill())
        assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
        assert 200 < tally.kept < tally.guessed
        assert len(rig.losses) == 1 and is_clean(llm)


def test_a_draft_model_before_a_pipeline_whose_requests_come_and_go(spread, monkeypatch):
    always_draft(monkeypatch)
    path = spread.settings.model
    with Rig(spread) as rig:
        llm = rig.llm(rig.lane("a b", pages=12))
        plain = llm.generate(PROMPTS, PARAMS)
        llm._engine.speculator = load(path, {"model": path, "num_speculative_tokens": 3})._engine.speculator
        tally, dropped = Tally(llm), llm.stream(PROMPTS[4], PARAMS[1])
        assert len(list(itertools.islice(dropped, 30))) == 30
        del dropped
        assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
        assert tally.kept > 200 and llm._engine.preemptions and is_clean(llm)
