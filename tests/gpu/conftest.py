"""These run on the CPU, with Triton's interpreter, unless LOADSTONE_TEST_DEVICE names a GPU."""

import numpy as np
import pytest
import torch

from tests.gpu.hardware import DEVICE, ON_GPU


@pytest.fixture
def place():
    return torch.device(DEVICE)


@pytest.fixture(params=["float32", "float16", *["bfloat16"] * ON_GPU])
def dtype(request):
    """The interpreter gets products of bfloat16 wrong."""
    return getattr(torch, request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(11)


@pytest.fixture
def few_programs(monkeypatch):
    """For a whole model. Products for lone tokens are many small programs, which take the interpreter too long."""
    if not ON_GPU:
        monkeypatch.setattr("loadstone.backends.torch.triton.products.MOST_LONE_TOKENS", 0)
