"""One pass through the model, as the scheduler asks for it. No tensors."""

from dataclasses import dataclass

PAGE_TOKENS = 32


@dataclass(frozen=True, slots=True)
class Piece:
    """Consecutive tokens of one sequence: a chunk of its prompt, or the token that it generated last."""

    token_ids: tuple[int, ...]
    start: int
    """The position of the first token. Everything before it is in the cache."""
    page_tables: tuple[tuple[int, ...], ...]
    """For each cache group, the pages of all positions up to the piece's last."""
    outputs: int
    """How many of the last tokens need logits."""


@dataclass(frozen=True, slots=True)
class Step:
    pieces: tuple[Piece, ...]


@dataclass(frozen=True)
class StepLimits:
    """The largest step, which a back end sets memory aside for."""

    tokens: int
    outputs: int
