"""What one head has of a cache page, on a device and in the native back end. kernels/pages.h explains the numbers."""

import math
from collections.abc import Iterable, Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

from loadstone.backends.native.memory import head_bytes
from loadstone.model.spec import CacheGroup
from loadstone.model.step import PAGE_TOKENS

Form = tuple[torch.dtype, tuple[int, ...]]


def padded_size(group: CacheGroup) -> int:
    """Of a stored key or value. Before any transform, the channels beyond the head's are zeros."""
    return group.head_size + -group.head_size % 16


def hadamard_size(group: CacheGroup) -> int:
    """Of the blocks that are transformed. Two transforms multiply by this."""
    return padded_size(group) & -padded_size(group)


def forms_of(group: CacheGroup) -> list[Form]:
    """Keys and values; and for int8 the keys' scales, the values' scales and the anchor. A recurrent head has one."""
    if group.recurrence:
        return [(torch.float32, (head_bytes(group) // 4,))]
    tokens = (PAGE_TOKENS, padded_size(group))
    if group.dtype == "float16":
        return [(torch.float16, tokens)] * 2
    return [*[(torch.int8, tokens)] * 2, *[(torch.float32, tokens[:1])] * 2, (torch.float16, tokens[1:])]


def bytes_of(form: Form) -> int:
    dtype, shape = form
    return int(dtype.itemsize * math.prod(shape))


def joined(parts: Iterable[Tensor]) -> Tensor:
    """A row of bytes for each head. The heads are the first axis of each part."""
    return torch.cat([part.flatten(1).contiguous().view(torch.uint8) for part in parts], 1)


def parted(heads: Tensor, forms: Sequence[Form]) -> list[Tensor]:
    columns = heads.tensor_split(list(accumulate(map(bytes_of, forms[:-1]))), 1)
    return [each.view(dtype).unflatten(1, shape) for each, (dtype, shape) in zip(columns, forms, strict=True)]


def to_native(parts: Sequence[Tensor], group: CacheGroup) -> Tensor:
    if group.recurrence:
        return joined(parts)
    if group.dtype == "float16":
        keys, values = parts
        # The native kernels count on finite values, even in slots that were never written.
        return joined([keys[:, :, : group.head_size].mT, values.nan_to_num(0, 0, 0)])
    keys, values, key_scales, value_scales, anchors = parts
    anchors = pad(anchors, (0, -padded_size(group) % 32))
    return joined([key_scales, value_scales, anchors, _into_quads(keys), _into_quads(values.mT)])


def from_native(heads: Tensor, group: CacheGroup) -> list[Tensor]:
    size, forms = padded_size(group), forms_of(group)
    if group.recurrence:
        return parted(heads, forms)
    if group.dtype == "float16":
        keys, values = parted(heads, [(torch.float16, (group.head_size, PAGE_TOKENS)), forms[1]])
        return [pad(keys.mT, (0, size - group.head_size)), values]
    quads = [(torch.int8, (size // 4, PAGE_TOKENS, 2, 2)), (torch.int8, (PAGE_TOKENS // 4, size, 2, 2))]
    *scales, anchors, keys, values = parted(heads, [*forms[2:4], (torch.float16, (size + -size % 32,)), *quads])
    return [_out_of_quads(keys), _out_of_quads(values).mT, *scales, anchors[:, :size]]


def _into_quads(codes: Tensor) -> Tensor:
    """Four columns at a time, of all rows, with the middle two swapped."""
    return codes.unflatten(2, (-1, 2, 2)).permute(0, 2, 1, 4, 3)


def _out_of_quads(quads: Tensor) -> Tensor:
    return quads.permute(0, 2, 1, 4, 3).flatten(2)
