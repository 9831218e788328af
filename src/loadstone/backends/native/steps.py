"""A step as the kernels read it, with every index checked."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise

import numpy as np

from loadstone.model.spec import CacheGroup
from loadstone.model.stage import StageSpec
from loadstone.model.step import NO_PAGE, Piece, StepLimits, first_page_seen, pages_for

_PIECE_FIELDS = 5


class LaidOut:
    """Arrays in one buffer, which steps of the same sizes reuse: numpy is slow after a pass has emptied the caches."""

    def __init__(self, sizes: tuple[int, int, int, int, int]) -> None:
        self.sizes = sizes
        self.tokens, pieces, groups, pages, self.outputs = sizes
        shapes = [(self.tokens,), (self.tokens,), (pieces, _PIECE_FIELDS), (pages,), (pieces, groups), (self.outputs,)]
        ends = list(accumulate(map(math.prod, shapes)))
        memory = bytearray(4 * ends[-1])
        flat, places = np.frombuffer(memory, np.int32), zip(pairwise([0, *ends]), shapes, strict=True)
        self.arrays = [flat[start:end].reshape(shape) for (start, end), shape in places]
        """Token ids, positions, pieces, pages, where each page table starts, and the rows that give outputs."""
        self.fill = partial(struct.Struct(f"{ends[-1]}i").pack_into, memory, 0)


@dataclass(frozen=True)
class Bounds:
    """What one program has memory for."""

    vocabulary: int
    positions: int | None
    groups: Sequence[CacheGroup]
    pages: Sequence[int]
    limits: StepLimits
    of_encoder: bool = False

    @classmethod
    def of(cls, stage: StageSpec, pages: Sequence[int], limits: StepLimits, of_encoder: bool) -> "Bounds":
        stack = stage.encoder if of_encoder else stage.decoder
        table = stack.embedding.positions if stack and stack.embedding else None
        limits = StepLimits(limits.encoder_tokens, 0) if of_encoder else limits
        return cls(stage.vocab_size, table.shape[0] if table else None, stage.cache_groups, pages, limits, of_encoder)


def lay_out(pieces: Sequence[Piece], bounds: Bounds, spare: LaidOut | None = None, fed: bool = False) -> LaidOut:
    """`spare` may be overwritten and returned. If the step will be `fed` tokens, negative ids hold their places."""
    token_ids: list[int] = []
    positions: list[int] = []
    output_rows: list[int] = []
    pages: list[int] = []
    shares: list[int] = []
    table_starts: list[int] = []
    rows, groups = 0, bounds.groups
    for piece in pieces:
        start, count, outputs = piece.start, len(piece.token_ids), piece.outputs
        if not (count and start >= 0 and 0 <= outputs <= count):
            raise ValueError("a piece needs tokens, a position, and no more outputs than tokens")
        if bounds.of_encoder and (start, count) != (0, piece.encoded):
            raise ValueError("the encoder reads whole prompts")
        if len(piece.page_tables) != len(groups):
            raise ValueError("a piece needs a page table for each cache group")
        shares += (rows, count, start, piece.encoded, piece.is_long)
        rows += count
        token_ids += piece.token_ids
        if count == outputs == 1:  # As all are while decoding, when making ranges takes a good part of the time.
            positions.append(start)
            output_rows.append(rows - 1)
        else:
            positions += range(start, start + count)
            output_rows += range(rows - outputs, rows)
        for table in piece.page_tables:
            table_starts.append(len(pages))
            pages += table
    for index, group in enumerate(groups):
        if group.of_encoder or not bounds.of_encoder:
            _check_tables(pieces, index, group, bounds.pages[index])
    if not 0 < rows <= bounds.limits.tokens or len(output_rows) > bounds.limits.outputs:
        raise ValueError(f"a step is empty, or larger than {bounds.limits}")
    if (min(token_ids) < 0 and not fed) or max(token_ids) >= bounds.vocabulary:
        raise ValueError("a token id is outside the vocabulary")
    if bounds.positions and max(positions) >= bounds.positions:
        raise ValueError("a position is outside the model's table of them")
    sizes = rows, len(pieces), len(groups), len(pages), len(output_rows)
    laid_out = spare if spare and spare.sizes == sizes else LaidOut(sizes)
    laid_out.fill(*token_ids, *positions, *shares, *pages, *table_starts, *output_rows)
    return laid_out


def _check_tables(pieces: Sequence[Piece], index: int, group: CacheGroup, capacity: int) -> None:
    seen: list[int] = []
    for piece in pieces:
        table, end = piece.page_tables[index], piece.encoded if group.of_encoder else piece.start + len(piece.token_ids)
        if not table or len(table) != pages_for(end):
            raise ValueError("a page table does not cover its piece")
        if group.recurrence:
            first = first_page_seen(piece.start, group.window)
            seen += (table[-1], *(page for page in table[first:] if page != NO_PAGE))
            seen += [table[first]] if piece.start else []
        else:
            seen += table[first_page_seen(piece.start, group.window) :] if group.window else table
    if seen and (min(seen) < 0 or max(seen) >= capacity):
        raise ValueError("a page is outside the cache")
