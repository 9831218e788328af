"""One pass through the model, as the scheduler asks for it. No tensors."""

from dataclasses import dataclass

PAGE_TOKENS = 32
NO_PAGE = -1
"""Stands in a page table for a page that has fallen behind its group's window, or of a state that is not kept."""


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


def first_page_seen(position: int, window: int | None) -> int:
    return max(0, position + 1 - window) // PAGE_TOKENS if window else 0


# Nothing changes a Piece. But each token has its own, and a frozen one takes four times as long to make.
@dataclass(slots=True)
class Piece:
    """Consecutive tokens of one sequence: a chunk of its prompt, or the token that it generated last."""

    token_ids: tuple[int, ...]
    start: int
    """The position of the first token. Everything before it is in the cache."""
    page_tables: tuple[tuple[int, ...], ...]
    """For each cache group, the pages of all positions up to the piece's last, or of all that the encoder read."""
    outputs: int
    """How many of the last tokens need logits."""
    encoded: int = 0
    """How many tokens the encoder reads for this sequence."""
    is_long: bool = False
    """Whether the sequence is longer than `ModelSpec.long_after`."""
    adapter: int = 0
    """The number of the adapter that these tokens go through, or 0 for none."""


@dataclass(frozen=True, slots=True)
class Step:
    pieces: tuple[Piece, ...]
    encodings: tuple[Piece, ...] = ()
    """Whole prompts for the encoder, which reads them before the pieces are computed."""


@dataclass(frozen=True)
class StepLimits:
    """The largest step, which a back end sets memory aside for."""

    tokens: int
    outputs: int
    encoder_tokens: int = 0
