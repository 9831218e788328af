"""Steps that start before the one ahead is answered give the plain run's results, bit for bit."""

import copy
import itertools
import random
from dataclasses import replace

import pytest

from loadstone import LoRARequest, SamplingParams
from loadstone.engine.speculation.prices import Prices
from loadstone.errors import DeadEndError
from tests import tiny
from tests.checkpoint.adapters import save_adapter
from tests.engine.overlapping import on_stand_in
from tests.engine.speculation.guessing import Tally, always_draft, essence, guess_from, is_clean
from tests.engine.speculation.test_same_results import PARAMS, PROMPTS, least_cache, load
from tests.families.test_variants import long_rope

GREEDY = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)


def has_all_its_pages(llm):
    return all(pool.free == pool.capacity for pool in tiny.settle(llm).pools)


@pytest.fixture(scope="module", params=["qwen2", "gemma2", "t5", "longrope"])
def model(request, tmp_path_factory):
    net = long_rope() if request.param == "longrope" else tiny.network(request.param)
    path = tiny.save_folder(net, tmp_path_factory.mktemp(request.param))
    params = PARAMS if request.param == "t5" else [*PARAMS[:6], replace(PARAMS[6], prompt_logprobs=1), PARAMS[7]]
    return path, params, load(path, None).generate(PROMPTS, params)


@pytest.mark.parametrize("tight", [False, True])
def test_in_a_batch(model, tight):
    path, params, plain = model
    llm, stand_in = on_stand_in(load(path, None, **least_cache(path) if tight else {}))
    for _ in range(2):  # The second time, with whatever the first has left in the prefix cache.
        assert essence(llm.generate(PROMPTS, params)) == essence(plain)
    assert stand_in.ahead > 0.8 * len(stand_in.steps)
    assert (llm._engine.preemptions > 0) == tight and has_all_its_pages(llm)


@pytest.mark.parametrize("seed", range(3))
def test_with_guesses_now_and_then_while_requests_come_and_go(model, seed, monkeypatch):
    (path, params, plain), chance = model, random.Random(seed)
    guess_from(monkeypatch, plain)
    monkeypatch.setattr(Prices, "is_worth_a_pause", lambda *_: chance.random() < 0.3)
    llm, stand_in = on_stand_in(load(path, {}, **[{}, {"max_num_seqs": 3}, least_cache(path)][seed]))
    tally, order = Tally(llm), chance.sample(range(len(PROMPTS)), len(PROMPTS))
    for some in (order[:3], order[3:]):
        dropped = llm.stream(PROMPTS[1], params[1])
        assert list(itertools.islice(dropped, 1 + 9 * seed))
        del dropped
        results = llm.generate([PROMPTS[n] for n in some], [params[n] for n in some])
        assert essence(results) == essence(plain[n] for n in some)
    assert tally.kept > 20 and stand_in.ahead > 20 and is_clean(llm)


def test_every_step_holds_every_sequence_whatever_its_sampler(tiny_folder):
    llm, stand_in = on_stand_in(load(tiny_folder, None))
    params = [replace(PARAMS[n], max_tokens=30) for n in (0, 2, 3, 5)]
    llm.generate(PROMPTS[:4], params)
    assert [len(step.pieces) for step in stand_in.steps] == [4] * 30
    assert stand_in.ahead == 29


@pytest.mark.parametrize("length", [30, 31, 32])
def test_the_token_after_an_end_is_not_cached(tiny_folder, length):
    """It is computed, and may complete a page. A later prompt that goes on differently must not find that page."""
    base, prompt = load(tiny_folder, None), tiny.prompt(length)
    first = base.generate(prompt, GREEDY)[0].outputs[0].token_ids[0]
    follow_ups = [{"prompt_token_ids": [*prompt["prompt_token_ids"], token, 5, 6]} for token in (first, 0, 255)]
    plain = base.generate(follow_ups, replace(GREEDY, logprobs=1))
    llm, stand_in = on_stand_in(base)
    assert llm.generate(prompt, replace(GREEDY, stop_token_ids=[first]))[0].outputs[0].token_ids == [first]
    assert has_all_its_pages(llm) and stand_in.steps[-1].pieces[0].token_ids == (~0,)
    results = llm.generate(follow_ups, replace(GREEDY, logprobs=1))
    assert essence(results) == essence(plain)
    assert results[0].num_cached_tokens == length // 32 * 32


