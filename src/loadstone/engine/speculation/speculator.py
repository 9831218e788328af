"""Adds guesses to the steps that the scheduler has made, where they are likely to pay."""

import time
from typing import TYPE_CHECKING

from loadstone.cluster.lanes import OutOfMemory, Role
from loadstone.engine.dispatcher import Run
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculation.guess import Guess
from loadstone.engine.speculation.lookup import Lookup
from loadstone.engine.speculation.prices import Prices
from loadstone.engine.speculation.settings import Speculation

if TYPE_CHECKING:
    from loadstone.engine.speculation.drafting import Drafting

_LOOKUP_FIRST = 0.6
"""With this chance, a guess that is free beats one from the draft model."""


class Speculator:
    """Times decide how much is guessed. They cannot change a token, since every one is drawn as it would be anyway."""

    def __init__(self, settings: Speculation, drafting: "Drafting | None" = None) -> None:
        self.settings, self._drafting = settings, drafting
        self._prices: dict[tuple[Role, int], Prices] = {}
        self._lookups: dict[Sequence, Lookup] = {}
        self._timed: dict[Run, tuple[Prices, float, float]] = {}
        """For open steps that only decode: when each began, were drafting free, and the seconds of its rounds."""
        self._answered = 0.0
        self.wants_tokens = False
        """Whether it would guess after the latest step, so that the next should not start ahead of its tokens."""

    def extend(self, run: Run, scheduler: Scheduler) -> None:
        """Guesses get only what the step has left over, and so never delay a prompt or push a sequence out.

        A step that runs ahead gets none. It comes here once it is settled, to be timed and to decide about the next.
        """
        batch, began, self.wants_tokens = run.batch, time.perf_counter(), False
        work = zip(batch.sequences, batch.pieces, strict=True)
        decoding = [each for each, piece in work if piece.start == each.length - 1 >= each.prompt_length]
        count, spare, limit = len(decoding), batch.spare, self.settings.disable_by_batch_size
        if not (count and spare) or run.lane.role == "prefill" or (limit and len(scheduler.running) >= limit):
            return
        if not (prices := self._prices.get(load := (run.lane.role, count.bit_length()))):
            prices = self._prices[load] = Prices(count)
        if run.lane.overlap:
            prices.pause.add(began - self._answered)
            chances = [self._lookup(sequence).chance for sequence in decoding]
            most = self.settings.num_speculative_tokens
            self.wants_tokens = self._drafting is not None or prices.is_worth_a_pause(chances, most)
            if batch.is_ahead or not self.wants_tokens:
                if count == len(batch.pieces):
                    self._timed[run] = prices, self._answered if batch.is_ahead else began, 0.0
                return

        guesses, for_the_draft, bar, draft_seconds = [], [], prices.bar, 0.0
        for sequence in decoding:
            lookup = self._lookup(sequence)
            if not (lookup.chance > bar or self._drafting):
                continue
            if room := min(self.settings.num_speculative_tokens, spare, scheduler.most_guesses(sequence)):
                guesses.append(guess := Guess(sequence, room))
                if lookup.chance <= max(bar, _LOOKUP_FIRST):
                    for_the_draft.append(guess)
        if self._drafting and for_the_draft:
            before = time.perf_counter()
            try:
                draft_seconds = self._drafting.guess(for_the_draft[:spare], prices, count)
            except OutOfMemory:  # The step can do without its guesses.
                self._drafting.forget_all()
            began += time.perf_counter() - before
        for guess in guesses:
            if not guess.tokens:
                guess.add_all(self._lookups[guess.sequence].guesses(bar))
        if guesses:
            scheduler.include_guesses([guess for guess in guesses if guess.tokens], batch)
        if count == len(batch.pieces):
            self._timed[run] = prices, began, draft_seconds

    def learn(self, run: Run, answered: float) -> None:
        """Once the tokens that came at that time have been appended."""
        self._answered = answered
        if timed := self._timed.pop(run, None):
            batch, (prices, began, drafted) = run.batch, timed
            guessed, kept = (batch.guessed, batch.kept) if batch.guesses else (0, 0)
            prices.note(len(batch.pieces), guessed, kept, answered - began, drafted)
        if self._drafting:
            self._drafting.learn(run.batch.sequences)

    def forget_steps(self) -> None:
        """Those that are open will never be answered."""
        self._timed.clear()

    def forget(self, sequence: Sequence) -> None:
        self._lookups.pop(sequence, None)
        if self._drafting:
            self._drafting.forget(sequence)

    def forget_all(self) -> None:
        self._lookups, self._timed = {}, {}
        if self._drafting:
            self._drafting.forget_all()

    def _lookup(self, sequence: Sequence) -> Lookup:
        if lookup := self._lookups.get(sequence):
            lookup.follow(sequence)
        else:
            lookup = Lookup(sequence, self.settings.prompt_lookup_min, self.settings.prompt_lookup_max)
            self._lookups[sequence] = lookup
        return lookup
