"""Which keys each row of a step sees, in one cache group."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

LONGEST_LONE_PIECE = 8
"""Each token of a piece this short attends by itself, so decoding and checking guesses look alike to a graph."""


class Run(NamedTuple):
    """Consecutive rows of one sequence."""

    first_row: int
    count: int  # type: ignore[assignment]
    position: int
    """Of the first row."""
    end: int
    """Of the last row."""
    table_start: int


@dataclass(frozen=True)
class Reach:
    """Tensors are int32, on the device. Every row is either lone or in a run."""

    positions: Tensor
    ends: Tensor
    """Each row sees keys before its end, which is its position + 1, or in an encoder's group that prompt's length."""
    table_starts: Tensor
    """For each row, where its sequence's page table starts in `pages`."""
    pages: Tensor
    """Behind a window they may be NO_PAGE."""
    lone_rows: Tensor
    longest: int
    """No lone row has a later end. A graph is replayed with other values in the tensors, so it may be far too high."""
    runs: tuple[Run, ...]
    """Never in a graph."""
    run_rows: Tensor
    """The first row and count of each run."""
    lone_pieces: Tensor
    """The same of the other pieces. In a graph there are as many as rows, and some may be empty."""
    first_rows: Tensor
    """For each row, the first of its piece."""

    def of_rows(self, rows: Tensor, longest: int) -> "Reach":
        """For attention alone, with each of them lone."""
        own, none = torch.arange(len(rows), dtype=torch.int32, device=rows.device), self.run_rows[:0]
        positions, ends, starts = (
            each.index_select(0, rows) for each in (self.positions, self.ends, self.table_starts)
        )
        return Reach(positions, ends, starts, self.pages, own, longest, (), none, none, own)
