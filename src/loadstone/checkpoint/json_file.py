"""JSON from an untrusted file, within limits."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from loadstone.checkpoint.files import DamagedFile, reading

# The index of a model with a trillion parameters takes about 25 MB, for 200,000 tensors.
MAX_JSON_BYTES = 64 << 20
MAX_JSON_ITEMS = 2_000_000
MAX_JSON_NESTING = 64

_REPAIR = "Correct the file if it was edited by hand; otherwise download it again."


def read_json(path: Path, model_name: str) -> dict[str, Any]:
    """The object that a file holds."""
    with reading(path, model_name) as (file, size):
        if size > MAX_JSON_BYTES:
            raise DamagedFile(f"has {size:,} bytes, and the limit for JSON is {MAX_JSON_BYTES:,}", _REPAIR)
        return parse_object(file.read(size), _REPAIR)


def parse_object(
    content: bytes, fix: str, make_object: Callable[[list[tuple[str, Any]]], dict[str, Any]] | None = None
) -> dict[str, Any]:
    # An upper bound, taken before parsing because an item costs far more in memory than in the file.
    if sum(map(content.count, (b",", b"[", b"{"))) > MAX_JSON_ITEMS:
        raise DamagedFile(f"has more JSON items than the limit of {MAX_JSON_ITEMS:,}", fix)
    too_deep = DamagedFile(f"has JSON nested deeper than the limit of {MAX_JSON_NESTING} levels", fix)
    try:
        parsed = json.loads(content.decode("utf-8-sig"), object_pairs_hook=make_object)
    except UnicodeDecodeError:
        raise DamagedFile("has JSON that is not UTF-8 text", fix) from None
    except ValueError as error:
        raise DamagedFile(f"has invalid JSON: {error}", fix) from None
    except RecursionError:
        raise too_deep from None
    if not isinstance(parsed, dict):
        raise DamagedFile("has JSON that is not an object", fix)
    if _nesting(parsed) > MAX_JSON_NESTING:
        raise too_deep
    return parsed


def _nesting(parsed: dict[str, Any]) -> int:
    depth = 0
    level: list[dict[str, Any] | list[Any]] = [parsed]
    while level:
        depth += 1
        level = [
            child
            for parent in level
            for child in (parent.values() if isinstance(parent, dict) else parent)
            if isinstance(child, (dict, list))
        ]
    return depth
