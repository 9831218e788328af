"""Writes one GGUF file. `gguf`'s writer needs each tensor whole, and cannot write a tokenizer that has no merges."""

import re
import struct
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from loadstone.checkpoint import printable
from loadstone.checkpoint.encodings import GGUF_TYPES
from loadstone.checkpoint.generation import GGUF_SAMPLING
from loadstone.checkpoint.gguf import ARRAY, DEFAULT_ALIGNMENT, MAGIC, NUMBER_FORMATS, STRING
from loadstone.convert.errors import unconvertible
from loadstone.convert.stream import Planned, Stream

_VERSION = 3
_NUMBER_TYPES = {code: type_id for type_id, code in NUMBER_FORMATS.items()}
_TENSOR_TYPES = {name: type_id for type_id, (name, _) in GGUF_TYPES.items()}

# llama.cpp insists on each key's type, and JSON does not tell 10000 from 10000.0.
_FLOAT_KEY = re.compile(r"(epsilon|freq_base\w*|factor|softcapping|scale(_linear)?|beta_\w+|scores|temp|_p|_repeat)$")


def gguf_header(metadata: Mapping[str, Any], tensors: Sequence[Planned]) -> bytes:
    parts = [MAGIC, struct.pack("<IQQ", _VERSION, len(tensors), len(metadata))]
    for key, value in metadata.items():
        parts += [_string(key), *_value(key, value)]
    offset = 0
    for planned in tensors:
        shape, type_id = planned.tensor.shape, _TENSOR_TYPES[planned.encoding]
        parts += [_string(planned.tensor.name), struct.pack(f"<I{len(shape)}Q", len(shape), *shape[::-1])]
        parts.append(struct.pack("<IQ", type_id, offset))
        offset += planned.nbytes + len(_padding(planned.nbytes))
    header = b"".join(parts)
    return header + _padding(len(header))


def write_gguf(header: bytes, tensors: Sequence[Planned], path: Path, stream: Stream) -> None:
    with path.open("wb") as file:
        file.write(header)
        for planned in tensors:
            stream.write(planned, file)
            file.write(_padding(planned.nbytes))


def _padding(nbytes: int) -> bytes:
    return bytes(-nbytes % DEFAULT_ALIGNMENT)


def _string(text: str) -> bytes:
    encoded = text.encode(errors="replace")
    return len(encoded).to_bytes(8, "little") + encoded


def _value(key: str, value: Any) -> Iterator[bytes]:
    is_array = isinstance(value, list)
    items = value if is_array else [value]
    if all(isinstance(item, str) for item in items):
        type_id, packed = STRING, b"".join(map(_string, items))
    else:
        type_id, packed = _numbers(key, items, signed=is_array or key.startswith(GGUF_SAMPLING))
    yield struct.pack("<IIQ", ARRAY, type_id, len(items)) if is_array else struct.pack("<I", type_id)
    yield packed


def _numbers(key: str, items: Sequence[Any], signed: bool) -> tuple[int, bytes]:
    kinds = set(map(type, items))
    if key == "tokenizer.ggml.precompiled_charsmap":
        codes = "Bb"
    elif kinds == {bool}:
        codes = "?"
    elif float in kinds or _FLOAT_KEY.search(key):
        codes = "fd"
    else:
        codes = "iqQ" if signed else "IiQq"
    for code in codes:
        try:
            return _NUMBER_TYPES[code], struct.pack(f"<{len(items)}{code}", *items)
        except (struct.error, OverflowError):
            continue
    raise unconvertible(
        f"The value of {printable(key)} is not a number, a text or a flat list, so llama.cpp would not read it.",
        "Remove it: set it to null with --hf-overrides.",
    )
