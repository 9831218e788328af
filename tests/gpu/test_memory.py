"""Fitting a model into a GPU's memory, on a stand-in that counts every tensor."""

import logging
import re
from unittest import mock

import pytest
import torch

from loadstone import LLM, CheckpointError, SamplingParams
from loadstone.backends.torch import memory as estimates
from loadstone.backends.torch.device import Device
from loadstone.diagnosis.checking import check
from loadstone.engine.device_executor import DeviceExecutor
from loadstone.engine.settings import EngineSettings
from loadstone.errors import SettingsError
from loadstone.progress import no_progress
from tests import tiny
from tests.gpu.engines import answers, assert_alike, natively
from tests.gpu.stand_ins import gpu_with

MB = 1_000_000
PROMPTS = [tiny.prompt(length) for length in (3, 40)]
SMALL_STEPS = {"max_num_batched_tokens": 4, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    """Eight layers of 2.2 MB, each with 0.5 MB of cache for the whole context."""
    return tiny.save_folder(tiny.network("llama", **tiny.WIDE, num_hidden_layers=8), tmp_path_factory.mktemp("dense"))


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    net = tiny.network("mixtral", **tiny.WIDE, num_hidden_layers=4)
    return tiny.save_folder(net, tmp_path_factory.mktemp("mixture"))


@pytest.fixture(autouse=True)
def a_gpu_is_found(caplog):
    caplog.set_level(logging.INFO, "loadstone")
    device = Device(torch.device("cpu"), torch.float32, name="the card")
    with mock.patch(
        "loadstone.engine.holding.choose_device", lambda backend, *_: None if backend == "native" else device
    ):
        yield


def load(folder, total, others=0, **settings):
    with gpu_with(total) as memory:
        memory.others = others
        return LLM(folder, threads=1, **SMALL_STEPS | settings), memory


def refusal(folder, total, **settings):
    with pytest.raises(CheckpointError) as caught:
        load(folder, total, **settings)
    return str(caught.value)


def settings_in(flags):
    pairs = re.findall(r"--([a-z-]+) ([\d.]+?)\.?(?= |,|$)", flags)
    return {
        name.replace("-", "_"): float(value) if "." in value or "util" in name else int(value) for name, value in pairs
    }


@pytest.mark.parametrize("share", [0.4, 0.8])
def test_the_cache_gets_what_the_largest_step_leaves(dense, share):
    llm, memory = load(dense, 100 * MB, gpu_memory_utilization=share)
    assert 0.8 * share * 100 * MB < memory.held <= memory.peak <= share * 100 * MB
    with gpu_with(100 * MB) as during:
        llm._engine.lanes[0].executor._model.rehearse_largest_step(1024)
    assert 0.97 * share * 100 * MB < memory.held + during.peak <= share * 100 * MB


def test_by_default_the_cache_is_no_larger_than_can_be_used(dense):
    llm, _ = load(dense, 10_000 * MB)
    assert llm._engine.lanes[0].pages == (4 * 1024 // 32,)


def test_what_other_programs_hold_is_left_to_them(dense):
    _, memory = load(dense, 100 * MB, others=65 * MB, gpu_memory_utilization=0.9)
    assert 28 * MB < memory.held < 35 * MB


@pytest.mark.parametrize(("total", "tokens"), [(400, 4096), (150, 2048), (40, 512)])
def test_a_gpu_with_room_takes_larger_steps(tiny_folder, total, tokens):
    with gpu_with(total * MB):
        assert LLM(tiny_folder, max_model_len=512, max_num_seqs=8)._engine.settings.max_num_batched_tokens == tokens


def test_layers_that_are_left_over_run_on_the_cpu(dense, caplog):
    expected, counts = answers(natively(dense), PROMPTS), []
    for total in (14 * MB, 22 * MB):
        llm, memory = load(dense, total)
        counts.append(int(re.findall(r"The CPU runs the first (\d) layer", caplog.text)[-1]))
        assert_alike(answers(llm, PROMPTS), expected)
        assert llm._engine.max_model_len == 1024 and memory.peak <= 0.9 * total
    assert counts == [6, 4]


@pytest.mark.parametrize(("total", "told"), [(32, "runs the experts of 2 layers,"), (11, "layers and the experts of")])
def test_experts_go_before_layers(mixture, caplog, total, told):
    llm, _ = load(mixture, total * MB)
    assert told in caplog.text
    assert_alike(answers(llm, PROMPTS), answers(natively(mixture), PROMPTS))


def test_experts_take_their_scales_to_the_cpu(tmp_path, caplog):
    net = tiny.network("gemma4_text", **tiny.GEMMA4_WITH_EXPERTS | {"moe_intermediate_size": 1024})
    llm, _ = load(tiny.save_folder(net, tmp_path), 25 * MB)
    assert "The CPU runs the experts of" in caplog.text
    assert tiny.worst_error(llm, net, length=8) < 0.02


def test_the_ceiling_is_no_order(dense, caplog):
    load(dense, 100 * MB, cpu_offload_gb=80)
    assert "on the card" in caplog.text and "The CPU runs" not in caplog.text


def test_under_the_ceiling_the_context_gives_way(dense, caplog):
    llm, _ = load(dense, 29 * MB, cpu_offload_gb=0)
    assert "The CPU runs" not in caplog.text and f"so the context is {llm._engine.max_model_len} tokens" in caplog.text


def test_a_context_that_gives_way_leaves_room_for_recurrent_states(tmp_path):
    sizes = {"max_position_embeddings": 1 << 18, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    folder = tiny.save_folder(tiny.network("qwen3_5_text", **sizes), tmp_path)
    shortened = load(folder, 80 * MB)[0]._engine
    assert shortened.max_model_len < 1 << 18 and shortened.lanes[0].pages[0] == 16
    longer = load(folder, 80 * MB, max_model_len=shortened.max_model_len + 4096)[0]._engine
    assert longer.lanes[0].pages[0] < 16


def test_each_flag_that_a_refusal_offers_fits(dense):
    asked = {"cpu_offload_gb": 0, "max_model_len": 1024, "gpu_memory_utilization": 0.7}
    message = refusal(dense, 40 * MB, **asked)
    assert re.search(
        r"needs [\d.]+ MB on the card: 19.5 MB of weights.* 4.2 MB of cache for 1024 .* have 28.0 MB", message
    )
    offers = [settings_in(each) for each in message.partition("It would fit")[2].split(" Or ")[0].split(", or")]
    assert [list(each) for each in offers] == [["cpu_offload_gb"], ["gpu_memory_utilization"], ["max_model_len"]]
    for offer in offers:
        assert load(dense, 40 * MB, **asked | offer)[0].generate(PROMPTS[0], SamplingParams(max_tokens=1))


@pytest.mark.parametrize(("total", "share"), [(40, 0.65), (26, 1.0)], ids=["by measuring", "by running out"])
def test_an_estimate_that_is_found_too_low_is_corrected(dense, caplog, total, share):
    with mock.patch.object(estimates, "working_bytes", return_value=0):
        llm, memory = load(dense, total * MB, gpu_memory_utilization=share, max_model_len=1024)
        assert "Trying again" in caplog.text and "The CPU runs the first" in caplog.text
        assert memory.held < share * total * MB
        assert_alike(answers(llm, PROMPTS), answers(natively(dense), PROMPTS))
        message = refusal(dense, total * MB, gpu_memory_utilization=share, max_model_len=1024, cpu_offload_gb=0)
    assert "It would fit with --cpu-offload-gb 0.1" in message


def test_a_gpu_that_nobody_asked_for_gives_way(dense, caplog):
    llm, _ = load(dense, 2 * MB)
    assert "The model runs on the CPU alone. It needs" in caplog.text
    assert answers(llm, PROMPTS) == answers(natively(dense), PROMPTS)
    assert "the first 7 layers on the CPU" in refusal(dense, 2 * MB, gpu_memory_utilization=0.5)


def test_the_cpu_may_lack_room_too(dense):
    assert "of the machine's own memory, but 3.0 MB" in refusal(dense, 14 * MB, memory_gb=0.003, cpu_offload_gb=1)


def test_settings_that_clash(dense):
    assert "give --cpu-offload-gb 0.1" in refusal(dense, 100 * MB, gpu_layers=2, cpu_offload_gb=0)
    with pytest.raises(SettingsError, match="a page of 32 tokens needs 131072"):
        load(dense, 100 * MB, kv_cache_memory_bytes=5)


def test_a_fault_of_the_card_names_what_to_try(dense):
    fault = torch.AcceleratorError("CUDA error: an illegal memory access was encountered\nSearch for it.")
    with (
        mock.patch.object(estimates, "measured_working_bytes", side_effect=fault),
        pytest.raises(SettingsError, match=r"illegal memory access was encountered\).*--device cpu"),
    ):
        load(dense, 100 * MB)


@pytest.mark.parametrize(
    "error",
    [
        torch.AcceleratorError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("MPS backend out of memory (MPS allocated: 9 GB)"),
    ],
    ids=["the driver", "cuBLAS", "MPS"],
)
def test_memory_may_run_out_outside_torchs_allocator(dense, caplog, error):
    with mock.patch.object(DeviceExecutor, "warm_up", side_effect=[error, None]):
        _, memory = load(dense, 100 * MB)
    assert caplog.text.count("Trying again") == 1 and memory.peak <= 90 * MB


def test_check_tells_the_division_without_loading(dense):
    with gpu_with(14 * MB) as memory:
        report = check(EngineSettings(model=dense, **SMALL_STEPS), no_progress, deep=False)
    assert memory.peak == 0 and not report.problems
    assert any("The CPU runs the first" in note for note in report.notes)