def test_pages_that_placeholders_filled_are_found_by_their_tokens(tiny_folder):
    llm, _ = on_stand_in(load(tiny_folder, None))
    (result,) = llm.generate(tiny.prompt(30), GREEDY)
    again = {"prompt_token_ids": result.prompt_token_ids + result.outputs[0].token_ids}
    assert llm.generate(again, GREEDY)[0].num_cached_tokens == 64


def test_a_request_that_fails_on_the_way_leaves_the_others_alone(tiny_folder):
    plain = (base := load(tiny_folder, None)).generate(PROMPTS[:2], PARAMS[:2])
    llm, _ = on_stand_in(base)
    dead_end = replace(GREEDY, allowed_token_ids=[tiny.TOKENS.index("a")], bad_words=["aa"])
    with pytest.raises(DeadEndError):
        llm.generate(tiny.prompt(30), dead_end)
    assert not tiny.settle(llm).pools[0]._page_of  # The token that would have completed its page never came.
    others = llm.stream(PROMPTS[0], PARAMS[0])
    first = next(others)
    with pytest.raises(DeadEndError):
        llm.generate(tiny.prompt(30), dead_end)
    assert [token for each in (first, *others) for token in each.outputs[0].token_ids] == plain[0].outputs[0].token_ids
    assert has_all_its_pages(llm)


def test_with_adapters(tiny_net, tiny_folder, tmp_path):
    save_adapter(copy.deepcopy(tiny_net), tmp_path, tiny_folder)
    adapters = [LoRARequest("tuned", 1, str(tmp_path)), None] * 4
    plain = (base := load(tiny_folder, None, enable_lora=True)).generate(PROMPTS, PARAMS, lora_request=adapters)
    llm, stand_in = on_stand_in(base)
    assert essence(llm.generate(PROMPTS, PARAMS, lora_request=adapters)) == essence(plain)
    assert stand_in.ahead


def test_lookup_guesses_where_text_repeats_and_runs_ahead_where_not(tiny_folder, monkeypatch):
    monkeypatch.setattr(Prices, "token_seconds", 1e6)  # So no pause counts, however busy the machine.
    llm, stand_in = on_stand_in(load(tiny_folder, {}))
    tally = Tally(llm)
    llm.generate({"prompt_token_ids": [1]}, replace(GREEDY, no_repeat_ngram_size=1))
    assert (tally.guessed, stand_in.ahead) == (0, 39)
    assert all(prices._token.count for prices in llm._engine.speculator._prices.values())
    llm.generate({"prompt_token_ids": [9] * 30}, replace(GREEDY, allowed_token_ids=[9]))
    assert tally.kept > 20 and is_clean(llm)


def test_one_likely_guess_does_not_hold_up_a_large_batch():
    prices = Prices(64)
    prices.note(64, 0, 0, seconds=0.008, draft_seconds=0)
    prices.pause.add(0.001)
    prices.bar = 0.3
    assert not prices.is_worth_a_pause([0.9, *[0.2] * 63], most=5)
    assert prices.is_worth_a_pause([0.9] * 8, most=5)


def test_with_a_draft_model(tiny_folder, monkeypatch):
    always_draft(monkeypatch)
    plain = load(tiny_folder, None).generate(PROMPTS, PARAMS)
    llm, _ = on_stand_in(load(tiny_folder, {"model": tiny_folder, "num_speculative_tokens": 3}))
    tally = Tally(llm)
    assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
    assert tally.kept > 100 and is_clean(llm)
