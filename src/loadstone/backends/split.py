"""A model whose first layers run on the native back end, and the others on a torch device."""

from typing import TYPE_CHECKING

from loadstone.backends.native import NativeModel
from loadstone.backends.states import LOGITS
from loadstone.model.adapters import Changes
from loadstone.model.cutting import Part
from loadstone.model.step import Step
from loadstone.progress import Progress, no_progress

if TYPE_CHECKING:
    import torch

    from loadstone.backends.torch.graphs import Feed
    from loadstone.backends.torch.model import TorchModel


class SplitModel:
    """The head stays on the device, so hidden states cross once in a step, and logits never do."""

    takes_tokens_on_device = False

    def __init__(self, front: NativeModel, back: "TorchModel", parts: tuple[Part, Part]) -> None:
        self.device, self._front, self._back, self._parts = back.device, front, back, parts

    def run(self, step: Step, token_ids: "Feed | None" = None) -> "torch.Tensor | None":
        assert token_ids is None, "the embedding is on the host"
        states = self._front.run_stage(step, {})
        results = None if states is None else self._back.run_stage(step, states)
        return None if results is None else results[LOGITS]

    def add_adapter(self, number: int, changes: Changes, progress: Progress = no_progress) -> None:
        front, back = (part.adapted(changes) for part in self._parts)
        self._front.add_adapter(number, front, progress)
        try:
            self._back.add_adapter(number, back, progress)
        except BaseException:
            self._front.drop_adapter(number)
            raise

    def drop_adapter(self, number: int) -> None:
        self._front.drop_adapter(number)
        self._back.drop_adapter(number)

    def set_interrupted(self, interrupted: bool) -> None:
        self._front.set_interrupted(interrupted)
        self._back.set_interrupted(interrupted)
