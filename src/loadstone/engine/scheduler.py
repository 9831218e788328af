"""Decides what each step computes. First come, first served; prompts and decoding share one token budget."""

import math
import time
from collections import OrderedDict

from loadstone.engine.batch import Batch
from loadstone.engine.cache import Cache
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculation.guess import Guess
from loadstone.model.step import PAGE_TOKENS, Piece, StepLimits

Queue = OrderedDict[Sequence, None]

_STEPS_BEFORE_GROWING = 32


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
        self.cache, self.max_sequences = cache, max_sequences
        self.waiting: Queue = OrderedDict()
        self.running: list[Sequence] = []  # Oldest first.
        self.preemptions = 0
        self._limits, self._depth, self._admits = limits, 1, True
        self._start_token, self._long_after = start_token, long_after
        self._most_tokens, self._steps_until_growth = limits.tokens, 0  # These change only for lack of memory.

    def join(self, waiting: Queue, depth: int, admits: bool) -> None:
        """Share a queue with other lanes, and fill `depth` steps at a time. One that `admits` none only decodes."""
        self.waiting, self._depth, self._admits = waiting, depth, admits

    def add(self, sequence: Sequence) -> None:
        if self._start_token is not None and not len(sequence.encoder_tokens):
            sequence.give_prompt_to_encoder(self._start_token)
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        """Forget a finished or cancelled sequence. Doing so twice is harmless."""
        self.waiting.pop(sequence, None)
        if sequence.page_tables and sequence in self.running:
            self.running.remove(sequence)
            self.cache.release(sequence)

    def give_out(self, sequence: Sequence) -> bool:
        """Let go of a sequence, though not of its pages, if it has only decoding left to do."""
        decodes = sequence.computed == sequence.length - 1 >= sequence.prompt_length and not sequence.unanswered
        if leaves := decodes and sequence.is_long == self._is_long(sequence) and sequence in self.running:
            self.running.remove(sequence)
        return leaves

    def take_in(self, sequence: Sequence) -> None:
        """Go on with a sequence whose state has been copied into this cache."""
        self.cache.publish(sequence)
        self.running.append(sequence)

    def schedule(self, ahead_of: Batch | None = None) -> Batch:
        """The next step. It is empty if every sequence waits for a token, or for room.

        Ahead of an open step, placeholders stand for that one's tokens. Such a step is empty unless all can go on,
        since those left out would fall into steps of their own.
        """
        if self._steps_until_growth:
            self._grow_back()
        if self._long_after is not None:
            self._restart_those_grown_long()
        at_once = min(len(self.running) + self._admits * len(self.waiting), self.max_sequences)
        share = -(-at_once // self._depth)  # Each stage of a pipeline should have as many to work on.
        batch, preemptions, rows = Batch(self._most_tokens, self._limits.outputs, share), self.preemptions, None
        if ahead_of:
            batch.is_ahead, rows = True, ahead_of.last_rows()
            if not all(map(self._can_run_ahead, self.running)):
                return batch
        for sequence in self.running:  # Preemption shortens this list, but only behind the current sequence.
            if sequence.next_output == sequence.length:
                if rows and not (batch.full or sequence.awaits_its_last):
                    self._include_placeholder(sequence, rows[sequence], batch)
                continue
            if batch.full or (batch.encodings and not self._encoder_has_room(sequence, batch)):
                break
            if sequence.length > sequence.paged:
                if batch.pieces and self.cache.has_no_spare_state and not self.cache.grow(sequence):
                    continue  # Another has the spare page, and gives one back after its step.
                if not self._make_room(sequence):
                    break
            self._include(sequence, batch)
        if self._admits and (self.preemptions == preemptions or not batch.pieces):
            while self.waiting and len(self.running) < self.max_sequences and not batch.full and self._admit(batch):
                self._include(self.running[-1], batch)
        return batch

    def shrink(self, failed: Batch) -> None:
        """There was no memory for that step. For a while they are half as large, without the youngest sequences."""
        self._most_tokens, self._steps_until_growth = max(1, failed.tokens // 2), _STEPS_BEFORE_GROWING
        while len(self.running) > self._most_tokens:
            self._preempt_youngest()

    def advance(self, sequence: Sequence, piece: Piece) -> None:
        """Note that a piece will have been computed before any later step."""
        self.cache.advance(sequence, len(piece.token_ids))
        sequence.next_output += piece.outputs

    def most_guesses(self, sequence: Sequence) -> int:
        """None may lie at the answer's end, or where the rotary frequencies would change."""
        end = sequence.prompt_length + sequence.request.max_tokens - 1
        if self._long_after is not None and not sequence.is_long:
            end = min(end, self._long_after)
        return end - sequence.length

    def include_guesses(self, guesses: list[Guess], batch: Batch) -> None:
        """For sequences that decode in this batch. If there are too many, the longest are cut."""
        for served, guess in enumerate(sorted(guesses, key=lambda guess: len(guess.tokens))):
            sequence, tokens = guess.sequence, guess.tokens
            del tokens[math.ceil(batch.spare / (len(guesses) - served)) :]
            if not self.cache.reserve(sequence, sequence.length + len(tokens), spare=len(self.running) - 1):
                del tokens[-sequence.length % PAGE_TOKENS :]
            if tokens:
                both = (int(sequence.tokens[-1]), *tokens)
                batch.guesses[sequence] = guess, self.piece(sequence, both, sequence.length - 1, len(both))
                batch.tokens_left -= len(tokens)
                batch.outputs_left -= len(tokens)
        row = len(batch.asks)
        for sequence, piece in zip(reversed(batch.sequences), reversed(batch.pieces), strict=True):
            if sequence in batch.guesses:
                batch.asks[row:row] = batch.guesses[sequence][0].draws()
            row -= piece.outputs

    def keep_guess(self, sequence: Sequence) -> None:
        """Its newest token was guessed, and so is computed. Only now may that page be published or a window move."""
        sequence.next_output += 1
        if sequence.page_tables:  # Or it was preempted in the middle of the step.
            self.cache.advance(sequence, 1)

    def piece(self, sequence: Sequence, tokens: tuple[int, ...], start: int, outputs: int) -> Piece:
        tables, encoded = self.cache.tables_up_to(sequence, start + len(tokens)), len(sequence.encoder_tokens)
        return Piece(tokens, start, tables, outputs, encoded, sequence.is_long, sequence.request.adapter)

    def _grow_back(self) -> None:
        self._steps_until_growth -= 1
        if not self.running:  # Those that ran short have gone, and the next may come much later.
            self._most_tokens, self._steps_until_growth = self._limits.tokens, 0
        elif not self._steps_until_growth and self._most_tokens < self._limits.tokens:
            self._most_tokens = min(2 * self._most_tokens, self._limits.tokens)
            self._steps_until_growth = _STEPS_BEFORE_GROWING

    def _can_run_ahead(self, sequence: Sequence) -> bool:
        """Not at the cost of a preemption, since the open step may end some sequences and so free their pages."""
        length = sequence.length
        if sequence.next_output < length:
            return self.cache.grow(sequence)
        if sequence.awaits_its_last:
            return True
        return length != self._long_after and (length < sequence.paged or self.cache.reserve(sequence, length + 1))

    def _is_long(self, sequence: Sequence) -> bool:
        return self._long_after is not None and sequence.length > self._long_after

    def _restart_those_grown_long(self) -> None:
        """Their rotary frequencies change for every position, so nothing that they have computed holds."""
        for sequence in [each for each in reversed(self.running) if each.is_long != self._is_long(each)]:
            self.running.remove(sequence)
            self._send_back(sequence)

    def _send_back(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _encoder_has_room(self, sequence: Sequence, batch: Batch) -> bool:
        """A prompt is encoded whole, so one that is longer than a step's budget gets the encoder to itself."""
        if not batch.encodings or (sequence.page_tables and not sequence.awaits_encoder):
            return True
        return sum(piece.encoded for piece in batch.encodings) + len(sequence.encoder_tokens) <= self._most_tokens

    def _make_room(self, sequence: Sequence) -> bool:
        """Preempt the youngest until this one can grow. They are computed again later, with the same results."""
        while not self.cache.grow(sequence):
            if self._preempt_youngest() is sequence:
                return False
        return True

    def _preempt_youngest(self) -> Sequence:
        self._send_back(youngest := self.running.pop())
        self.preemptions += 1
        return youngest

    def _admit(self, batch: Batch) -> bool:
        sequence = next(iter(self.waiting))
        if sequence.unanswered:  # It was preempted in the middle of a step.
            return False
        if sequence.is_long != self._is_long(sequence):
            sequence.is_long, sequence.page_keys = True, []
        reused = self.cache.reusable_pages(sequence)
        wanted = self.cache.encoder_keys(sequence) or self.cache.keys(
            sequence, reused * PAGE_TOKENS, sequence.next_output
        )
        if next(iter(wanted), None) in batch.filling:
            return False  # One step's wait saves computing a shared prefix or prompt twice.
        if not (self._encoder_has_room(sequence, batch) and self.cache.admit(sequence, reused, not self.running)):
            return False
        if sequence.cached_prompt_tokens is None:
            encoded = 0 if sequence.awaits_encoder else len(sequence.encoder_tokens)
            sequence.cached_prompt_tokens = sequence.computed + encoded
            sequence.scheduled_time = time.time()
        del self.waiting[sequence]
        self.running.append(sequence)
        return True

    def _include_placeholder(self, sequence: Sequence, row: int, batch: Batch) -> None:
        batch.sequences.append(sequence)
        batch.pieces.append(self.piece(sequence, (~row,), sequence.length, 1))
        batch.tokens_left -= 1
        batch.outputs_left -= 1
        batch.sequences_left -= 1

    def _include(self, sequence: Sequence, batch: Batch) -> None:
        start, end = sequence.computed, sequence.length
        if start == end - 1 == sequence.next_output:  # It decodes, and a batch that is not full has room for that.
            asks = [sequence.ask_at(start)]
        else:
            end = min(end, start + batch.tokens_left, sequence.next_output + batch.outputs_left)
            asks = list(map(sequence.ask_at, range(sequence.next_output, end)))
            self.cache.stop_at(sequence, end)
        piece = self.piece(sequence, sequence.ids(start, end), start, len(asks))
        if sequence.awaits_encoder:
            prompt = tuple(sequence.encoder_tokens.tolist())
            batch.encodings.append(Piece(prompt, 0, piece.page_tables, 0, piece.encoded, adapter=piece.adapter))
            batch.filling.update(self.cache.encoder_keys(sequence))
        batch.sequences.append(sequence)
        batch.pieces.append(piece)
        batch.asks += asks
        if start // PAGE_TOKENS < end // PAGE_TOKENS:
            batch.filling.update(self.cache.keys(sequence, start, end))
        batch.tokens_left -= end - start
        batch.outputs_left -= len(asks)
        batch.sequences_left -= 1
