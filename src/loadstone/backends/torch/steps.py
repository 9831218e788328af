"""A step as the device reads it: a few numbers for each row, in one array that is sent in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray

from loadstone.backends.native.steps import Bounds, lay_out
from loadstone.backends.torch.reach import LONGEST_LONE_PIECE, Reach, Run
from loadstone.model.step import Piece

_ALIGNMENT = 4  # Triton compiles a kernel anew for a pointer that is not a multiple of 16 bytes.


@dataclass(frozen=True)
class Rows:
    """Tensors are int32, on the device."""

    token_ids: torch.Tensor
    positions: torch.Tensor
    is_long: torch.Tensor
    output_rows: torch.Tensor
    reaches: tuple[Reach, ...]
    """For each cache group."""


class Indices:
    """Checked, and on the host. Each cache group has a spare page after those of `bounds`, for rows that only pad."""

    def __init__(self, pieces: Sequence[Piece], bounds: Bounds, fed: bool = False) -> None:
        arrays = lay_out(pieces, bounds, fed=fed).arrays
        self._token_ids, self._positions, shares, self._pages, self._tables, self._outputs = arrays
        self._firsts, self._counts, self._starts, self._encoded, self._is_long = shares.T
        self._bounds, self._runs = bounds, np.flatnonzero(self._counts > LONGEST_LONE_PIECE)
        self.tokens, self.outputs, self.has_runs = len(self._token_ids), len(self._outputs), bool(len(self._runs))
        self.pages = len(self._pages)
        ends = np.maximum(self._starts + self._counts, self._encoded)
        self.longest = int(ends[self._counts <= LONGEST_LONE_PIECE].max(initial=1))

    def packed(self, rows: int | None = None) -> tuple[NDArray[np.int32], list[slice]]:
        """With `rows`, every section but the last has a place that depends on nothing else, as a graph needs."""
        padding, counts = (rows or self.tokens) - self.tokens, self._counts

        def padded(values: NDArray[np.int32], filler: int) -> NDArray[np.int32]:
            return np.concatenate((values, np.full(padding, filler, np.int32))) if padding else values

        sections: list[NDArray[np.integer]] = [
            padded(self._token_ids, 0),
            padded(self._positions, 0),
            padded(self._is_long.repeat(counts), 0),
            np.resize(self._outputs, rows) if rows else self._outputs,
            padded(self._positions + 1, 1),
            padded(self._encoded.repeat(counts), 1),
            np.flatnonzero(padded((counts <= LONGEST_LONE_PIECE).repeat(counts), True)),
            np.stack((self._firsts, counts), 1)[self._runs].ravel(),
            *(padded(starts.repeat(counts), self.pages + group) for group, starts in enumerate(self._tables.T)),
            np.concatenate((self._pages, self._bounds.pages)),
        ]
        ends = list(accumulate(-(-len(each) // _ALIGNMENT) * _ALIGNMENT for each in sections))
        places = [slice(start, start + len(each)) for start, each in zip([0, *ends], sections, strict=False)]
        flat = np.zeros(ends[-1], np.int32)
        for place, section in zip(places, sections, strict=True):
            flat[place] = section
        return flat, places

    def rows_in(self, flat: torch.Tensor, places: Sequence[slice], longest: int) -> Rows:
        """Views of what `packed` gave, once that is on the device."""
        token_ids, positions, is_long, outputs, ends, encoded, lone, runs, *tables = (flat[at] for at in places[:-1])
        pages, run_rows = flat[places[-1].start :], runs.view(-1, 2)
        reaches = (
            Reach(
                positions=positions,
                ends=encoded if group.of_encoder else ends,
                table_starts=tables[index],
                pages=pages,
                lone_rows=lone,
                longest=longest,
                runs=self._runs_in(index),
                run_rows=run_rows,
            )
            for index, group in enumerate(self._bounds.groups)
        )
        return Rows(token_ids, positions, is_long, outputs, tuple(reaches))

    def _runs_in(self, group: int) -> tuple[Run, ...]:
        ends = self._encoded if self._bounds.groups[group].of_encoder else self._starts + self._counts
        fields = np.stack((self._firsts, self._counts, self._starts, ends, self._tables[:, group]), 1)
        return tuple(Run(*each) for each in fields[self._runs].tolist())


def staged(values: NDArray[np.generic] | torch.Tensor, place: torch.device) -> torch.Tensor:
    """A copy that a GPU can fetch in its own time. torch reuses pinned memory only once it has been read."""
    if isinstance(values, torch.Tensor):
        return values
    copy = torch.tensor(values)
    return copy.pin_memory() if place.type == "cuda" else copy


def sent(values: NDArray[np.generic] | torch.Tensor, place: torch.device) -> torch.Tensor:
    return staged(values, place).to(place, non_blocking=place.type == "cuda")
