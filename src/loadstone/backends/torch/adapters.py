"""Adapters on a device, and the rows of a step that go through each."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from loadstone.backends.native.adapters import require_fitting
from loadstone.backends.torch.device import Device
from loadstone.backends.torch.matrices import Matrix, load_matrix
from loadstone.backends.torch.steps import sent
from loadstone.backends.torch.weights import Update
from loadstone.checkpoint import Tensor
from loadstone.model.adapters import Change, Changes, Lookup, Site
from loadstone.model.spec import Norm
from loadstone.model.step import Piece


@dataclass(frozen=True)
class Resident:
    """A `Change` on the device. A norm's new weight is its `scales`."""

    whole: Matrix | None
    update: Update | None
    scales: torch.Tensor | None
    bias: torch.Tensor | None


Adapter = Mapping[Site, Resident]


@dataclass(frozen=True)
class AdaptedRows:
    adapter: Adapter
    tokens: torch.Tensor
    outputs: torch.Tensor
    """The same among the rows that give logits."""


def load_adapter(changes: Changes, device: Device) -> Adapter:
    def vector(tensor: Tensor | None) -> torch.Tensor | None:
        return torch.tensor(tensor.to_float32(), device=device.place) if tensor else None

    def resident(site: Site, change: Change) -> Resident:
        require_fitting(site, change)
        if isinstance(site, Norm):
            return Resident(None, None, vector(change.whole), vector(change.bias))
        up, down, for_table = change.up, change.down, isinstance(site, Lookup)
        return Resident(
            whole=load_matrix([change.whole], device.place, device.dtype) if change.whole else None,
            update=Update.of(up, down, device.place, for_table) if up and down else None,
            scales=vector(change.scales),
            bias=vector(change.bias),
        )

    device.enter()
    return {site: resident(site, change) for site, change in changes.items()}


def rows_by_adapter(pieces: Sequence[Piece], adapters: Mapping[int, Adapter], place: torch.device) -> list[AdaptedRows]:
    numbers = [piece.adapter for piece in pieces]
    if not any(numbers):
        return []
    of_tokens = np.repeat(numbers, [len(piece.token_ids) for piece in pieces])
    of_outputs = np.repeat(numbers, [piece.outputs for piece in pieces])
    return [
        AdaptedRows(
            adapters[number], *(sent(np.flatnonzero(each == number), place) for each in (of_tokens, of_outputs))
        )
        for number in dict.fromkeys(filter(None, numbers))
    ]
