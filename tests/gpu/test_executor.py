"""The device's executor under the engine. Its logits are the native model's, so tokens can be compared exactly."""

import os
import threading
from dataclasses import replace

import numpy as np
import pytest
import torch

from loadstone import LLM, SamplingParams
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.plain import sampling as plain
from loadstone.engine import device_executor
from loadstone.engine.device_executor import DeviceExecutor
from loadstone.engine.executor import OneProcess
from loadstone.errors import GenerationError
from loadstone.model.step import Piece, Step
from tests import tiny
from tests.gpu.hardware import DEVICE, ON_GPU

COMMON = [
    {"temperature": 0, "max_tokens": 9},
    {"seed": 1, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.3, "n": 3},
    {"seed": 2, "stop": ["a", "e"], "min_tokens": 8, "bad_words": ["xy"], "logprobs": 2},
    {"seed": 3, "frequency_penalty": 0.5, "prompt_logprobs": 1},
]
RARE = [{"seed": 4, "mirostat_mode": 2, "mirostat_tau": 3, "mirostat_eta": 0.5, "max_tokens": 15}]
PARAMS = [SamplingParams(**{"max_tokens": 40, "ignore_eos": True} | each) for each in RARE + COMMON]
PROMPTS = [tiny.prompt(length) for length in (1, 31, 32, 33, 70)]


class Borrowed:
    """A device's model whose arithmetic is the native one's."""

    def __init__(self, local, place, takes_tokens_on_device):
        self.device, self.takes_tokens_on_device = Device(place, torch.float32), takes_tokens_on_device
        self._local, self.set_interrupted, self.fed = local, local.set_interrupted, 0

    def run(self, step, token_ids=None):
        flat = [token for piece in step.pieces for token in piece.token_ids]
        on_device = torch.tensor(flat, dtype=torch.int32, device=self.device.place)
        if token_ids:
            token_ids(on_device)
            self.fed += 1
        known = iter(on_device.tolist())
        pieces = tuple(replace(it, token_ids=tuple(next(known) for _ in it.token_ids)) for it in step.pieces)
        logits = self._local.logits(Step(pieces, step.encodings))
        return None if logits is None else torch.tensor(logits, device=self.device.place)


def borrowing(folder, place, takes_tokens_on_device=True):
    llm = LLM(folder, backend="native", threads=1, max_num_batched_tokens=50, speculative_config=None)
    expected, (lane,) = tokens_of(llm.generate(PROMPTS, PARAMS)), tiny.settle(llm).lanes
    model = Borrowed(lane.executor, place, takes_tokens_on_device)
    llm._engine.fleet = OneProcess(DeviceExecutor(model).lane(lane.pages))
    return llm, model, expected


def tokens_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


@pytest.mark.parametrize("takes_tokens_on_device", [False, True])
def test_tokens_reach_the_next_pass_from_the_device_and_from_the_host(tiny_folder, place, takes_tokens_on_device):
    llm, model, expected = borrowing(tiny_folder, place, takes_tokens_on_device)
    assert tokens_of(llm.generate(PROMPTS, PARAMS)) == expected
    assert 20 < model.fed < 35 if takes_tokens_on_device else not model.fed


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)")]
)
@pytest.mark.parametrize("owner, name", [(Borrowed, "run"), (plain, "choose")])
def test_running_out_of_memory_changes_no_token(tiny_folder, place, monkeypatch, error, owner, name):
    llm, _, expected = borrowing(tiny_folder, place)
    work, calls = getattr(owner, name), []

    def sometimes(*given):
        calls.append(result := work(*given))
        if len(calls) in (1, 25):
            raise error
        return result

    monkeypatch.setattr(owner, name, sometimes)
    assert tokens_of(llm.generate(PROMPTS, PARAMS)) == expected
    assert llm._engine.preemptions


def test_each_of_the_engines_threads_enters_the_device(tiny_folder, place, monkeypatch):
    llm, _, _ = borrowing(tiny_folder, place)
    threads = set()
    monkeypatch.setattr(Device, "enter", lambda _: threads.add(threading.current_thread()))
    for _ in range(2):
        llm.generate(PROMPTS[1], PARAMS[1])
        tiny.settle(llm)
    assert len(threads) == 2


def test_a_forked_child_is_told_why_it_cannot_generate(tiny_folder, place, monkeypatch):
    llm, model, _ = borrowing(tiny_folder, place)
    model.device = Device(torch.device("cuda"), torch.float32, name="the GPU")
    monkeypatch.setattr(device_executor.os, "getpid", os.getppid)
    for _ in range(2):
        with pytest.raises(GenerationError, match=r"^This process was forked.*cannot use the GPU.*spawn"):
            llm.generate(PROMPTS[1], PARAMS[1])


def test_a_draft_model_gets_its_logits_on_the_host(tiny_folder, place):
    _, model, _ = borrowing(tiny_folder, place)
    step = Step((Piece((1, 2, 3), 0, ((0,),), 2),))
    assert np.array_equal(DeviceExecutor(model).logits(step), model._local.logits(step))


def on_torch(folder):
    small = {"max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 24, "max_model_len": 256, "max_num_batched_tokens": 24}
    return LLM(folder, backend="torch", device=DEVICE, dtype="float32", speculative_config=None, **small)


def test_the_torch_model_gives_the_same_tokens_when_it_runs_ahead(tiny_folder):
    ahead = on_torch(tiny_folder)
    steps = []
    ahead._engine.observer = lambda batch, _: steps.append(batch.is_ahead)
    found = tokens_of(ahead.generate(PROMPTS, PARAMS))
    assert sum(steps) == len(steps) - 1
    alone = tokens_of(ahead.generate(tiny.prompt(99), PARAMS[1]))  # Its first steps have no outputs.
    ahead._engine.fleet = OneProcess(replace(tiny.settle(ahead).lanes[0], overlap=None))
    assert tokens_of(ahead.generate(PROMPTS, PARAMS)) == found
    assert tokens_of(ahead.generate(tiny.prompt(99), PARAMS[1])) == alone


@pytest.mark.skipif(not ON_GPU, reason="only CUDA reports what waits for it")
def test_decoding_waits_for_nothing_but_its_answers(tiny_folder):
    llm = on_torch(tiny_folder)
    llm.generate(PROMPTS[1:], PARAMS[1:])
    torch.cuda.set_sync_debug_mode("error")  # Waiting for an event is allowed.
    try:
        assert len(llm.generate(PROMPTS[0], replace(PARAMS[2], logprobs=2, presence_penalty=1))[0].outputs) == 3
    finally:
        torch.cuda.set_sync_debug_mode("default")
