"""Answers what is asked of logits that lie on a device."""

from collections.abc import Sequence

from torch import Tensor

from loadstone.backends.torch.device import Device
from loadstone.sampling.draw import Answer, Ask
from loadstone.sampling.guesses import answers_in_turn


class DeviceSampler:
    def __init__(self, device: Device) -> None:
        self._device = device

    def answers(self, logits: Tensor, asks: Sequence[Ask]) -> list[Answer]:
        return answers_in_turn(logits.contiguous().cpu().numpy(), asks)
