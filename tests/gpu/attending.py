"""Sequences whose pages are scattered through a poisoned cache, and attention over them in float64."""

from dataclasses import dataclass, field

import numpy as np
import torch

from loadstone.backends.torch.cache import Pages
from loadstone.backends.torch.reach import LONGEST_LONE_PIECE, Reach, Run
from loadstone.model.regions import Region
from loadstone.model.spec import CacheGroup, CacheSlot
from loadstone.model.stage import StageSpec
from loadstone.model.step import NO_PAGE, first_page_seen, pages_for


def poisoned_pages(groups, count, place, regions=None):
    whole = tuple(Region(index, range(each.layers), range(each.kv_heads)) for index, each in enumerate(groups))
    pages = Pages(StageSpec(None, None, None, tuple(groups), regions or whole, 0, 0), [count] * len(groups), place)
    for index, group in enumerate(groups):
        for layer in range(group.layers):
            slot = CacheSlot(index, layer)
            for part in [pages.states(slot).floats] if group.recurrence else pages.layer(slot).parts:
                if part is not None:
                    part.view(torch.uint8).fill_(255)  # NaN, in floats of any width.
    return pages


def reach_of(pieces, place, longest=None):
    """A piece is its first position, its count, its page table, and the encoder's length or None."""
    positions, ends, table_starts, pages, lone_rows, runs = [], [], [], [], [], []
    lone_pieces, first_rows = [], []
    for start, count, table, encoded in pieces:
        first_rows += [len(positions)] * count
        if count <= LONGEST_LONE_PIECE:
            lone_pieces.append((len(positions), count))
            lone_rows += range(len(positions), len(positions) + count)
        else:
            runs.append(Run(len(positions), count, start, encoded or start + count, len(pages)))
        positions += range(start, start + count)
        ends += [encoded or position + 1 for position in range(start, start + count)]
        table_starts += [len(pages)] * count
        pages += table
    longest = longest or max((ends[row] for row in lone_rows), default=0)
    *by_row, run_rows, lone_pieces, first_rows = (
        torch.tensor(each, dtype=torch.int32, device=place)
        for each in (
            positions,
            ends,
            table_starts,
            pages,
            lone_rows,
            [run[:2] for run in runs],
            lone_pieces,
            first_rows,
        )
    )
    return Reach(*by_row, longest, tuple(runs), run_rows.view(-1, 2), lone_pieces.view(-1, 2), first_rows)


def as_columns(x, place):
    """Some columns of a wider tensor, whose others are NaN."""
    x = torch.tensor(x, dtype=torch.float32).flatten(1)
    return torch.nn.functional.pad(x, (16, 16), value=torch.nan).to(place)[:, 16:-16]


@dataclass
class Sequence:
    """Its arrays are by position and head."""

    queries: np.ndarray
    keys: np.ndarray
    values: np.ndarray
    table: list


@dataclass
class Scene:
    heads: int
    group: CacheGroup
    scale: float = 0.2
    soft_cap: float | None = None
    biases: np.ndarray | None = None
    sinks: np.ndarray | None = None
    sequences: list = field(default_factory=list)

    def draw(self, rng, *lengths):
        spare = iter(rng.permutation(sum(map(pages_for, lengths))).tolist())
        for length in lengths:
            shapes = [(length, heads, self.group.head_size) for heads in (self.heads, *[self.group.kv_heads] * 2)]
            arrays = [rng.normal(0, 1, shape).astype(np.float32) for shape in shapes]
            self.sequences.append(Sequence(*arrays, [next(spare) for _ in range(pages_for(length))]))
        return self

    def new_cache(self, place):
        """NO_PAGE and the page after the last lead into other layers, which stay NaN."""
        group = CacheGroup(**vars(self.group) | {"layers": 3})
        return poisoned_pages([group], sum(len(each.table) for each in self.sequences), place).layer(CacheSlot(0, 1))

    def remember(self, kernels, cache, spans):
        """A span is a sequence's number, and a range of its positions."""
        keys, values = (self._rows(name, spans, cache.keys.device) for name in ("keys", "values"))
        kernels.remember(keys, values, cache, self._reach(spans, cache.keys.device))

    def attend(self, kernels, cache, spans, dtype, longest=None):
        place = cache.keys.device
        terms = self.biases, self.sinks
        biases, sinks = (None if it is None else torch.tensor(it, dtype=torch.float32, device=place) for it in terms)
        scoring = self.scale, self.group.window, self.soft_cap, biases
        reach = self._reach(spans, place, longest)
        out = kernels.attend(self._rows("queries", spans, place), cache, reach, *scoring, dtype, sinks)
        assert out.dtype == (torch.bfloat16 if dtype == torch.bfloat16 else torch.float32)
        return out.float().cpu().numpy()

    def expected(self, spans, as_stored):
        return np.concatenate([self._expected(self.sequences[number], span, as_stored) for number, span in spans])

    def _expected(self, sequence, span, as_stored):
        sharers, length = self.heads // self.group.kv_heads, len(sequence.keys)
        keys = np.repeat(as_stored(sequence.keys, True), sharers, 1)
        values = np.repeat(as_stored(sequence.values, False), sharers, 1)
        scores = self.scale * sequence.queries[span].astype(np.float64).swapaxes(0, 1) @ keys.transpose(1, 2, 0)
        if self.soft_cap:
            scores = self.soft_cap * np.tanh(scores / self.soft_cap)
        distances = np.arange(length) - np.array(span)[:, None]
        if self.biases is not None:
            furthest = self.biases.shape[1] // 2
            scores += self.biases[:, distances.clip(-furthest, furthest) + furthest]
        if not self.group.of_encoder:
            scores[:, (distances > 0) | (distances <= -(self.group.window or length))] = -np.inf
        if self.sinks is not None:
            scores = np.concatenate([scores, np.tile(self.sinks[:, None, None], (1, len(span), 1))], 2)
            values = np.concatenate([values, np.zeros_like(values[:1])])
        weights = np.exp(scores - scores.max(2, keepdims=True))
        mixed = weights / weights.sum(2, keepdims=True) @ values.swapaxes(0, 1)
        return mixed.swapaxes(0, 1).reshape(len(span), -1)

    def _rows(self, name, spans, place):
        return as_columns(np.concatenate([getattr(self.sequences[n], name)[span] for n, span in spans]), place)

    def _reach(self, spans, place, longest=None):
        pieces = []
        for number, span in spans:
            sequence, behind = self.sequences[number], first_page_seen(span.start, self.group.window)
            encoded = len(sequence.keys) if self.group.of_encoder else None
            table = [NO_PAGE] * behind + sequence.table[behind : pages_for(encoded or span.stop)]
            pieces.append((span.start, len(span), table, encoded))
        return reach_of(pieces, place, longest)
