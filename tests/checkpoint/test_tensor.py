import os
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from loadstone.checkpoint.safetensors import read_safetensors
from loadstone.errors import CheckpointError

VALUES = np.arange(4 * 50 * 101, dtype=np.float32).reshape(4, 50, 101)


@pytest.fixture
def tensor(tmp_path):
    save_file({"w": VALUES}, tmp_path / "w.safetensors")
    return read_safetensors(tmp_path / "w.safetensors", "m")["w"]


@pytest.mark.parametrize(("start", "stop"), [(0, 200), (37, 113), (199, 200), (5, 5)])
def test_rows_are_the_stored_bytes_and_read_only(tensor, start, stop):
    rows = tensor.stored_rows(start, stop)
    np.testing.assert_array_equal(rows, VALUES.reshape(200, 101)[start:stop].view(np.uint8), strict=True)
    assert not rows.flags.writeable


@pytest.mark.parametrize(("start", "stop"), [(-1, 2), (0, 201), (3, 2)])
def test_rows_outside_the_tensor_are_never_mapped(tensor, start, stop):
    with pytest.raises(IndexError):
        tensor.stored_rows(start, stop)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_mapping_lasts_only_as_long_as_the_rows(tensor):
    maps = Path("/proc/self/maps")
    rows, floats = tensor.stored_rows(10, 20), tensor.to_float32()
    assert str(tensor.path) in maps.read_text()
    del rows
    assert str(tensor.path) not in maps.read_text()
    np.testing.assert_array_equal(floats, VALUES)


def test_file_that_shrank_or_vanished(tensor):
    os.truncate(tensor.path, 5000)
    with pytest.raises(CheckpointError, match="shrunk"):
        tensor.stored_rows(100, 101)
    tensor.path.unlink()
    with pytest.raises(CheckpointError, match="cannot be read"):
        tensor.to_float32()
