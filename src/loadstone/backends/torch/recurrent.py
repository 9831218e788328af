"""A recurrent layer's pages, which are laid out as kernels/recurrence.h says, and the weights of its rule."""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from torch import Tensor

from loadstone.model.spec import CacheGroup
from loadstone.model.step import PAGE_TOKENS


class Rule(NamedTuple):
    filters: Tensor
    """By tap, key head and channel. A key head's channels are its query, its key and its sharers' values."""
    decay_biases: Tensor
    decay_rates: Tensor


class Parts(NamedTuple):
    """By page and key head, and then as `_shapes_of` says."""

    states: Tensor
    deltas: Tensor
    logarithms: Tensor
    keys: Tensor
    inputs: Tensor


def _shapes_of(group: CacheGroup) -> list[tuple[int, ...]]:
    assert group.recurrence
    size, sharers, value_size = group.head_size, group.recurrence.sharers, group.recurrence.value_size
    return [
        (sharers, size, value_size),
        (sharers, PAGE_TOKENS, value_size),
        (sharers, PAGE_TOKENS),
        (size, PAGE_TOKENS),
        (group.recurrence.taps - 1 + PAGE_TOKENS, 2 * size + sharers * value_size),
    ]


@dataclass(frozen=True)
class LayerStates:
    group: CacheGroup
    floats: Tensor
    """By page and key head. The last page is spare, so that NO_PAGE leads to where anything may be written."""

    @property
    def parts(self) -> Parts:
        shapes = _shapes_of(self.group)
        columns = self.floats.tensor_split(list(accumulate(map(math.prod, shapes))), 2)
        return Parts(*(each.unflatten(2, shape) for each, shape in zip(columns, shapes, strict=False)))

    def clone(self) -> "LayerStates":
        return LayerStates(self.group, self.floats.clone())
