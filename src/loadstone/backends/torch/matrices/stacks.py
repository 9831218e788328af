"""A layer's experts, stacked so that a kernel can find one by its number."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from loadstone.backends.torch.kernels import Flavour
from loadstone.backends.torch.matrices.loading import joinable, load_rows
from loadstone.backends.torch.matrices.matrix import Matrix
from loadstone.checkpoint import Tensor

FEW_TOKENS = 4
"""For these, plain torch gathers each token's experts. For more it asks the device which were chosen."""


@dataclass(frozen=True, eq=False)
class Bank:
    """One matrix of each of some experts, all in one encoding."""

    matrix: Matrix
    experts: tuple[int, ...]
    places: torch.Tensor
    """For each of the stack's experts, its place in `experts`, or -1."""
    outputs: slice
    """The columns of the result that an expert's rows give."""

    @property
    def rows(self) -> int:
        """Of each expert."""
        return self.matrix.rows // len(self.experts)


@dataclass(frozen=True, eq=False)
class ExpertStack:
    count: int
    inner: int
    width: int
    rising: tuple[Bank, ...]
    """Between them they give each expert's gate, then its up."""
    falling: tuple[Bank, ...]
    rising_biases: torch.Tensor | None = None
    falling_biases: torch.Tensor | None = None
    """A row for each expert."""
    scales: torch.Tensor | None = None
    """Of each expert's result, numbered as the router's scores are."""

    @property
    def dtype(self) -> torch.dtype:
        return self.falling[0].matrix.dtype

    def can_be_captured(self, flavour: Flavour, tokens: int) -> bool:
        return flavour == "triton" or tokens <= FEW_TOKENS


def load_experts(
    gates: Sequence[Tensor], ups: Sequence[Tensor], downs: Sequence[Tensor], place: torch.device, dtype: torch.dtype
) -> ExpertStack:
    inner, width = ups[0].rows, downs[0].rows
    if {each.shape for each in (*gates, *ups)} != {ups[0].shape} or {each.shape for each in downs} != {(width, inner)}:
        raise ValueError(f"{ups[0].name} and the other experts of its layer differ in shape")
    pairs = list(zip(gates, ups, strict=True))
    if all(map(joinable, pairs)):
        rising = _banks(pairs, 0, place, dtype)
    else:
        rising = _banks(list(zip(gates)), 0, place, dtype) + _banks(list(zip(ups)), inner, place, dtype)
    return ExpertStack(len(ups), inner, width, rising, _banks(list(zip(downs)), 0, place, dtype))


def _banks(
    experts: Sequence[Sequence[Tensor]], first_output: int, place: torch.device, dtype: torch.dtype
) -> tuple[Bank, ...]:
    by_encoding = defaultdict(list)
    for number, tensors in enumerate(experts):
        by_encoding[tensors[0].encoding].append(number)
    outputs, banks = slice(first_output, first_output + sum(tensor.rows for tensor in experts[0])), []
    for members in by_encoding.values():
        places = np.full(len(experts), -1, np.int32)
        places[members] = range(len(members))
        orders = _orders([experts[number][0] for number in members], place)
        matrix = load_rows([tensor for number in members for tensor in experts[number]], orders, place, dtype)
        banks.append(Bank(matrix, tuple(members), torch.tensor(places, device=place), outputs))
    return tuple(banks)


def _orders(tensors: Sequence[Tensor], place: torch.device) -> torch.Tensor | None:
    orders = [tensor.column_order() for tensor in tensors]
    if all(order is None for order in orders):
        return None
    in_order = np.arange(tensors[0].shape[-1], dtype=np.int32)
    return torch.tensor(np.stack([in_order if order is None else order for order in orders]), device=place)
