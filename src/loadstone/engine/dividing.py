"""Divides a model between a torch device and our CPU kernels, from headers alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache

from loadstone.backends import native
from loadstone.backends.torch import memory
from loadstone.backends.torch.cache import page_bytes
from loadstone.backends.torch.device import Device
from loadstone.checkpoint import Tensor
from loadstone.engine.capacity import Needs
from loadstone.engine.demand import Demand
from loadstone.model.cutting import Part, cut
from loadstone.model.share import Share
from loadstone.model.spec import Experts, Weight, parts_of


@dataclass(frozen=True)
class Division:
    front: Part | None
    """The first layers, which run on the CPU."""
    back: Part
    experts: Sequence[Experts]
    """Those of `back` that run on the CPU."""
    on_device: Needs
    on_host: Needs

    @property
    def expert_tensors(self) -> Mapping[Weight, Tensor]:
        return _tensors_of(self.experts, self.back)

    @property
    def described(self) -> str:
        """What runs on the CPU."""
        layers = len(self.front.share.layers) if self.front else 0
        parts = [f"the first {_counted(layers).removeprefix('1 ')}"] * bool(layers)
        parts += [f"the experts of {_counted(len(self.experts))}{' more' * bool(layers)}"] * bool(self.experts)
        return " and ".join(parts)


class Divisions(Sequence[Division]):
    """Each leaves more to the CPU than the one before. Experts go first, since a token reads only a few of them."""

    def __init__(self, demand: Demand, device: Device, margin: int = 0) -> None:
        """`margin` is added to the estimate of the device's working memory."""
        self._demand, self._device, self._margin = demand, device, margin
        most, count = demand.settings.gpu_layers, demand.layers
        first = count - max(1, min(most, count)) if most is not None else 0
        mixtures = sum(isinstance(block.body, Experts) for layer in demand.spec.all_layers[first:] for block in layer)
        self._steps = [(first, experts) for experts in range(mixtures + 1)]
        self._steps += [(layers, mixtures) for layers in range(first + 1, count)]
        self._made = cache(self._make)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> Division:  # type: ignore[override]
        return self._made(*self._steps[index])

    def _make(self, layers: int, mixtures: int) -> Division:
        demand, device = self._demand, self._device
        front = cut(demand.spec, demand.tensors, Share(range(layers))) if layers else None
        back = cut(demand.spec, demand.tensors, Share(range(layers, demand.layers)))
        experts = [body for body in back.spec.bodies if isinstance(body, Experts)][:mixtures]
        elsewhere = _tensors_of(experts, back)
        kept = {weight: tensor for weight, tensor in back.tensors.items() if weight not in elsewhere}
        adapters = sum(memory.adapter_bytes(back.adapted(changes), device) for changes in demand.adapters)
        weights = memory.weight_bytes(back.spec, kept, device) + adapters
        working = memory.working_bytes(back.spec, demand.limits, device) + self._margin
        on_device = demand.needs_of(back.spec, weights, working, page_bytes)
        on_host = (
            demand.natively(front.share) if front else replace(on_device, weights=0, working=0, page=0, windows=())
        )
        if experts:
            working = native.working_bytes(replace(back.spec, head=None), demand.limits)
            weights = on_host.weights + native.weight_bytes(elsewhere)
            on_host = replace(on_host, weights=weights, working=on_host.working + working)
        return Division(front, back, experts, on_device, on_host)


def _tensors_of(mixtures: Sequence[Experts], part: Part) -> dict[Weight, Tensor]:
    weights = parts_of(tuple((each.experts, each.scales) for each in mixtures), Weight)
    return {weight: part.tensors[weight] for weight in weights}


def _counted(layers: int) -> str:
    return f"{layers} layer{'s' * (layers != 1)}"
