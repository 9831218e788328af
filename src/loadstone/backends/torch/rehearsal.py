"""Steps that no request made, to check kernels, capture graphs and measure memory before the first one comes."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch

from loadstone.backends.torch.cache import LayerCache, Pages
from loadstone.backends.torch.graphs import SIZES, sizes_up_to
from loadstone.backends.torch.recurrent import LayerStates
from loadstone.model.spec import CacheSlot
from loadstone.model.stage import StageSpec
from loadstone.model.step import NO_PAGE, Piece, Step, StepLimits, pages_for

_LONGEST_CONTEXT = 8192  # Attention works on longer ones in parts.
_PROMPT, _ENCODING = 600, 40
_FIRST_LONE_PAGE = pages_for(_PROMPT + 1)
_SPARE_STATE = 2
"""Recurrent pages are large. The prompt has two, and sequences that only begin share the spare one, reading nothing."""


class ScratchPages(Pages):
    """For `of_every_kind`. Nobody wants its results, so all layers share the room of one."""

    def __init__(self, stage: StageSpec, place: torch.device) -> None:
        groups = tuple(replace(group, layers=1) for group in stage.cache_groups)
        self.counts = [_SPARE_STATE + 1 if group.recurrence else _FIRST_LONE_PAGE + SIZES[-1] for group in groups]
        super().__init__(replace(stage, cache_groups=groups), self.counts, place)
        for index, group in enumerate(groups):
            if group.recurrence:
                self.states(CacheSlot(index, 0)).floats.zero_()  # They are compared whole.

    def layer(self, slot: CacheSlot) -> LayerCache:
        return super().layer(replace(slot, layer=0))

    def states(self, slot: CacheSlot) -> LayerStates:
        return super().states(replace(slot, layer=0))


def of_every_kind(stage: StageSpec, limits: StepLimits) -> Iterator[Step]:
    """A prompt, and each size of decoding. They read only what they have written."""
    length = _within_positions(stage, min(limits.tokens, _PROMPT) + 1) - 1
    encoded, pages = min(limits.encoder_tokens, _ENCODING), range(_FIRST_LONE_PAGE)

    def piece(start: int, tokens: int, own: Sequence[int]) -> Piece:
        count = pages_for(start + tokens)
        states = [index % 2 if index >= count - 2 else NO_PAGE for index in range(count)]
        return _piece(stage, start, tokens, own, encoded, pages, states if own is pages else [_SPARE_STATE])

    yield Step((piece(0, length, pages),), (replace(piece(0, encoded, pages), outputs=0),) if encoded else ())
    for size in sizes_up_to(limits.outputs):
        others = (piece(0, 1, [_FIRST_LONE_PAGE + index]) for index in range(min(size, limits.outputs) - 1))
        yield Step((piece(length, 1, pages), *others))


def decoding(stage: StageSpec, sequences: int) -> Step:
    return Step((_in_one_page(stage, 0, 1, 1),) * sequences)


def largest(stage: StageSpec, limits: StepLimits, context: int) -> Step:
    context, lone = _within_positions(stage, min(context, _LONGEST_CONTEXT)), limits.outputs - 1
    encoded = min(limits.encoder_tokens, context)

    def lengths(tokens: int) -> list[int]:
        return [min(context, tokens - start) for start in range(0, tokens, context)]

    first, *chunks = (_in_one_page(stage, context - each, each, encoded) for each in lengths(limits.tokens - lone))
    pieces = (
        first,
        *(replace(each, outputs=0) for each in chunks),
        *[_in_one_page(stage, context - 1, 1, encoded)] * lone,
    )
    encodings = (replace(_in_one_page(stage, 0, each, each), outputs=0) for each in lengths(limits.encoder_tokens))
    return Step(pieces, tuple(encodings))


def _within_positions(stage: StageSpec, length: int) -> int:
    embeddings = (stack.embedding for stack in (stage.encoder, stage.decoder) if stack and stack.embedding)
    return min([length, *(each.positions.shape[0] for each in embeddings if each.positions)])


def _in_one_page(stage: StageSpec, start: int, tokens: int, encoded: int) -> Piece:
    pages = [0] * pages_for(max(start + tokens, encoded))
    return _piece(stage, start, tokens, pages, encoded, pages, pages)


def _piece(
    stage: StageSpec,
    start: int,
    tokens: int,
    pages: Sequence[int],
    encoded: int,
    encoder_pages: Sequence[int],
    states: Sequence[int],
) -> Piece:
    own, of_encoder = tuple(pages[: pages_for(start + tokens)]), tuple(encoder_pages[: pages_for(encoded)])
    of_states, groups = tuple(states[: len(own)]), stage.cache_groups
    tables = tuple(of_encoder if group.of_encoder else of_states if group.recurrence else own for group in groups)
    token_ids = tuple(position % stage.vocab_size for position in range(start, start + tokens))
    return Piece(token_ids, start, tables, 1, encoded if stage.encoder else 0)
