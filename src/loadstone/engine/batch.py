"""The work of one step, as the engine keeps track of it."""

from dataclasses import dataclass, field
from itertools import accumulate

from loadstone.engine.sequence import Sequence
from loadstone.engine.speculation.guess import Guess
from loadstone.model.step import Piece, Step
from loadstone.sampling.draw import Ask


@dataclass(slots=True)
class Batch:
    """A step's pieces, whose they are, and what is asked of each row of logits."""

    tokens_left: int
    outputs_left: int
    sequences_left: int
    sequences: list[Sequence] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    encodings: list[Piece] = field(default_factory=list)
    asks: list[Ask] = field(default_factory=list)
    filling: set[bytes] = field(default_factory=set)
    """The keys of the pages that this step completes."""
    guesses: dict[Sequence, tuple[Guess, Piece]] = field(default_factory=dict)
    """Each with the longer piece that runs in place of the sequence's own. Only the shorter counts as computed."""
    is_ahead: bool = False
    """Whether it was made before the step ahead of it was answered. Then it has no guesses, and must be settled."""

    @property
    def step(self) -> Step:
        pieces, guesses = self.pieces, self.guesses
        if guesses:
            work = zip(self.sequences, pieces, strict=True)
            pieces = [guesses[sequence][1] if sequence in guesses else piece for sequence, piece in work]
        return Step(tuple(pieces), tuple(self.encodings))

    @property
    def tokens(self) -> int:
        return sum(len(piece.token_ids) for piece in self.pieces) + self.guessed

    @property
    def spare(self) -> int:
        """How many guessed tokens there is room for."""
        return min(self.tokens_left, self.outputs_left)

    @property
    def guessed(self) -> int:
        return sum(len(guess.tokens) for guess, _ in self.guesses.values())

    @property
    def kept(self) -> int:
        return sum(guess.kept for guess, _ in self.guesses.values())

    @property
    def full(self) -> bool:
        return not (self.tokens_left and self.outputs_left and self.sequences_left)

    def last_rows(self) -> dict[Sequence, int]:
        """Of a step without guesses: which of its answers is each sequence's last."""
        ends = accumulate(piece.outputs for piece in self.pieces)
        return {sequence: end - 1 for sequence, end in zip(self.sequences, ends, strict=True)}

    def settle(self) -> list[Ask | None]:
        """Once the step ahead is answered: drop those that ended there, and say what is asked of each row of logits.

        So no sampler, grammar or page key ever meets a placeholder, and nothing that follows an end is published.
        """
        work, asks = list(zip(self.sequences, self.pieces, strict=True)), list[Ask | None]()
        self.sequences, self.pieces = [], []
        for sequence, piece in work:
            end = piece.start + len(piece.token_ids)
            if sequence.page_tables and end <= sequence.length:
                self.sequences.append(sequence)
                self.pieces.append(piece)
                asks += map(sequence.ask_at, range(end - piece.outputs, end))
            else:
                asks += [None] * piece.outputs
        return asks
