"""Lays the spec of the output beside the original's. Each weight finds its values, or the conversion is refused."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint import Tensor
from loadstone.convert.reworking import scaled, with_pairs_moved
from loadstone.convert.stream import CHUNK_VALUES
from loadstone.model.spec import Attention, CacheSlot, Frequencies, Linear, ModelSpec, Norm, Weight, parts_of

# GGUF holds settings in 32 bits.
_TOLERANCE, _NEGLIGIBLE_RADIANS = 2e-6, 2e-8
_NO_ARITHMETIC = ("cache_groups", "context_length", "context_limit", "adjacent", "is_paired_anew")


class Matching:
    def __init__(self, old: ModelSpec, values: Mapping[Weight, Tensor], new: ModelSpec, made: Mapping[str, Tensor]):
        """`made` holds the GGUF tensors that stand for settings, not for weights."""
        self._old, self._old_values, self._new = old, dict(values), new
        self.values = {weight: made[weight.gguf.name] for weight in _divisors(new)}
        """For each weight of the new spec."""
        self.differences: dict[str, tuple[Any, Any]] = {}
        """The old value and the new, by the name of the spec's field."""
        # Only towards a head without a scale, as llama.cpp would leave one out.
        self._folds_head = old.final_norm is not None and new.head.scale == 1
        if old.final_norm and self._folds_head:
            self._scale(old.final_norm, old.head.scale)
        self._compare("model", old, new)

    def _compare(self, field: str, old: Any, new: Any) -> None:
        if isinstance(old, float) and isinstance(new, float):
            if not np.isclose(old, new, _TOLERANCE, 0):
                self._differ(field, old, new)
        elif field == "bias" and old and not new and is_zero(self._old_values[old]):
            pass  # AutoGPTQ gave every layer one.
        elif type(old) is not type(new) or (isinstance(old, tuple) and len(old) != len(new)):
            self._differ(field, old, new)
        elif isinstance(old, Weight):
            self._pair(old, new)
        elif isinstance(old, Frequencies):
            before, after = radians(old, self._old_values), radians(new, self.values)
            if before.shape != after.shape or not np.allclose(before, after, _TOLERANCE, _NEGLIGIBLE_RADIANS):
                self._differ("frequencies", old, new)
        elif isinstance(old, CacheSlot):
            windows = self._old.cache_groups[old.group].window, self._new.cache_groups[new.group].window
            self._compare("window", *windows)
        elif isinstance(old, tuple):
            for pair in zip(old, new, strict=True):
                self._compare(field, *pair)
        elif is_dataclass(old):
            folded = self._fold(old, new)
            for name in (member.name for member in fields(old)):
                if name not in _NO_ARITHMETIC and not (name == "scale" and folded):
                    self._compare(name, getattr(old, name), getattr(new, name))
        elif old != new:
            self._differ(field, old, new)

    def _differ(self, field: str, old: Any, new: Any) -> None:
        self.differences.setdefault(field, (old, new))

    def _pair(self, old: Weight, new: Weight) -> None:
        tensor = self._old_values[old]
        if old.shape != new.shape:
            self._differ("shape", old.shape, new.shape)
        elif not same_values(self.values.setdefault(new, tensor), tensor):
            self._differ("shared", old, new)

    def _fold(self, old: Any, new: Any) -> bool:
        """Put into the weights what the new settings cannot say. True if that covers the part's scale."""
        if isinstance(old, Attention):
            if (adjacent := _has_adjacent_pairs(new)) != _has_adjacent_pairs(old):
                pairs = len(old.rotary.frequencies.values) if old.rotary else old.head_size // 2
                for weight in parts_of((old.query, old.key, old.query_norm, old.key_norm), Weight):
                    tensor = self._old_values[weight]
                    self._old_values[weight] = with_pairs_moved(tensor, old.head_size, pairs, adjacent)
            self._scale(old.query_norm or old.query, old.scale / new.scale)
            return True
        return old is self._old.head and self._folds_head

    def _scale(self, part: Linear | Norm, factor: float) -> None:
        if not np.isclose(factor, 1, _TOLERANCE, 0):
            for weight in parts_of(part, Weight):
                self._old_values[weight] = scaled(self._old_values[weight], factor)


def _has_adjacent_pairs(attention: Attention) -> bool:
    """Rows are paired anew even in a layer where nothing turns, and adapters count on that."""
    return attention.rotary.adjacent if attention.rotary else attention.is_paired_anew


def radians(frequencies: Frequencies, values: Mapping[Weight, Tensor]) -> NDArray[np.float64]:
    divisors = values[frequencies.divisors].to_float32() if frequencies.divisors else 1
    return np.asarray(np.divide(frequencies.values, divisors), np.float64)


def same_values(one: Tensor, other: Tensor) -> bool:
    """Checkpoints often hold a shared table twice."""
    if one is other or one == other:
        return True
    step = max(1, CHUNK_VALUES // one.shape[-1])
    spans = ((start, min(one.rows, start + step)) for start in range(0, one.rows, step))
    return one.shape == other.shape and all(np.array_equal(one.float_rows(*s), other.float_rows(*s)) for s in spans)


def is_zero(vector: Tensor) -> bool:
    return not vector.to_float32().any()


def _divisors(spec: ModelSpec) -> list[Weight]:
    return [frequencies.divisors for frequencies in parts_of(spec, Frequencies) if frequencies.divisors]
