"""Decides what each step computes. First come, first served; prompts and decoding share one token budget."""

from collections import OrderedDict
from dataclasses import dataclass, field

from loadstone.engine.cache import Cache, pages_for
from loadstone.engine.sequence import Sequence
from loadstone.model.step import PAGE_TOKENS, Piece, StepLimits
from loadstone.sampling.draw import Ask


@dataclass
class Batch:
    """A step's pieces, whose they are, and what is asked of each row of logits."""

    tokens_left: int
    outputs_left: int
    sequences: list[Sequence] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    asks: list[Ask] = field(default_factory=list)
    filling: set[bytes] = field(default_factory=set)
    """The keys of the pages that this step completes."""

    @property
    def full(self) -> bool:
        return not (self.tokens_left and self.outputs_left)


class Scheduler:
    def __init__(self, cache: Cache, limits: StepLimits, max_sequences: int) -> None:
        self.cache = cache
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._limits, self._max_sequences = limits, max_sequences

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished or cancelled sequence. Doing so twice is harmless."""
        self.waiting.pop(sequence, None)
        if sequence.page_tables:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def schedule(self) -> Batch:
        """The next step, which is empty only if the scheduler is idle."""
        batch, preemptions = Batch(self._limits.tokens, self._limits.outputs), self.preemptions
        for sequence in self.running:  # Preemption shortens this list, but only behind the current sequence.
            if batch.full or not self._make_room(sequence):
                break
            self._include(sequence, batch)
        if self.preemptions == preemptions:
            while self.waiting and len(self.running) < self._max_sequences and not batch.full and self._admit(batch):
                self._include(self.running[-1], batch)
        return batch

    def advance(self, sequence: Sequence, piece: Piece) -> None:
        """Note that a piece has been computed."""
        self.cache.advance(sequence, len(piece.token_ids))
        sequence.next_output += piece.outputs

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until this one can grow. They are computed again later, with the same results."""
        while not self.cache.grow(sequence):
            youngest = self.running.pop()
            self.cache.release(youngest)
            self.waiting[youngest] = None
            self.waiting.move_to_end(youngest, last=False)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, batch: Batch) -> bool:
        sequence = next(iter(self.waiting))
        reused = self.cache.reusable_pages(sequence)
        if next(self.cache.keys(sequence, reused * PAGE_TOKENS, sequence.next_output), None) in batch.filling:
            return False  # One step's wait saves computing a shared prefix twice.
        if not self.cache.admit(sequence, reused):
            return False
        if sequence.cached_prompt_tokens is None:
            sequence.cached_prompt_tokens = sequence.computed
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _include(self, sequence: Sequence, batch: Batch) -> None:
        start = sequence.computed
        end = min(sequence.length, start + batch.tokens_left, sequence.next_output + batch.outputs_left)
        asks = [sequence.ask_at(position) for position in range(sequence.next_output, end)]
        tables = tuple(tuple(table[: pages_for(end)]) for table in sequence.page_tables)
        batch.sequences.append(sequence)
        batch.pieces.append(Piece(tuple(sequence.tokens[start:end].tolist()), start, tables, len(asks)))
        batch.asks += asks
        batch.filling.update(self.cache.keys(sequence, start, end))
        batch.tokens_left -= end - start
        batch.outputs_left -= len(asks)
