"""The scheduler and cache under random loads, with a pretend model that checks what each page holds."""

import random
import zlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import SamplingParams
from loadstone.cluster.lanes import Lane
from loadstone.engine.cache import Cache, most_pages
from loadstone.engine.dispatcher import Dispatcher, Run
from loadstone.engine.pages import PagePool
from loadstone.engine.requests import Prompt, Request
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.engine.speculation.guess import Guess
from loadstone.model.spec import CacheGroup, Recurrence
from loadstone.model.step import NO_PAGE, PAGE_TOKENS, StepLimits
from loadstone.sampling.draw import Draw, Sampler

FULL, ENCODER = CacheGroup(1, 1, 2), CacheGroup(1, 1, 2, of_encoder=True)
STATE = CacheGroup(1, 1, 2, window=2, recurrence=Recurrence(1, 16, 4))
ONE_LANE, PIPELINE, SPLIT = (("both", 1),), (("both", 3),), (("prefill", 1), ("decode", 1))
MANY = (("prefill", 2), ("prefill", 1), ("decode", 2), ("decode", 1))


def window(size):
    return CacheGroup(1, 1, 2, size)


def sequence_of(token_ids, max_tokens=1, scored=False):
    sampler = Sampler(SamplingParams(prompt_logprobs=0 if scored else None), 0, np.array([]))
    return Sequence(Request("0", Prompt(None, token_ids), sampler, max_tokens, frozenset()), 0)


def fingerprints(token_ids, state):
    """For each position, a number that depends on the whole prefix, as keys and values do."""
    return [state := zlib.crc32(bytes([token]), state + 1) for token in token_ids]


