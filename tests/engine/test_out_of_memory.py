"""A device that runs out of memory after loading slows the engine down, and changes no result."""

import random

import pytest

from loadstone import SamplingParams
from loadstone.cluster.lanes import OutOfMemory
from loadstone.engine.speculation.draft_model import DraftModel
from loadstone.errors import GenerationError
from tests import tiny
from tests.engine.overlapping import on_stand_in, tokens_in
from tests.engine.speculation.guessing import always_draft, essence, guess_from, is_clean
from tests.engine.speculation.test_same_results import PARAMS, PROMPTS, load

BOTH_WAYS = pytest.mark.parametrize("overlaps", [False, True])


@pytest.fixture(scope="module", params=["gemma2", "t5"])
def model(request, tmp_path_factory):
    path = tiny.save_folder(tiny.network(request.param), tmp_path_factory.mktemp(request.param))
    return path, load(path, None).generate(PROMPTS, PARAMS)


@BOTH_WAYS
def test_steps_that_fail_in_either_half_leave_no_trace(model, overlaps, monkeypatch, caplog):
    (path, plain), chance = model, random.Random(1)
    guess_from(monkeypatch, plain)
    llm, stand_in = on_stand_in(load(path, {"disable_by_batch_size": 4}), overlaps)
    stand_in.runs_short = lambda step, half: tokens_in(step) > 1 and chance.random() < 0.02 + tokens_in(step) / 80
    caplog.clear()
    for _ in range(2):  # The second time, with whatever the first has left in the prefix cache.
        assert essence(llm.generate(PROMPTS, PARAMS)) == essence(plain)
    assert llm._engine.preemptions > 5 and is_clean(llm)
    assert ["Memory ran out on the stand-in" in message for message in caplog.messages] == [True]


@BOTH_WAYS
def test_the_oldest_go_on_and_steps_grow_back(tiny_folder, overlaps):
    llm, stand_in = on_stand_in(load(tiny_folder, None), overlaps)
    stand_in.runs_short = lambda step, half: half == "pass" and 5 <= len(stand_in.steps) < 20 and tokens_in(step) > 2
    prompts = [tiny.prompt(length) for length in range(1, 9)]
    llm.generate(prompts, SamplingParams(max_tokens=150, ignore_eos=True))
    assert [piece.start for piece in stand_in.steps[19].pieces] == [19, 20]
    assert [size for size in (8, 4, 2) if any(len(step.pieces) == size for step in stand_in.steps[20:150])] == [8, 4, 2]
    assert llm._engine.preemptions == 6


@BOTH_WAYS
def test_a_request_with_no_room_for_one_token_fails_and_the_engine_lives(tiny_folder, overlaps):
    plain = (base := load(tiny_folder, None)).generate(PROMPTS[6], PARAMS[0])
    llm, stand_in = on_stand_in(base, overlaps)
    stand_in.runs_short = lambda step, half: any(piece.start >= 10 for piece in step.pieces)
    with pytest.raises(GenerationError, match=r"Memory ran out on the stand-in.*smallest step.*gpu_memory_utilization"):
        llm.generate(PROMPTS[0], PARAMS[0])
    stand_in.runs_short, stand_in.steps = lambda step, half: False, []
    assert essence(llm.generate(PROMPTS[6], PARAMS[0])) == essence(plain)
    assert tokens_in(stand_in.steps[0]) == 90


def test_a_step_that_was_not_needed_fails_nobody(tiny_folder):
    llm, stand_in = on_stand_in(load(tiny_folder, None, max_num_seqs=1))
    stand_in.runs_short = lambda step, half: step.pieces[0].start == 1
    (result,) = llm.generate(PROMPTS[0], SamplingParams(n=2, allowed_token_ids=[7], stop_token_ids=[7]))
    assert [output.token_ids for output in result.outputs] == [[7], [7]]


def test_a_draft_model_without_memory_is_done_without(tiny_folder, monkeypatch):
    tries = []

    def run_short(*_):
        tries.append(None)
        raise OutOfMemory("Memory ran out.")

    always_draft(monkeypatch)
    monkeypatch.setattr(DraftModel, "_run", run_short)
    llm = load(tiny_folder, {"model": tiny_folder})
    assert essence(llm.generate(PROMPTS, PARAMS)) == essence(load(tiny_folder, None).generate(PROMPTS, PARAMS))
    assert tries and not llm._engine.preemptions
