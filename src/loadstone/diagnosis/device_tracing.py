"""A whole model on a torch device, showing its layers' results as the native back end does."""

import torch

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.model import TorchModel
from loadstone.backends.torch.weights import Weights
from loadstone.diagnosis.passes import Rows
from loadstone.engine.inspection import Audited
from loadstone.model.step import Step, StepLimits
from loadstone.progress import Progress


class TracedOnDevice:
    def __init__(self, model: Audited, device: Device, pages: int, limits: StepLimits, progress: Progress) -> None:
        weights = Weights(model.spec, model.tensors, device, progress)
        self._model = TorchModel(model.spec, weights, [pages] * len(model.spec.cache_groups), limits, graphs=False)
        self._model.warm_up()
        self._states: dict[str, torch.Tensor] = {}
        self._model.watch = self._states.__setitem__

    def run(self, step: Step) -> Rows | None:
        logits = self._model.run(step)
        return None if logits is None else logits.cpu().numpy()

    def trace(self) -> dict[str, Rows]:
        return {place: x.float().cpu().numpy() for place, x in self._states.items()}
