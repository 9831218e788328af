"""Runs steps on one of torch's devices, and samples there."""

import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Protocol, TypeVar

import torch
from torch import Tensor

from loadstone.backends.torch.device import Device, is_out_of_memory
from loadstone.backends.torch.sampling import DeviceSampler, Sampled
from loadstone.cluster.lanes import Executor, Lane, OutOfMemory, PagePairs, Unavailable
from loadstone.model.step import Step
from loadstone.sampling.draw import Answer, Ask, Drawn
from loadstone.sampling.pool import Logits

_Result = TypeVar("_Result")


class DeviceModel(Protocol):
    @property
    def device(self) -> Device: ...

    @property
    def takes_tokens_on_device(self) -> bool: ...

    def run(self, step: Step, token_ids: Callable[[Tensor], None] | None = None) -> Tensor | None: ...

    def set_interrupted(self, interrupted: bool) -> None: ...


class DeviceExecutor:
    """An Executor and an Overlap. It works in the calling thread."""

    def __init__(self, model: DeviceModel) -> None:
        self._model, self._sampler, self._process = model, DeviceSampler(model.device), os.getpid()
        self._logits: Tensor | None = None
        self._sampled = Sampled([])

    def lane(self, pages: Sequence[int]) -> Lane:
        return Lane(self, tuple(pages), overlap=self if self._model.takes_tokens_on_device else None)

    def warm_up(self, vocab_size: int) -> None:
        self._model.device.enter()
        self._sampler.warm_up(vocab_size)

    def start(self, step: Step) -> bool:
        self._logits = None  # This pass may need their memory.
        self._logits = self._on_device(partial(self._run, step))
        return self._logits is not None

    def sample(self, asks: Sequence[Ask | None]) -> Callable[[], list[Answer]]:
        logits, self._logits = self._logits, None
        self._sampled = self._on_device(partial(self._sampler.start, logits, asks))
        return self._sampled.answers

    def submit(self, step: Step, asks: Sequence[Ask]) -> Future[list[Answer] | None]:
        future: Future[list[Answer] | None] = Future()
        future.set_result(self.sample(asks)() if self.start(step) else None)
        return future

    def logits(self, step: Step) -> Logits | None:
        logits = self._on_device(partial(self._model.run, step))
        return None if logits is None else self._on_device(lambda: logits.contiguous().cpu().numpy())

    def set_interrupted(self, interrupted: bool) -> None:
        self._model.set_interrupted(interrupted)

    def pull(self, source: Executor, pages: PagePairs) -> Future[None]:
        raise TypeError("one process has one lane, and nothing to pull from")

    def _run(self, step: Step) -> Tensor | None:
        if all(piece.token_ids[0] >= 0 for piece in step.pieces):
            return self._model.run(step)
        if (tokens := self._sampled.tokens()) is None:
            return self._model.run(_filled_in(step, self._sampled.answers()))
        return self._model.run(step, partial(_fill_in, tokens))

    def _on_device(self, work: Callable[[], _Result]) -> _Result:
        device = self._model.device
        if device.place.type != "cpu" and os.getpid() != self._process:
            raise Unavailable(
                f"This process was forked from the one that loaded the model, and so cannot use {device.name}. "
                'Load the model after the fork, or start processes with multiprocessing\'s "spawn" method.'
            )
        device.enter()  # Each burst of work has a new thread.
        try:
            return work()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
        raise OutOfMemory(f"Memory ran out on {device.name}.")  # Only here, as the first error holds the tensors.


def _fill_in(tokens: Tensor, token_ids: Tensor) -> None:
    """A failed row's sequence ends, so any token will do for it."""
    drawn = tokens.index_select(0, (~token_ids).clamp_(min=0)).clamp_(min=0)
    torch.where(token_ids < 0, drawn, token_ids, out=token_ids)


def _filled_in(step: Step, answers: list[Answer]) -> Step:
    tokens = [answer.token_id if isinstance(answer, Drawn) else 0 for answer in answers]
    pieces = (it if (first := it.token_ids[0]) >= 0 else replace(it, token_ids=(tokens[~first],)) for it in step.pieces)
    return Step(tuple(pieces), step.encodings)
