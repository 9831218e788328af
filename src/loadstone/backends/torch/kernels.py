"""The operations that have two implementations. Activations are rows of float32, or of `Device.narrow`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Literal

from torch import Tensor

Flavour = Literal["plain", "triton"]

_MODULES = {
    "multiply": "products",
    "look_up": "products",
    "mix": "experts",
    "normalise": "rows",
    "rotate": "rows",
    "activate": "rows",
    "remember": "attention",
    "attend": "attention",
    "recur": "recurrence",
}


@dataclass(frozen=True)
class Kernels:
    """`plain` documents each. An input may be some columns of a wider tensor, and is never changed."""

    multiply: Callable[..., Tensor]
    look_up: Callable[..., Tensor]
    mix: Callable[..., Tensor]
    normalise: Callable[..., Tensor]
    rotate: Callable[..., Tensor]
    activate: Callable[..., Tensor]
    remember: Callable[..., None]
    attend: Callable[..., Tensor]
    recur: Callable[..., Tensor]


def kernels_of(flavour: Flavour) -> Kernels:
    modules = {name: importlib.import_module(f"{__package__}.{flavour}.{file}") for name, file in _MODULES.items()}
    return Kernels(**{field.name: getattr(modules[field.name], field.name) for field in fields(Kernels)})
