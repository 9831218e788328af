"""A step as the device reads it: a few numbers for each row, in one array that is sent in one copy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
    longest_output: int
    """As `Reach.longest`."""

    def of_outputs(self) -> "Rows":
        rows = self.output_rows
        by_row = (each.index_select(0, rows) for each in (self.token_ids, self.positions, self.is_long))
        token_ids, positions, is_long = by_row
        reaches = tuple(reach.of_rows(rows, self.longest_output) for reach in self.reaches)
        return replace(self, token_ids=token_ids, positions=positions, is_long=is_long, reaches=reaches)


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
        self._longest_of_all = int(ends.max())

    def packed(self, rows: int | None = None) -> tuple[NDArray[np.int32], list[slice]]:
        """With `rows`, every section but the last has a place that depends on nothing else, as a graph needs."""
        padding, counts = (rows or self.tokens) - self.tokens, self._counts

        def padded(values: NDArray[np.int32], filler: int) -> NDArray[np.int32]:
            return np.concatenate((values, np.full(padding, filler, np.int32))) if padding else values

        pieces, spare_rows = np.stack((self._firsts, counts), 1), np.arange(self.tokens, self.tokens + padding)
        lone = np.concatenate(
            (pieces[counts <= LONGEST_LONE_PIECE], np.stack((spare_rows, np.ones_like(spare_rows)), 1))
        )
        sections: list[NDArray[np.integer]] = [
            padded(self._token_ids, 0),
            padded(self._positions, 0),
            padded(self._is_long.repeat(counts), 0),
            np.resize(self._outputs, rows) if rows else self._outputs,
            padded(self._positions + 1, 1),
            padded(self._encoded.repeat(counts), 1),
            np.flatnonzero(padded((counts <= LONGEST_LONE_PIECE).repeat(counts), True)),
            pieces[self._runs].ravel(),
            np.concatenate((lone.ravel(), np.zeros(2 * (rows - len(lone)) if rows else 0, np.int32))),
            np.concatenate((self._firsts.repeat(counts), spare_rows)),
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
        token_ids, positions, is_long, outputs, ends, encoded, lone, *others = (flat[at] for at in places[:-1])
        runs, lone_pieces, first_rows, *tables = others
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
                lone_pieces=lone_pieces.view(-1, 2),
                first_rows=first_rows,
            )
            for index, group in enumerate(self._bounds.groups)
        )
        return Rows(token_ids, positions, is_long, outputs, tuple(reaches), max(longest, self._longest_of_all))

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
