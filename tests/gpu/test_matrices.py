import gguf
import numpy as np
import pytest
import torch

from loadstone import CheckpointError
from loadstone.backends.native import ENCODINGS
from loadstone.backends.torch.matrices import joinable, load_matrix, matrix, matrix_bytes
from loadstone.backends.torch.plain.products import look_up
from loadstone.checkpoint.encodings import BLOCKS
from loadstone.checkpoint.tensor import StoredTensor
from tests import blocks
from tests.gpu.weights import held, random_tensor

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QUANTISED = [encoding for encoding in ENCODINGS if encoding not in blocks.FLOATS]


def values_of(tensors, place, dtype=torch.float32):
    loaded = load_matrix(tensors, place, dtype)
    return look_up(loaded, torch.arange(loaded.rows, dtype=torch.int32, device=place)).cpu().numpy()


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_keeps_its_values_exactly(encoding, place, rng):
    for rows, count in [(1, 1), (5, 3)]:
        tensor = random_tensor(encoding, rows, count * BLOCKS[encoding].values, rng)
        np.testing.assert_array_equal(values_of([tensor], place), tensor.expected)


@pytest.mark.parametrize(("encoding", "scales"), [("MXFP4", range(248)), ("NVFP4", range(256))])
def test_scales_of_one_byte_keep_their_whole_range(encoding, scales, place, rng):
    tensor = random_tensor(encoding, len(scales), BLOCKS[encoding].values, rng)
    tensor.stored[:, 0] = scales
    # Some devices flush float32's denormal numbers.
    np.testing.assert_allclose(values_of([tensor], place), tensor.expected, rtol=0, atol=2e-37)


@pytest.mark.parametrize("encoding", ["F8_E4M3_G16_F32", "F8_E5M2_G16_F32"])
def test_a_float8_that_is_not_a_number_stays_so(encoding, place, rng):
    tensor = random_tensor(encoding, 3, 32, rng)
    tensor.stored[1, 20] = 0xFF
    values = values_of([tensor], place)
    assert np.isnan(values[1, 20])
    np.testing.assert_array_equal(values[::2], tensor.expected[::2])


@pytest.mark.parametrize("encoding", QUANTISED)
def test_packed_matrices_stay_near_their_stored_size(encoding, place, rng):
    tensor = random_tensor(encoding, 2, 3584, rng)
    size = load_matrix([tensor], place, torch.float16).nbytes
    assert size == matrix_bytes(tensor, torch.float16)
    assert size <= tensor.nbytes * (1.05 if encoding.startswith(("Q", "INT", "F8")) else 1.125)


def test_floats_are_held_in_the_type_of_the_device(place, dtype, rng):
    tensor = random_tensor("BF16", 4, 7, rng)
    assert load_matrix([tensor], place, dtype).nbytes == matrix_bytes(tensor, dtype) == 28 * dtype.itemsize
    np.testing.assert_array_equal(values_of([tensor], place, dtype), torch.tensor(tensor.expected).to(dtype).float())


def test_a_file_is_read_in_chunks_and_joined_to_others(place, rng, tmp_path, monkeypatch):
    monkeypatch.setattr(matrix, "CHUNK_VALUES", 2048)
    first, second = (random_tensor("Q6_K", rows, 256, rng) for rows in (11, 6))
    (tmp_path / "weights").write_bytes(b"odd" + first.stored.tobytes())
    in_file = StoredTensor("weight", first.shape, "Q6_K", first.nbytes, tmp_path / "weights", 3)
    np.testing.assert_array_equal(values_of([in_file, second], place), np.vstack([first.expected, second.expected]))


def test_columns_come_back_in_their_order(place, rng):
    tensor = random_tensor("INT4_G32_F16", 3, 96, rng, reordered=True)
    np.testing.assert_array_equal(values_of([tensor], place), tensor.expected)
    assert load_matrix([tensor], place, torch.float32).nbytes == matrix_bytes(tensor, torch.float32)


def test_only_matrices_of_one_encoding_width_and_order_join(place, rng):
    def tensor(encoding="INT4_G32_F16", columns=64, reordered=False):
        return random_tensor(encoding, 2, columns, rng, reordered)

    reordered = tensor(reordered=True)
    assert joinable([tensor(), tensor()])
    assert joinable([reordered, held(reordered.encoding, tensor().stored, 64, reordered.order.copy())])
    for other in (tensor("Q4_0"), tensor(columns=32), reordered):
        assert not joinable([tensor(), other])
    with pytest.raises(ValueError, match="cannot be joined"):
        load_matrix([reordered, tensor(reordered=True)], place, torch.float32)


@pytest.mark.parametrize("encoding", ["F32", "BF16", "Q8_0"])
def test_weights_that_overflow_float16_are_refused(encoding, place):
    values = np.ones((2, 32), np.float32)
    values[1, 5] = -1e5
    tensor = held(encoding, gguf.quants.quantize(values, gguf.GGMLQuantizationType[encoding]), 32)
    with pytest.raises(CheckpointError, match=r"(?s)float16 cannot hold.*--dtype"):
        load_matrix([tensor], place, torch.float16)
    np.testing.assert_array_equal(values_of([tensor], place), tensor.expected)