class Simulation:
    """Jobs are done as late as they may be, in a random order between lanes, and a move reads its source at the end."""

    def __init__(self, capacities, limits, most=8, caching=True, groups=(FULL,), long_after=None, shape=ONE_LANE):
        self.capacities, self.limits, self.most, self.caching = capacities, limits, most, caching
        self.groups, self.long_after, self.shape, self.random = groups, long_after, shape, random.Random(0)
        self.asked, self.computed, self.encoded, self.copied, self.removed = {}, 0, [], 0, set()
        self.most_guesses, self.runs_ahead = 0, False
        self.form()

    def form(self):
        lanes = tuple(Lane(None, tuple(self.capacities), role, depth) for role, depth in self.shape)
        self.dispatcher, self.jobs = Dispatcher(lanes, self._new_scheduler), []
        self.memory = {lane: [np.full((count, PAGE_TOKENS), -1) for count in self.capacities] for lane in lanes}

    def lose_workers(self):
        sequences = self.dispatcher.abandon()
        self.form()
        for sequence in sequences:
            self.dispatcher.add(sequence)

    def _new_scheduler(self, lane):
        cache = Cache(self.groups, list(map(PagePool, lane.pages)), self.limits.tokens, self.caching)
        return Scheduler(cache, self.limits, self.most, 9 if ENCODER in self.groups else None, self.long_after)

    def remove(self, sequence):
        self.removed.add(sequence)
        self.dispatcher.remove(sequence)

    def step(self):
        while job := self.dispatcher.next_job():
            if isinstance(job, Run):
                self._guess(job)
                self._check(job)
            self.dispatcher.begin(job)
            self.jobs.append(job)
        job = self.random.choice(self.jobs)
        # Only a move may be overtaken.
        job = next(each for each in self.jobs if each is job or (each.lane is job.lane and isinstance(each, Run)))
        self.jobs.remove(job)
        if self.runs_ahead and not job.batch.guesses and (ahead := self.dispatcher.run_ahead_of(job)):
            self._overlap(job, ahead)
            return
        (self._run if isinstance(job, Run) else self._move)(job)
        self.dispatcher.finish(job)

    def _overlap(self, run, ahead):
        """Now and then there is no memory for the second step."""
        owners = [
            it for it, piece in zip(run.batch.sequences, run.batch.pieces, strict=True) for _ in range(piece.outputs)
        ]
        self._run(run)
        self.dispatcher.finish(run)
        batch = ahead.batch
        for index, (sequence, piece) in enumerate(zip(batch.sequences, batch.pieces, strict=True)):
            if (token := piece.token_ids[0]) < 0:
                assert owners[~token] is sequence and sequence not in owners[~token + 1 :]
                batch.pieces[index] = replace(piece, token_ids=(int(sequence.tokens[-1]),))
        batch.asks = [ask for ask in batch.settle() if ask]
        if self.random.random() < 0.02:
            self.dispatcher.scheduler(run.lane).shrink(batch)
        elif batch.pieces:
            self._check(ahead)
            self.dispatcher.begin(ahead)
            self.jobs.append(ahead)

    def _guess(self, run):
        """The token after position p is p % 3, and a tenth of the guesses at it are wrong."""
        scheduler, guesses = self.dispatcher.scheduler(run.lane), []
        for sequence, piece in zip(run.batch.sequences, run.batch.pieces, strict=True):
            if run.lane.role != "prefill" and piece.start == sequence.length - 1 >= sequence.prompt_length:
                guesses.append(guess := Guess(sequence, min(self.most_guesses, scheduler.most_guesses(sequence))))
                guess.add_all((piece.start + n + (self.random.random() < 0.1)) % 3 for n in range(guess.room))
        scheduler.include_guesses(guesses, run.batch)

    def _check(self, run):
        batch = run.batch
        assert 0 < sum(len(piece.token_ids) for piece in batch.step.pieces) <= self.limits.tokens
        assert len(batch.asks) == sum(piece.outputs for piece in batch.step.pieces) <= self.limits.outputs
        assert len(batch.pieces) <= self.most
        assert sum(isinstance(job, Run) and job.lane is run.lane for job in self.jobs) < run.lane.depth
        for sequence, piece in zip(batch.sequences, batch.pieces, strict=True):
            assert piece.is_long == (self.long_after is not None and sequence.length > self.long_after)
            assert run.lane.role != "decode" or (piece.start == sequence.length - 1 and not batch.encodings)

    def _move(self, move):
        for source, target, pairs in zip(self.memory[move.source], self.memory[move.lane], move.pages, strict=True):
            self.copied += len(pairs)
            for old, new in pairs:
                target[new] = source[old]

    def _run(self, run):
        batch, memory = run.batch, self.memory[run.lane]
        work = list(zip(batch.sequences, batch.step.pieces, strict=True))
        lengths = [len(piece.token_ids) for piece in batch.encodings]
        assert len(lengths) <= 1 or sum(lengths) <= self.limits.tokens
        self.encoded += [lengths] if lengths else []
        for piece in batch.encodings:
            at = self.groups.index(ENCODER)
            memory[at][list(piece.page_tables[at])] = zlib.crc32(bytes(piece.token_ids))
        for writing in (True, False):
            for sequence, piece in work:
                self._touch(memory, sequence, piece, writing)
        asks = iter(batch.asks)
        for sequence, piece in work:
            self.computed += len(piece.token_ids)
            end = piece.start + len(piece.token_ids)
            for position, ask in [(position, next(asks)) for position in range(end - piece.outputs, end)]:
                if isinstance(ask, Draw) and ask.guess is not None:
                    if sequence in self.removed or ask.guess != sequence.tokens[position]:
                        break
                    assert ask.history.tolist() == sequence.tokens.tolist()
                    assert piece.is_long == (self.long_after is not None and sequence.length > self.long_after)
                    self.dispatcher.scheduler(run.lane).keep_guess(sequence)
                self.asked.setdefault(sequence, []).append(position)
                if isinstance(ask, Draw) and sequence not in self.removed:
                    sequence.append(position % 3)
            if sequence.length - sequence.prompt_length == sequence.request.max_tokens:
                self.remove(sequence)

    def _touch(self, memories, sequence, piece, writing):
        end = piece.start + len(piece.token_ids)
        tokens = [*sequence.tokens[: piece.start].tolist(), *piece.token_ids]
        assert tokens[: sequence.length] == sequence.tokens[:end].tolist()
        read = zlib.crc32(bytes(sequence.request.prompt.token_ids)) if piece.encoded else 0
        expected = np.array(fingerprints(tokens, read // 2 + piece.is_long))
        for group, memory, table in zip(self.groups, memories, piece.page_tables, strict=True):
            if group.of_encoder:
                assert writing or (len(table) * PAGE_TOKENS >= piece.encoded and (memory[list(table)] == read).all())
                continue
            if group.recurrence:
                self._recur(memory, table, piece.start, expected, writing)
                continue
            first = piece.start if writing else max(0, piece.start + 1 - (group.window or end))
            positions = np.arange(first, end)
            pages, slots = np.array(table)[positions // PAGE_TOKENS], positions % PAGE_TOKENS
            assert NO_PAGE not in pages
            if writing:
                memory[pages, slots] = expected[first:]
            else:
                assert (memory[pages, slots] == expected[first:]).all()

    def _recur(self, memory, table, start, expected, writing):
        """A page is good only from its first slot on. Those between the first and the last need not be kept."""
        positions = np.arange(start if writing else max(0, start - 1) // PAGE_TOKENS * PAGE_TOKENS, len(expected))
        pages = np.array(table)[positions // PAGE_TOKENS]
        assert NO_PAGE not in (table[-1], *pages[positions < start])
        positions, pages = positions[pages != NO_PAGE], pages[pages != NO_PAGE]
        if writing:
            memory[pages, positions % PAGE_TOKENS] = expected[positions]
        else:
            assert (memory[pages, positions % PAGE_TOKENS] == expected[positions]).all()

    def finish(self):
        for _ in range(5000):
            if self.dispatcher.idle:
                return
            self.step()
        raise AssertionError("the scheduler makes no progress")


# Few distinct runs, so that prefixes are often shared.
PROMPTS = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 16, 31, 32, 40])), min_size=1, max_size=3).map(
    lambda runs: [token for token, count in runs for _ in range(count)]
)
EVENTS = st.one_of(
    st.tuples(st.just("add"), PROMPTS, st.integers(1, 40), st.booleans()),
    st.tuples(st.just("add"), PROMPTS, st.just(40), st.just(False)),
    st.tuples(st.just("steps"), st.integers(1, 20)),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
    st.tuples(st.just("loss"), st.integers(1, 5)),
)


@settings(max_examples=600)
@given(
    events=st.lists(EVENTS, min_size=4, max_size=14),
    groups=st.sampled_from(
        [(FULL,), (FULL, FULL), (window(8),), (window(33), FULL), (FULL, window(64)), (FULL, ENCODER)]
    )
    | st.just((STATE, FULL)),
    spare_pages=st.integers(0, 4),
    long_after=st.sampled_from([None, 40, 64]),
    limits=st.builds(StepLimits, st.sampled_from([5, 32, 50, 512]), st.sampled_from([2, 5, 64])),
    most=st.integers(1, 8),
    caching=st.booleans(),
    shape=st.sampled_from([ONE_LANE, PIPELINE, SPLIT, MANY]),
    runs_ahead=st.booleans(),
    most_guesses=st.sampled_from([0, 3, 40]),
)
def test_every_sequence_reads_its_own_prefix_and_finishes(
    events, groups, spare_pages, long_after, limits, most, caching, shape, runs_ahead, most_guesses
):
    capacities = [spare_pages + min(5, most_pages(group, limits.tokens) or 5) for group in groups]
    shape = ONE_LANE if runs_ahead else shape
    simulation = Simulation(capacities, limits, most, caching, groups, long_after, shape)
    simulation.runs_ahead = runs_ahead
    sequences, cancelled, simulation.most_guesses = [], set(), most_guesses
    for kind, *details in events:
        if kind == "add":
            sequences.append(sequence_of(*details))
            simulation.dispatcher.add(sequences[-1])
        elif kind == "cancel" and sequences:
            cancelled.add(chosen := sequences[details[0] % len(sequences)])
            simulation.remove(chosen)
        elif kind in ("steps", "loss"):
            for _ in range(details[0]):
                if not simulation.dispatcher.idle:
                    simulation.step()
            if kind == "loss":
                simulation.lose_workers()
    simulation.finish()

    for sequence in set(sequences) - cancelled:
        first = 0 if sequence.request.params.prompt_logprobs is not None else sequence.prompt_length - 1
        assert simulation.asked[sequence] == list(
            range(first, sequence.prompt_length + sequence.request.max_tokens - 1)
        )
    assert [pool.free for pool in simulation.dispatcher.pools] == capacities * len(shape)


def test_sequences_that_arrive_together_compute_their_shared_prefix_once():
    simulation = Simulation([20], StepLimits(512, 64))
    for last in range(3):
        simulation.dispatcher.add(sequence_of([7] * 96 + [last]))
    simulation.finish()
    assert simulation.computed == 96 + 3


def test_a_recurrent_state_is_kept_before_a_prompts_end_and_where_prompts_part():
    simulation, counts = Simulation([20, 99], StepLimits(100, 32), groups=(STATE, FULL)), []
    system, first = [7] * 330, [1] * 300
    for prompt in (system + first, system + first[:-4] + [2] * 30, system + [3] * 50, system + [4] * 50):
        before = simulation.computed
        simulation.dispatcher.add(sequence_of(prompt))
        simulation.finish()
        counts.append(len(prompt) - (simulation.computed - before))
    assert counts == [0, 608, 0, 320]


def test_a_recurrent_state_takes_no_more_pages_for_a_longer_text():
    simulation = Simulation([99, 99], StepLimits(512, 32), groups=(STATE, FULL))
    simulation.dispatcher.add(sequence_of([7] * 2000, max_tokens=300))
    simulation.finish()
    assert [(memory >= 0).any(axis=1).sum() for memory in next(iter(simulation.memory.values()))] == [3, 72]


@pytest.mark.parametrize("shape", [ONE_LANE, PIPELINE, SPLIT])
@pytest.mark.parametrize("lengths", [[100] * 16, range(90, 250, 10)])
def test_more_sequences_than_recurrent_states_wait_and_none_is_computed_again(lengths, shape):
    simulation = Simulation([9, 999], StepLimits(512, 32), most=32, groups=(STATE, FULL), shape=shape)
    for token, length in enumerate(lengths):
        simulation.dispatcher.add(sequence_of([token] * length, max_tokens=200))
    simulation.finish()
    assert simulation.computed == sum(lengths) + 199 * len(lengths)


@pytest.mark.parametrize("shape", [ONE_LANE, SPLIT])
def test_all_recurrent_states_but_one_serve_a_sequence(shape):
    simulation, most = Simulation([9, 999], StepLimits(512, 32), most=32, groups=(STATE, FULL), shape=shape), 0
    for token in range(16):
        simulation.dispatcher.add(sequence_of([token] * 20, max_tokens=200))
    while not simulation.dispatcher.idle:
        simulation.step()
        most = max(most, len(simulation.dispatcher.scheduler(simulation.dispatcher.lanes[-1]).running))
    assert (most, simulation.dispatcher.preemptions) == (8, 0)


def test_a_window_needs_no_more_pages_for_a_longer_prompt_and_still_resumes_from_its_prefix():
    simulation = Simulation([most_pages(window(40), 32) + 2], StepLimits(32, 32), groups=(window(40),))
    for last in range(2):
        simulation.dispatcher.add(sequence_of([7] * 1024 + [last]))
        simulation.finish()
    assert simulation.computed == 1024 + 2


def test_a_window_touches_no_more_memory_where_there_is_room_and_a_retry_resumes():
    simulation = Simulation([99, 99], StepLimits(32, 32), groups=(window(40), FULL))
    simulation.dispatcher.add(sequence_of([7] * 1025, max_tokens=200))
    simulation.finish()
    touched = [(memory >= 0).any(axis=1).sum() for memory in next(iter(simulation.memory.values()))]
    assert touched[0] <= 2 * most_pages(window(40), 32) < touched[1]
    simulation.dispatcher.add(sequence_of([7] * 1025))
    simulation.finish()
    assert simulation.computed == 1224 + 1


def test_a_prefix_far_behind_the_window_is_kept_once_it_has_come_twice():
    simulation = Simulation([99, 99], StepLimits(32, 32), groups=(window(40), FULL))
    for token in range(3):
        simulation.dispatcher.add(sequence_of([7] * 256 + [token] * 300))
        simulation.finish()
    assert simulation.computed == 2 * 256 + 3 * 300


def test_prompts_are_encoded_whole_together_and_once():
    simulation = Simulation([20, 20], StepLimits(50, 8), groups=(FULL, ENCODER))
    for token, length in [(1, 20), (2, 30), (3, 100), (4, 5), (4, 5), (1, 20)]:
        simulation.dispatcher.add(sequence_of([token] * length, max_tokens=5))
    simulation.finish()
    assert simulation.encoded == [[20, 30], [100], [5]]


def test_decoding_goes_on_beside_a_long_prompt():
    simulation = Simulation([20], StepLimits(16, 16))
    simulation.dispatcher.add(short := sequence_of([1], max_tokens=30))
    simulation.dispatcher.add(long := sequence_of([2] * 200))
    for _ in range(10):
        simulation.step()
    assert (short.length, long.computed) == (11, 150)


def test_a_pipeline_has_as_many_sequences_in_each_step():
    simulation = Simulation([40], StepLimits(512, 64), most=16, shape=PIPELINE)
    for token in range(12):
        simulation.dispatcher.add(sequence_of([token], max_tokens=9))
    for _ in range(10):
        simulation.step()
        assert [len(run.batch.pieces) for run in simulation.jobs] == [4, 4]


def test_the_chunks_of_one_prompt_follow_each_other_through_a_pipeline():
    simulation = Simulation([20], StepLimits(32, 32), shape=PIPELINE)
    simulation.dispatcher.add(sequence_of([1] * 200))
    simulation.step()
    assert [run.batch.pieces[0].start for run in simulation.jobs] == [32, 64]


def test_a_burst_waits_on_the_prefill_side_and_nothing_is_computed_twice():
    simulation = Simulation([12], StepLimits(512, 64), most=2, shape=SPLIT)
    for token in range(20):
        simulation.dispatcher.add(sequence_of([token] * 40, max_tokens=10))
    simulation.finish()
    assert (simulation.computed, simulation.copied) == (20 * 49, 20 * 2)


def test_a_prefix_that_the_decode_side_has_is_not_copied_again():
    simulation = Simulation([20], StepLimits(512, 64), shape=SPLIT)
    for last in range(2):
        simulation.dispatcher.add(sequence_of([7] * 96 + [last], max_tokens=2))
        simulation.finish()
    assert simulation.copied == 4 + 1


def test_pages_that_were_used_before_come_first_and_the_oldest_prefix_goes_last():
    pool = PagePool(3)
    first, second = pool.take(), pool.take()
    pool.publish(first, b"prefix")
    pool.release(first)
    pool.release(second)
    assert [pool.take(), pool.take()] == [second, 2]
    assert pool.find(b"prefix") == first
    assert pool.take() == first
    assert pool.find(b"prefix") is None
