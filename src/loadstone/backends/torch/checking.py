"""Triton's kernels are compiled for the card at hand. Each must first agree with its twin, in this model's shapes."""

import logging
from collections.abc import Hashable
from dataclasses import fields
from functools import partial
from typing import Any

import torch

from loadstone.backends.torch.cache import LayerCache
from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.kernels import Kernels, kernels_of
from loadstone.backends.torch.matrices import ExpertStack, Matrix
from loadstone.backends.torch.reach import Reach
from loadstone.backends.torch.recurrent import LayerStates

logger = logging.getLogger(__name__)

_TOLERANCE = 0.03
"""Of a row's length. Rounding to bfloat16 moves it by a tenth of that."""
_NAMES = [field.name for field in fields(Kernels)]


class _Disagreement(Exception):
    pass


class Examiner:
    """Run steps with `kernels`, then take `passed`. Results turn to noise, so a model's outliers raise no alarm."""

    def __init__(self, kernels: Kernels, device: Device) -> None:
        self._own, self._twins = kernels, kernels_of("plain")
        self._failed: set[str] = set()
        self._seen: set[Hashable] = set()
        self._noise = torch.Generator(device.place).manual_seed(0)
        self.kernels = Kernels(**{name: partial(self._call, name) for name in _NAMES})

    @property
    def passed(self) -> Kernels:
        return Kernels(**{name: getattr(self._twins if name in self._failed else self._own, name) for name in _NAMES})

    def _call(self, name: str, *arguments: Any) -> torch.Tensor | None:
        try:
            result = self._examined(name, arguments)
        except Exception as error:  # A compiler may raise anything.
            if is_out_of_memory(error):
                raise
            result = getattr(self._twins, name)(*arguments)
            self._failed.add(name)
            reason = str(error).strip().splitlines()[-1:] or [type(error).__name__]
            logger.warning("The Triton kernel '%s' is replaced by plain torch, which is slower: %s", name, reason[0])
        return None if result is None else result.normal_(generator=self._noise)

    def _examined(self, name: str, arguments: tuple[Any, ...]) -> torch.Tensor | None:
        own, twin, case = getattr(self._own, name), getattr(self._twins, name), (name, *map(_outline, arguments))
        if name in self._failed or case in self._seen:
            return (twin if name in self._failed else own)(*arguments)
        self._seen.add(case)
        if name == "recur":
            *given, states, reach = arguments
            expected = twin(*given, twins_states := states.clone(), reach)
            _require_alike(result := own(*arguments), expected)
            for parts in zip(states.parts, twins_states.parts, strict=True):
                _require_alike(*(part[:-1].flatten(0, 1).flatten(1) for part in parts))  # The last page is spare.
            return result
        if name != "remember":
            _require_alike(result := own(*arguments), twin(*arguments))
            return result
        # What was stored shows in what attention then finds.
        keys, values, cache, reach = arguments
        own(*arguments)
        twin(keys, values, other := cache.clone(), reach)
        scoring = keys.shape[1] ** -0.5, None, None, None, torch.float32
        _require_alike(*(self._twins.attend(keys, each, reach, *scoring) for each in (cache, other)))
        return None


def _outline(argument: Any) -> Hashable:
    match argument:
        case torch.Tensor():
            return tuple(argument.shape), argument.dtype
        case Matrix():
            return argument.rows, argument.columns, argument.layout, argument.dtype, argument.order is None
        case ExpertStack():
            terms = argument.rising_biases, argument.falling_biases, argument.scales
            return tuple(map(_outline, (*(bank.matrix for bank in (*argument.rising, *argument.falling)), *terms)))
        case LayerCache() | LayerStates():
            return argument.group
        case Reach():
            return argument.longest, len(argument.runs)
        case int() | float() | str() | None:
            return argument
    return type(argument).__name__


def _require_alike(result: torch.Tensor, expected: torch.Tensor) -> None:
    lengths, errors = expected.float().norm(dim=1), (result.float() - expected.float()).norm(dim=1)
    if not ((errors <= _TOLERANCE * lengths) | ~lengths.isfinite()).all():  # Damaged weights are not a kernel's fault.
        raise _Disagreement("its results differ from torch's on this card.")
