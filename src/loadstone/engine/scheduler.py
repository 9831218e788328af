"""Decides what each step computes. First come, first served; prompts and decoding share one token budget."""

import time
from collections import OrderedDict
from dataclasses import dataclass, field

from loadstone.engine.cache import Cache
from loadstone.engine.sequence import Sequence
from loadstone.model.step import PAGE_TOKENS, Piece, Step, StepLimits
from loadstone.sampling.draw import Ask


@dataclass
class Batch:
    """A step's pieces, whose they are, and what is asked of each row of logits."""

    tokens_left: int
    outputs_left: int
    sequences: list[Sequence] = field(default_factory=list)
    pieces: list[Piece] = field(default_factory=list)
    encodings: list[Piece] = field(default_factory=list)
    asks: list[Ask] = field(default_factory=list)
    filling: set[bytes] = field(default_factory=set)
    """The keys of the pages that this step completes."""

    @property
    def step(self) -> Step:
        return Step(tuple(self.pieces), tuple(self.encodings))

    @property
    def full(self) -> bool:
        return not (self.tokens_left and self.outputs_left)


class Scheduler:
    def __init__(
        self,
        cache: Cache,
        limits: StepLimits,
        max_sequences: int,
        start_token: int | None = None,
        long_after: int | None = None,
    ) -> None:
        """`start_token` is the decoder's, in a model with an encoder. `long_after` is the ModelSpec's."""
        self.cache = cache
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._limits, self._max_sequences = limits, max_sequences
        self._start_token, self._long_after = start_token, long_after

    @property
    def idle(self) -> bool:
        return not (self.waiting or self.running)

    def add(self, sequence: Sequence) -> None:
        if self._start_token is not None:
            sequence.give_prompt_to_encoder(self._start_token)
        sequence.is_long = self._is_long(sequence)
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished or cancelled sequence. Doing so twice is harmless."""
        self.waiting.pop(sequence, None)
        if sequence.page_tables:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def schedule(self) -> Batch:
        """The next step, which is empty only if the scheduler is idle."""
        self._restart_those_grown_long()
        batch, preemptions = Batch(self._limits.tokens, self._limits.outputs), self.preemptions
        for sequence in self.running:  # Preemption shortens this list, but only behind the current sequence.
            if batch.full or not self._encoder_has_room(sequence, batch) or not self._make_room(sequence):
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

    def _is_long(self, sequence: Sequence) -> bool:
        return self._long_after is not None and sequence.length > self._long_after

    def _restart_those_grown_long(self) -> None:
        """Their rotary frequencies change for every position, so nothing that they have computed holds."""
        for sequence in [each for each in reversed(self.running) if each.is_long != self._is_long(each)]:
            self.running.remove(sequence)
            self._send_back(sequence)
            sequence.is_long, sequence.page_keys = True, []

    def _send_back(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _encoder_has_room(self, sequence: Sequence, batch: Batch) -> bool:
        """A prompt is encoded whole, so one that is longer than a step's budget gets the encoder to itself."""
        if not batch.encodings or (sequence.page_tables and not sequence.awaits_encoder):
            return True
        return sum(piece.encoded for piece in batch.encodings) + len(sequence.encoder_tokens) <= self._limits.tokens

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until this one can grow. They are computed again later, with the same results."""
        while not self.cache.grow(sequence):
            youngest = self.running.pop()
            self._send_back(youngest)
            self.preemptions += 1
            if youngest is sequence:
                return False
        return True

    def _admit(self, batch: Batch) -> bool:
        sequence = next(iter(self.waiting))
        reused = self.cache.reusable_pages(sequence)
        wanted = self.cache.encoder_keys(sequence) or self.cache.keys(
            sequence, reused * PAGE_TOKENS, sequence.next_output
        )
        if next(iter(wanted), None) in batch.filling:
            return False  # One step's wait saves computing a shared prefix or prompt twice.
        if not (self._encoder_has_room(sequence, batch) and self.cache.admit(sequence, reused)):
            return False
        if sequence.cached_prompt_tokens is None:
            encoded = 0 if sequence.awaits_encoder else len(sequence.encoder_tokens)
            sequence.cached_prompt_tokens = sequence.computed + encoded
            sequence.scheduled_time = time.time()
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _include(self, sequence: Sequence, batch: Batch) -> None:
        start = sequence.computed
        end = min(sequence.length, start + batch.tokens_left, sequence.next_output + batch.outputs_left)
        asks = [sequence.ask_at(position) for position in range(sequence.next_output, end)]
        tables, encoded = self.cache.tables_up_to(sequence, end), len(sequence.encoder_tokens)
        adapter = sequence.request.adapter
        if sequence.awaits_encoder:
            batch.encodings.append(
                Piece(tuple(sequence.encoder_tokens.tolist()), 0, tables, 0, encoded, adapter=adapter)
            )
            batch.filling.update(self.cache.encoder_keys(sequence))
        tokens = tuple(sequence.tokens[start:end].tolist())
        batch.sequences.append(sequence)
        batch.pieces.append(Piece(tokens, start, tables, len(asks), encoded, sequence.is_long, adapter))
        batch.asks += asks
        batch.filling.update(self.cache.keys(sequence, start, end))
        batch.tokens_left -= end - start
        batch.outputs_left -= len(asks)
