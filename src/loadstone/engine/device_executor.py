"""Runs steps on one of torch's devices, and samples there."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol

from torch import Tensor

from loadstone.backends.torch.device import Device
from loadstone.backends.torch.sampling import DeviceSampler
from loadstone.cluster.lanes import Executor, Lane, PagePairs
from loadstone.model.step import Step
from loadstone.sampling.draw import Answer, Ask
from loadstone.sampling.pool import Logits


class DeviceModel(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def takes_tokens_on_device(self) -> bool: ...

    def run(self, step: Step, token_ids: Callable[[Tensor], None] | None = None) -> Tensor | None: ...

    def set_interrupted(self, interrupted: bool) -> None: ...


class DeviceExecutor:
    def __init__(self, model: DeviceModel) -> None:
        self._model, self._sampler = model, DeviceSampler(model.device)

    def lane(self, pages: Sequence[int]) -> Lane:
        return Lane(self, tuple(pages))

    def submit(self, step: Step, asks: Sequence[Ask]) -> Future[list[Answer] | None]:
        self._model.device.enter()
        logits = self._model.run(step)
        future: Future[list[Answer] | None] = Future()
        future.set_result(None if logits is None else self._sampler.answers(logits, asks))
        return future

    def logits(self, step: Step) -> Logits | None:
        self._model.device.enter()
        logits = self._model.run(step)
        return None if logits is None else logits.contiguous().cpu().numpy()

    def set_interrupted(self, interrupted: bool) -> None:
        self._model.set_interrupted(interrupted)

    def pull(self, source: Executor, pages: PagePairs) -> Future[None]:
        raise TypeError("one process has one lane, and nothing to pull from")
