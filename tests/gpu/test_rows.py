"""Both flavours against float64."""

import math

import numpy as np
import pytest
import torch

from loadstone.backends.torch.plain import rows as plain
from loadstone.backends.torch.triton import rows as triton
from tests.gpu.attending import as_columns

pytestmark = [
    pytest.mark.parametrize("kernels", [plain, triton], ids=["plain", "triton"]),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # The interpreter's numpy, on overflowing.
]

ACTIVATIONS = {
    "silu": lambda x: x * (1 + np.tanh(x / 2)) / 2,
    "sigmoid": lambda x: (1 + np.tanh(x / 2)) / 2,
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / 2**0.5) / 2,
    "gelu_tanh": lambda x: x * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))) / 2,
}


def drawn(rng, *shape, spread=1.0):
    return rng.normal(0, spread, shape).astype(np.float32).astype(np.float64)


def on(place, x):
    return None if x is None else torch.tensor(x, dtype=torch.float32, device=place)


def assert_close(got, wanted, dtype=torch.float32):
    assert got.dtype == dtype
    tolerance = 1e-2 if dtype == torch.bfloat16 else 1e-5
    np.testing.assert_allclose(got.float().cpu(), wanted, rtol=tolerance, atol=1e-5)


@pytest.mark.parametrize(
    ("width", "size", "weighted", "centred", "out_dtype"),
    [
        (3584, 3584, True, False, torch.bfloat16),
        (100, 100, True, True, torch.float32),
        (100, 100, False, True, torch.float32),
        (15 * 24, 24, True, False, torch.float32),
    ],
)
def test_normalise(kernels, place, rng, width, size, weighted, centred, out_dtype):
    x = (drawn(rng, 3, width) + 2) * 2.0 ** np.array([[-10], [0], [20]])
    weight, bias = drawn(rng, size) if weighted else None, drawn(rng, size) if weighted and centred else None
    got = kernels.normalise(as_columns(x, place), on(place, weight), on(place, bias), 1e-5, centred, out_dtype)
    parts = x.reshape(3, -1, size)
    parts = parts - centred * parts.mean(2, keepdims=True)
    parts = parts / np.sqrt((parts**2).mean(2, keepdims=True) + 1e-5) * (weight if weighted else 1)
    assert_close(got, (parts if bias is None else parts + bias).reshape(x.shape), out_dtype)


@pytest.mark.parametrize("adjacent", [False, True])
@pytest.mark.parametrize(("size", "pairs"), [(128, 64), (80, 40), (24, 3)])
def test_rotate(kernels, place, rng, size, pairs, adjacent):
    x, turns = drawn(rng, 5, 3, size), drawn(rng, 5, 2, pairs)
    given = as_columns(x, place)
    got = kernels.rotate(given, on(place, turns), size, adjacent)
    np.testing.assert_array_equal(given.cpu(), x.reshape(5, -1))
    real, imaginary = np.arange(2 * pairs).reshape(-1, 2).T if adjacent else np.arange(2 * pairs).reshape(2, -1)
    turned = (x[..., real] + 1j * x[..., imaginary]) * (turns[:, :1] + 1j * turns[:, 1:])
    x[..., real], x[..., imaginary] = turned.real, turned.imag
    assert_close(got, x.reshape(5, -1))


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_activate(kernels, place, rng, activation, gated):
    x, up = drawn(rng, 2, 1100, spread=3), drawn(rng, 2, 1100)
    x[0, :6] = 2.0**20, -(2.0**20), 100, -100, 0, np.nan
    given = (as_columns(x, place), on(place, up)) if gated else (None, as_columns(x, place))
    wanted = ACTIVATIONS[activation](x) * (up if gated else 1)
    assert_close(kernels.activate(*given, activation, torch.float32), wanted)


def test_one_gate_serves_a_whole_row(kernels, place, rng):
    gate, up = drawn(rng, 3, 1), drawn(rng, 3, 1100)
    got = kernels.activate(as_columns(gate, place), as_columns(up, place), "sigmoid", torch.float32)
    assert_close(got, ACTIVATIONS["sigmoid"](gate) * up)


def test_clamped_swiglu(kernels, place, rng):
    gate, up = drawn(rng, 2, 2, 200, spread=6)
    gate[0, 0] = up[0, 1] = np.nan
    got = kernels.activate(as_columns(gate, place), as_columns(up, place), "clamped_swiglu", torch.float32)
    assert_close(got, ACTIVATIONS["silu"](1.702 * np.minimum(gate, 7)) / 1.702 * (up.clip(-7, 7) + 1))


def test_bfloat16_inputs_are_widened_first(kernels, place, rng):
    x, turns = on(place, drawn(rng, 2, 32)).bfloat16(), on(place, drawn(rng, 2, 2, 4))
    for operation in (
        lambda x: kernels.normalise(x, None, None, 1e-5, True, torch.float32),
        lambda x: kernels.rotate(x, turns, 16, False),
        lambda x: kernels.activate(x, x, "silu", torch.float32),
    ):
        assert_close(operation(x), operation(x.float()).cpu())


def test_no_rows(kernels, place):
    x, weight, turns = (torch.empty(shape, device=place) for shape in [(0, 32), (16,), (0, 2, 8)])
    assert kernels.normalise(x, weight, None, 1e-5, True, torch.float32).shape == (0, 32)
    assert kernels.rotate(x, turns, 16, False).shape == (0, 32)
    assert kernels.activate(x, x, "silu", torch.float32).shape == (0, 32)
