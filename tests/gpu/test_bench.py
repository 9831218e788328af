"""The benchmark, with a tiny shape, and what stops the make targets on a machine that cannot run them."""

import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import pytest
import torch
from transformers import AutoModelForCausalLM

from bench import gpu, gpu_needs
from bench.gpu_models import write_folder, write_quantised
from bench.limits import Limits
from bench.shapes import SHAPES
from bench.work import Costs, Work
from loadstone import LLM, SamplingParams
from tests.gpu.hardware import DEVICE

ROOT, TINY = Path(__file__).parents[2], SHAPES["tiny"]


def test_transformers_reads_the_folder_as_we_do(tmp_path):
    costs = write_folder(tmp_path / "model", TINY)
    net, report = AutoModelForCausalLM.from_pretrained(tmp_path / "model", dtype="float32", output_loading_info=True)
    assert not any(report.values())
    matrices = [each for name, each in net.named_parameters() if each.ndim == 2 and "embed" not in name]
    assert costs.weight_bytes == 2 * sum(each.numel() for each in matrices)
    llm = LLM(tmp_path / "model", backend="native", max_model_len=64, threads=1)
    (result,) = llm.generate({"prompt_token_ids": [5, 6, 7]}, SamplingParams(temperature=0, max_tokens=1, logprobs=0))
    ((token, ours),) = result.outputs[0].logprobs[0].items()
    theirs = net(torch.tensor([[5, 6, 7]])).logits[0, -1].log_softmax(-1)
    assert (token, ours.logprob) == (theirs.argmax(), pytest.approx(theirs.max().item(), abs=0.01))


def test_the_gguf_has_the_mixs_types_and_the_size_that_is_counted(tmp_path):
    costs = write_quantised(tmp_path / "model.gguf", TINY, "Q4_K_M")
    matrices = [each for each in gguf.GGUFReader(tmp_path / "model.gguf").tensors if len(each.shape) == 2]
    assert {each.tensor_type.name for each in matrices} == {"Q4_K", "Q6_K"}
    assert costs.weight_bytes == sum(each.n_bytes for each in matrices if each.name != "token_embd.weight")
    assert costs == Costs.of(tmp_path / "model.gguf")


def test_shares_are_of_the_limits():
    sizes = gpu.Sizes(Work(1, 10, 20), Work(1, 100, 0), Work(64, 8, 9), 0, 0)
    costs = Costs(weight_bytes=1000, weights=0, prompt_weights=300, cache_bytes=10)
    assert gpu.rows("BF16", sizes, costs, Limits(30_000, 100_000, 0), (1, 2, 4), theirs=32) == [
        "| BF16 | one stream | 20 | 80% of bandwidth | 70%: met |",
        "| BF16 | a prompt of 100 | 50 | 30% of cuBLAS's rate | 50%: missed |",
        "| BF16 | 64 streams | 160 | 8.0 times transformers' 20 in BF16 | 5.0 times: met |",
    ]


def test_the_benchmark_runs_to_its_end_and_leaves_no_models(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(gpu, "apart", lambda function, *arguments: function(*arguments))
    monkeypatch.setattr(gpu, "show_log", lambda **_: None)
    monkeypatch.setattr(
        gpu, "LLM", lambda *a, **k: LLM(*a, **k, kv_cache_memory_bytes=1 << 24)
    )  # Others share the GPU.
    monkeypatch.setattr(
        sys, "argv", ["gpu", f"--device={DEVICE}", "--shape=tiny", "--rounds=1", f"--folder={tmp_path}"]
    )
    gpu.main()
    assert re.findall(r"^\| (\w+) \| .* \| [\d,]+ \|", capsys.readouterr().out, re.M) == ["BF16"] * 3 + ["Q4_K_M"] * 3
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("target", ["test-gpu", "bench-gpu"])
def test_without_a_gpu_make_stops_before_it_builds(target, tmp_path):
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "MAKEFLAGS": ""}
    command = ["make", target, f"PYTHON={sys.executable}", f"GPU_BUILD={tmp_path}/gpu"]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert done.stderr.startswith(f"make {target} needs a GPU, but torch")


def test_what_is_missing_is_named_with_the_fix(monkeypatch):
    monkeypatch.setattr(gpu_needs, "find_spec", lambda name: name not in ("gguf", "nanobind"))
    with pytest.raises(SystemExit, match=r"needs nanobind.*\nIt lacks gguf.*make gpu-wheels"):
        gpu_needs.main("test", "cpu")
