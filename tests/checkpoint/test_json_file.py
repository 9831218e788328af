import os

import pytest

from loadstone.checkpoint import read_json
from loadstone.checkpoint.json_file import MAX_JSON_BYTES, MAX_JSON_ITEMS
from loadstone.errors import CheckpointError

FAULTS = {
    "invalid JSON.*line 2": b'{"a": 1,\n oops}',
    "not UTF-8": "{}".encode("utf-16"),
    "not an object": b"[]",
    "nested deeper": b'{"a":' + b"[" * 64 + b"]" * 64 + b"}",
    "limit of 64 levels": b"[" * 100_000,
    "more JSON items": b'{"a":[' + b"0," * MAX_JSON_ITEMS + b"0]}",
    "digits": b'{"a":' + b"9" * 5000 + b"}",
}


def test_file_saved_on_windows(tmp_path):
    (path := tmp_path / "config.json").write_bytes('{\r\n"a": "é"\r\n}'.encode("utf-8-sig"))
    assert read_json(path, "m") == {"a": "é"}


@pytest.mark.parametrize("words", FAULTS)
def test_fault_is_named(tmp_path, words):
    (path := tmp_path / "config.json").write_bytes(FAULTS[words])
    with pytest.raises(CheckpointError, match=f"config.json .*{words}"):
        read_json(path, "m")


def test_huge_file_is_not_read(tmp_path):
    (path := tmp_path / "config.json").touch()
    os.truncate(path, MAX_JSON_BYTES + 1)
    with pytest.raises(CheckpointError, match="limit for JSON"):
        read_json(path, "m")


def test_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(path := tmp_path / "config.json")
    with pytest.raises(CheckpointError, match="not a regular file"):
        read_json(path, "m")
