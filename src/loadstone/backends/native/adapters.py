"""Adapters in memory. The recorded passes find one's changes by the numbers of their sites."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from loadstone.backends.native import _kernels
from loadstone.backends.native.machine import Machine
from loadstone.backends.native.matrices import panel_bytes
from loadstone.backends.native.values import require
from loadstone.backends.native.weights import Matrices
from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import transposed
from loadstone.model.adapters import Change, Changes, Lookup, Site
from loadstone.model.spec import ModelSpec, Norm
from loadstone.model.stage import StageSpec
from loadstone.model.step import StepLimits
from loadstone.progress import Progress

_NO_SITE = -1
_MOST_PRODUCTS_AT_ONCE = 3  # Queries, keys and values.


def adapter_bytes(changes: Changes) -> int:
    vectors = (each for site, change in changes.items() for each in _vectors(site, change) if each)
    return sum(4 * each.shape[0] for each in vectors) + sum(map(panel_bytes, _all_matrices(changes)))


def adapter_working_bytes(adapters: Collection[Changes], spec: ModelSpec | StageSpec, limits: StepLimits) -> int:
    """An upper estimate of the room for the adapters' terms. All of them share it, however many there are."""

    def floats(site: Site, change: Change) -> int:
        axis = 1 if isinstance(site, Lookup) else 0
        whole, first, second = _matrices(site, change)
        per_row = sum(each.shape[axis] for each in (whole, first) if each) + (second.shape[0] if second else 0)
        rows = _MOST_PRODUCTS_AT_ONCE * max(limits.tokens, limits.encoder_tokens)
        return per_row * (limits.outputs if spec.head and site == spec.head.linear else rows)

    return 4 * max((floats(*each) for changes in adapters for each in changes.items()), default=0)


class Sites:
    """Numbers each use of a weight as it is recorded."""

    def __init__(self) -> None:
        self.numbers: dict[Site, int] = {}

    def number(self, site: Site | None) -> int:
        return _NO_SITE if site is None else self.numbers.setdefault(site, len(self.numbers))


class ResidentAdapter:
    """Owns all memory that `native` points to, and checks every size."""

    def __init__(self, changes: Changes, sites: Sites, machine: Machine, progress: Progress) -> None:
        for site, change in changes.items():
            require(site in sites.numbers, "an adapter cannot be applied here")
            require_fitting(site, change)
        self._matrices = Matrices(_all_matrices(changes), machine, progress)
        self._vectors: list[NDArray[np.float32]] = []
        by_number: list[_kernels.Change | None] = [None] * len(sites.numbers)
        for site, change in changes.items():
            whole, first, second = map(self._projection, _matrices(site, change))
            scales, bias = map(self._vector, _vectors(site, change))
            by_number[sites.numbers[site]] = _kernels.Change(whole, first, second, scales, bias)
        self.native = _kernels.Adapter(by_number)

    def _projection(self, matrix: Tensor | None) -> _kernels.Projection | None:
        if matrix is None:
            return None
        resident = self._matrices.resident(matrix)
        require(resident.order is None, "an adapter's columns must be in order")
        return _kernels.Projection(resident.matrix, None, None, None)

    def _vector(self, vector: Tensor | None) -> NDArray[np.float32] | None:
        if vector is None:
            return None
        self._vectors.append(vector.to_float32())
        return self._vectors[-1]


def _matrices(site: Site, change: Change) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The one in place of the base's, and the update's two in the order of their use."""
    if isinstance(site, Norm):
        return None, None, None
    if isinstance(site, Lookup):
        return change.whole, change.up, transposed(change.down) if change.down else None
    return change.whole, change.down, change.up


def _vectors(site: Site, change: Change) -> tuple[Tensor | None, Tensor | None]:
    return change.whole if isinstance(site, Norm) else change.scales, change.bias


def _all_matrices(changes: Changes) -> list[Tensor]:
    return list(dict.fromkeys(each for site, change in changes.items() for each in _matrices(site, change) if each))


def require_fitting(site: Site, change: Change) -> None:
    require(_fits(site, change), "an adapter's tensors must fit its base's")


def _fits(site: Site, change: Change) -> bool:
    weight = site.table if isinstance(site, Lookup) else site.weight
    if weight is None or (change.up is None) != (change.down is None):
        return False
    rows, columns, rank = weight.shape[0], weight.shape[-1], change.down.shape[0] if change.down else 0
    shapes = {"whole": weight.shape, "up": (rows, rank), "down": (rank, columns), "scales": (rows,), "bias": (rows,)}
    return all(tensor.shape == shapes[term] for term, tensor in vars(change).items() if tensor)
