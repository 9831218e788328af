import importlib

import numpy as np
import pytest
import torch

from loadstone.backends.torch.matrices import load_matrix, matrix
from loadstone.backends.torch.triton import products as triton_products
from tests.gpu.weights import KINDS, assert_near, random_tensor

COLUMNS, MANY = 768, 6


@pytest.fixture(params=["plain", "triton"])
def products(request, monkeypatch):
    monkeypatch.setattr(triton_products, "_MOST_TILED_TOKENS", MANY - 1)  # The interpreter is slow.
    return importlib.import_module(f"loadstone.backends.torch.{request.param}.products")


def strided(values, place, dtype=torch.float32):
    """Among NaNs, which show any read beside it."""
    wide = torch.full((len(values) + 2, values.shape[1] + 48), torch.nan, dtype=dtype, device=place)
    return wide[1:-1, 16:-32].copy_(torch.tensor(values))


def check(products, tensor, tokens, place, dtype, rng, size=1.0):
    loaded, narrow = load_matrix([tensor], place, dtype), dtype if dtype == torch.bfloat16 else torch.float32
    for count in tokens:
        x = strided(rng.normal(0, size, (count, tensor.shape[1])), place, narrow)
        bias = strided(rng.normal(0, size, (1, tensor.rows)), place)[0]
        residual = strided(rng.normal(0, size, (count, tensor.rows)), place)
        sums = x.cpu().double().numpy() @ tensor.expected.T.astype(np.float64)
        assert_near(products.multiply(x, loaded, bias, residual), sums + (bias + residual).cpu().numpy(), dtype)


@pytest.mark.parametrize("encoding", KINDS)
def test_each_kind_of_format_multiplies(products, encoding, place, rng):
    check(products, random_tensor(encoding, 13, COLUMNS, rng), [1, 3], place, torch.float16, rng)


@pytest.mark.parametrize("encoding", KINDS)
def test_rows_are_looked_up_exactly(products, encoding, place, rng):
    tensor = random_tensor(encoding, 13, COLUMNS, rng)
    loaded = load_matrix([tensor], place, torch.float32)
    rows = torch.tensor([12, -1, 0, 13, 5, 5, 2**31 - 1, -(2**31)], dtype=torch.int32, device=place)
    expected = np.zeros((8, COLUMNS), np.float32)
    expected[[0, 2, 4, 5]] = tensor.expected[[12, 0, 5, 5]]
    np.testing.assert_array_equal(products.look_up(loaded, rows).cpu(), expected)
    assert products.look_up(loaded, rows[:0]).shape == (0, COLUMNS)


@pytest.mark.parametrize("encoding", ["BF16", "Q4_K"])
def test_any_number_of_tokens_multiplies(products, encoding, place, dtype, rng, monkeypatch):
    monkeypatch.setattr(matrix, "CHUNK_VALUES", 30 * COLUMNS)
    monkeypatch.setattr(triton_products, "_MOST_TILED_TOKENS", 16)
    check(products, random_tensor(encoding, 35, COLUMNS, rng), [0, 17, 2, 16], place, dtype, rng)


def test_a_batch_may_span_several_tiles_each_way(place, dtype, rng):
    check(triton_products, random_tensor("Q4_0", 131, 160, rng), [67], place, dtype, rng)


@pytest.mark.parametrize(
    ("encoding", "columns", "reordered"),
    [("F32", 5, False), ("F16", 1031, False), ("F8_E4M3_G16_F32", 48, False), ("INT4_G32_F16", 2336, True)],
)
def test_odd_widths_and_column_orders(products, encoding, columns, reordered, place, rng):
    tensor = random_tensor(encoding, 3, columns, rng, reordered)
    check(products, tensor, [1, 5, MANY], place, torch.float16, rng)
    found = products.look_up(load_matrix([tensor], place, torch.float16), torch.tensor([2], device=place).int())
    np.testing.assert_allclose(found.cpu(), tensor.expected[2:], rtol=1e-3 * (encoding == "F32"))


def test_reordered_columns_in_each_precision(products, place, dtype, rng):
    check(products, random_tensor("INT4_G32_F16", 3, 96, rng, reordered=True), [1, 5, MANY], place, dtype, rng)


@pytest.mark.parametrize("encoding", ["BF16", "Q4_K"])
@pytest.mark.parametrize("size", [1e-12, 1e6])
def test_float16_has_the_range_of_float32(products, encoding, size, place, rng):
    check(products, random_tensor(encoding, 5, COLUMNS, rng), [1, 3, MANY], place, torch.float16, rng, size)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("encoding", "fault"), [("BF16", -np.inf), ("Q4_K", np.nan)])
def test_a_fault_reaches_its_own_row_alone(products, encoding, fault, place, dtype, rng):
    tensor = random_tensor(encoding, 5, COLUMNS, rng)
    for tokens in (2, 4, MANY):
        x = torch.tensor(rng.normal(size=(tokens, COLUMNS)), dtype=torch.float32).to(place)
        x[2:3] = 0
        x[0, 700] = fault
        result = products.multiply(x, load_matrix([tensor], place, dtype))
        assert not result[0].isfinite().any()
        assert_near(result[1:], x[1:].cpu().double().numpy() @ tensor.expected.T, dtype)


def test_a_matrix_without_rows_gives_nothing(products, place, rng):
    tensor = random_tensor("Q4_K", 1, COLUMNS, rng)
    whole = load_matrix([tensor], place, torch.float16)
    empty = matrix.Matrix(whole.data[:0], whole.dtype, whole.layout)
    for tokens in (1, 3, MANY):
        assert products.multiply(torch.ones((tokens, COLUMNS), device=place), empty).shape == (tokens, 0)
    assert not products.look_up(empty, torch.zeros(2, dtype=torch.int32, device=place)).any()
