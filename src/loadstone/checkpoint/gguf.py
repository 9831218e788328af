"""The header of a GGUF file: https://github.com/ggml-org/ggml/blob/master/docs/gguf.md."""

import struct
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from loadstone.checkpoint.encodings import GGUF_TYPES
from loadstone.checkpoint.extents import check_extents, stored_size
from loadstone.checkpoint.files import DamagedFile, reading
from loadstone.checkpoint.gguf_strings import pass_strings
from loadstone.checkpoint.header import Header
from loadstone.checkpoint.messages import printable
from loadstone.checkpoint.tensor import StoredTensor

MAGIC = b"GGUF"

# The largest vocabularies in use take about 16 MB, and 1.3 million items of which 800,000 are strings.
MAX_HEADER_BYTES = 64 << 20
MAX_ARRAY_ITEMS = 3_000_000
MAX_STRINGS = 2_000_000
MAX_ARRAYS = 4096
MAX_KEYS = 4096
MAX_TENSORS = 16_384
MAX_NAME_BYTES = 512
MAX_NESTING = 4
MAX_DIMENSIONS = 4

DEFAULT_ALIGNMENT = 32
STRING, ARRAY = 8, 9
NUMBER_FORMATS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_CONVERT_AGAIN = "Download a current GGUF of this model, or load its Hugging Face folder."

_Decode = Callable[[], Any]


def read_gguf(path: Path, model_name: str) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The metadata and the tensors."""
    with reading(path, model_name) as (file, size):
        header = _Header(file, size, MAX_HEADER_BYTES)
        header.signature()
        tensor_count, key_count = header.numbers("QQ")
        _check_limit(tensor_count, MAX_TENSORS, "tensors")
        metadata = header.metadata(key_count)
        tensors = header.tensors(tensor_count, path)
        check_extents(tensors.values(), size)
    # Values take many times more memory than bytes, so they are made only once the whole header is known to be sound.
    return {key: decode() for key, decode in metadata.items()}, tensors


def _check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise DamagedFile(f"declares {count:,} {what}, and the limit is {limit:,}")


class _Header(Header):
    _alignment = DEFAULT_ALIGNMENT
    _arrays = _array_items = _strings = 0

    def signature(self) -> None:
        self.read_ahead(len(MAGIC))
        if not self.content.startswith(MAGIC):
            raise DamagedFile("does not start as a GGUF file does", _CONVERT_AGAIN)
        _, version = self.numbers("II")
        if version and not version & 0xFFFF:
            raise DamagedFile("is a big-endian GGUF", "Download the usual, little-endian file of this model.")
        if version not in (2, 3):
            raise DamagedFile(f"is GGUF version {version}, and only versions 2 and 3 can be read", _CONVERT_AGAIN)

    def metadata(self, count: int) -> dict[str, _Decode]:
        _check_limit(count, MAX_KEYS, "metadata keys")
        metadata: dict[str, _Decode] = {}
        for _ in range(count):
            key = self.name()
            if key in metadata:
                raise DamagedFile(f"has the key {printable(key)} twice")
            (type_id,) = self.numbers("I")
            metadata[key] = self.value(type_id)
            if key == "general.alignment":
                alignment = metadata[key]() if type_id in NUMBER_FORMATS else None
                if type(alignment) is not int or alignment <= 0 or alignment.bit_count() != 1:
                    raise DamagedFile("has a general.alignment that is not a power of two")
                self._alignment = alignment
        return metadata

    def tensors(self, count: int, path: Path) -> dict[str, StoredTensor]:
        alignment = self._alignment
        tensors: dict[str, StoredTensor] = {}
        for _ in range(count):
            tensor = self.tensor(path)
            if tensor.name in tensors:
                raise DamagedFile(f"has the tensor {printable(tensor.name)} twice")
            if tensor.offset % alignment:
                raise DamagedFile(f"puts {printable(tensor.name)} at an offset that is not aligned to {alignment}")
            tensors[tensor.name] = tensor
        data_start = self.position + -self.position % alignment
        return {name: replace(tensor, offset=data_start + tensor.offset) for name, tensor in tensors.items()}

    def tensor(self, path: Path) -> StoredTensor:
        """One entry, whose offset still counts from the end of the header."""
        name = self.name()
        (dimensions,) = self.numbers("I")
        _check_limit(dimensions, MAX_DIMENSIONS, "dimensions for one tensor")
        *lengths, type_id, offset = self.numbers(f"{dimensions}QIQ")
        shape = tuple(reversed(lengths))
        if type_id not in GGUF_TYPES:
            raise DamagedFile(
                f"stores {printable(name)} as type {type_id}, which is unknown or withdrawn",
                "Download another quantisation of this model, such as Q4_K_M or Q8_0.",
            )
        encoding, _ = GGUF_TYPES[type_id]
        return StoredTensor(name, shape, encoding, stored_size(name, shape, encoding), path, offset)

    def value(self, type_id: int) -> _Decode:
        decode = self.values(type_id, 1, depth=0)
        return lambda: decode()[0]

    def values(self, type_id: int, count: int, depth: int) -> _Decode:
        if type_id == STRING:
            self._strings += count
            _check_limit(self._strings, MAX_STRINGS, "strings")
            return pass_strings(self, count)
        if type_id == ARRAY:
            arrays = [self.array(depth + 1) for _ in range(count)]
            return lambda: [decode() for decode in arrays]
        if type_id not in NUMBER_FORMATS:
            raise DamagedFile(f"has metadata of the unknown type {type_id}")
        layout = f"<{count}{NUMBER_FORMATS[type_id]}"
        start = self.skip(struct.calcsize(layout))
        return lambda: list(struct.unpack_from(layout, self.content, start))

    def array(self, depth: int) -> _Decode:
        type_id, count = self.numbers("IQ")
        self._arrays += 1
        self._array_items += count
        _check_limit(depth, MAX_NESTING, "levels of nested arrays")
        _check_limit(self._arrays, MAX_ARRAYS, "arrays")
        _check_limit(self._array_items, MAX_ARRAY_ITEMS, "array items")
        return self.values(type_id, count, depth)

    def name(self) -> str:
        (nbytes,) = self.numbers("Q")
        _check_limit(nbytes, MAX_NAME_BYTES, "bytes for one name")
        return self.take(nbytes).decode("utf-8", "replace")

    def numbers(self, codes: str) -> tuple[int, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))
