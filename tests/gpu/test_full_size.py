"""Steps of a full-sized layer, on the meta device. Reading any value there raises, as waiting for a GPU would."""

import os
import subprocess
import sys

import pytest
import torch

from tests import tiny
from tests.gpu.full_size import SIZES, random_steps, rehearsed


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    return tiny.save_folder(tiny.network("qwen2", num_hidden_layers=1), tmp_path_factory.mktemp("dense"))


def test_tritons_steps_never_wait_and_need_only_the_kernels_that_were_rehearsed(dense, tmp_path):
    mixture = tiny.save_folder(tiny.network("gpt_oss", num_local_experts=32), tmp_path / "mixture")
    cases = [f"{dense}:BF16:bfloat16", f"{dense}:Q4_K:bfloat16", f"{dense}:Q6_K:float16", f"{mixture}:MXFP4:bfloat16"]
    for family, encoding in [("qwen3_5_moe_text", "Q4_K"), ("gemma4_text", "BF16")]:
        cases.append(f"{tiny.save_folder(tiny.network(family), tmp_path / family)}:{encoding}:bfloat16")
    command = [sys.executable, "-m", "tests.gpu.full_size", *cases]
    done = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "0"}, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_plain_steps_never_wait(dense, rng):
    model = rehearsed(dense, "BF16", torch.float16, "plain")
    for step in random_steps(3, rng):
        assert model.run(step).shape == (len(step.pieces), SIZES["vocab_size"])
