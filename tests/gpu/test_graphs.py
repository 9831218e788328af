"""Decoding through graphs, which on the CPU are tapes of torch's calls and Triton's launches."""

import gc
import logging
from dataclasses import replace
from unittest import mock

import pytest
import torch

from loadstone import SamplingParams
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.graphs import Camera
from loadstone.engine.speculation import prices
from tests import tiny
from tests.engine.speculation.guessing import Tally
from tests.gpu import stand_ins
from tests.gpu.engines import SCORED, answers, assert_alike, load, natively
from tests.gpu.hardware import ON_GPU
from tests.gpu.test_models import PROMPTS, VARIANTS

MODELS = {
    "windows": ("gemma2", {}),
    "positions": ("gpt2", {}),
    "experts": ("mixtral", {}),
    "an encoder": ("t5", {}),
    "states": ("qwen3_5_text", {}),
    "borrowed caches": ("gemma4_text", {}),
}


@pytest.fixture
def replays(caplog):
    with stand_ins.graphs(real=ON_GPU) as made:
        yield made
    assert not [record for record in caplog.get_records("call") if record.name.endswith("torch.checking")]


@pytest.mark.parametrize("kernels", ["torch", "triton"] if ON_GPU else ["torch"])
@pytest.mark.parametrize("name", [*MODELS, "long frequencies"])
def test_batches_that_shrink_and_cross_pages(tmp_path, replays, name, kernels):
    family, settings = (MODELS | VARIANTS)[name]
    folder = tiny.save_folder(tiny.network(family, **settings), tmp_path)
    prompts = [*PROMPTS, tiny.prompt(250)]
    params = [SamplingParams(seed=1, max_tokens=count, ignore_eos=True, logprobs=5) for count in (36, 3, 12, 6, 14)]
    llm = load(folder, kernels, max_num_batched_tokens=128)
    assert_alike(answers(llm, prompts, params=params), answers(natively(folder), prompts, params=params))
    assert len(replays) > 15 and len(set(replays)) > 1


def test_tritons_launches_are_replayed(tmp_path, replays, few_programs):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_attention_heads": 1, "num_key_value_heads": 1}
    folder = tiny.save_folder(tiny.network("mixtral", **sizes, num_hidden_layers=1), tmp_path)
    params = SamplingParams(seed=1, max_tokens=4, ignore_eos=True, logprobs=5)
    llm, prompts = load(folder, "triton", max_num_seqs=2, max_num_batched_tokens=2), [tiny.prompt(1), tiny.prompt(2)]
    assert_alike(answers(llm, prompts, params=params), answers(natively(folder), prompts, params=params))
    assert len(replays) >= 3


def test_tokens_that_stay_on_the_device_and_guesses(tiny_folder, replays):
    params = SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    prompts = [{"prompt_token_ids": [5, 6, 7] * 9}, *PROMPTS[:2]]
    expected = [each.token_ids for each in answers(natively(tiny_folder), prompts, params=params)]
    assert [each.token_ids for each in answers(load(tiny_folder), prompts, params=params)] == expected
    assert replays


def test_guesses_through_recurrent_layers_cross_pages(tmp_path, replays, monkeypatch):
    monkeypatch.setattr(prices, "_HIGHEST_BAR", 0.0)
    folder = tiny.save_folder(tiny.network("qwen3_5_text"), tmp_path)
    params = replace(SCORED, allowed_token_ids=[5, 6], temperature=9, max_tokens=44)  # They repeat themselves a little.
    tally = Tally(llm := load(folder, speculative_config={"method": "ngram", "prompt_lookup_min": 2}))
    assert_alike(answers(llm, PROMPTS[:3], params=params), answers(natively(folder), PROMPTS[:3], params=params))
    assert 0 < tally.kept < tally.guessed and replays


def test_layers_after_those_on_the_cpu(tiny_folder, replays):
    assert_alike(answers(load(tiny_folder, gpu_layers=1), PROMPTS), answers(natively(tiny_folder), PROMPTS))
    assert replays


def test_enforce_eager(tiny_folder, replays, caplog):
    with caplog.at_level(logging.INFO, "loadstone"):
        assert answers(load(tiny_folder, enforce_eager=True), PROMPTS) and "graphs" not in caplog.text
        assert not replays
        assert load(tiny_folder) and "CUDA graphs" in caplog.text


def test_a_capture_that_fails_costs_only_time(tiny_folder, replays, caplog):
    with mock.patch.object(Camera, "capture", side_effect=RuntimeError("not while capturing")):
        assert_alike(answers(load(tiny_folder), PROMPTS), answers(natively(tiny_folder), PROMPTS))
    assert "without a CUDA graph, which is slower: not while capturing" in caplog.text


def test_the_collector_rests_during_a_capture_and_one_that_fails_gives_up_its_pool(place, monkeypatch):
    cuda, collecting = mock.MagicMock(), []
    cuda.graph_pool_handle.side_effect = ["first", "second"]
    monkeypatch.setattr("loadstone.backends.torch.graphs.torch", mock.Mock(cuda=cuda))
    camera = Camera(Device(place, torch.float32))
    with pytest.raises(torch.OutOfMemoryError):
        camera.capture(mock.Mock(side_effect=torch.OutOfMemoryError))
    camera.capture(lambda: collecting.append(gc.isenabled()))
    assert [call.args[1] for call in cuda.graph.call_args_list] == ["first", "second"]
    assert collecting == [False] and gc.isenabled()
