"""The scheduler and cache under random loads, with a pretend model that checks what each page holds."""

import zlib

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone import SamplingParams
from loadstone.engine.cache import Cache
from loadstone.engine.pages import PagePool
from loadstone.engine.requests import Prompt, Request
from loadstone.engine.scheduler import Scheduler
from loadstone.engine.sequence import Sequence
from loadstone.model.step import PAGE_TOKENS, StepLimits
from loadstone.sampling.draw import Draw, Sampler


def sequence_of(token_ids, max_tokens=1, scored=False):
    sampler = Sampler(SamplingParams(prompt_logprobs=0 if scored else None), 0, np.array([]))
    return Sequence(Request("0", Prompt(None, token_ids), sampler, max_tokens, frozenset()), 0)


def fingerprints(token_ids):
    """For each position, a number that depends on the whole prefix, as keys and values do."""
    state = 0
    return [state := zlib.crc32(bytes([token]), state + 1) for token in token_ids]


class Simulation:
    def __init__(self, capacities, limits, most=8, caching=True):
        self.pools = [PagePool(capacity) for capacity in capacities]
        self.scheduler = Scheduler(Cache(self.pools, caching), limits, most)
        self.limits, self.most = limits, most
        self.memory = [np.full((capacity, PAGE_TOKENS), -1) for capacity in capacities]
        self.asked, self.computed = {}, 0

    def step(self):
        batch = self.scheduler.schedule()
        assert 0 < sum(len(piece.token_ids) for piece in batch.pieces) <= self.limits.tokens
        assert len(batch.asks) == sum(piece.outputs for piece in batch.pieces) <= self.limits.outputs
        assert len(self.scheduler.running) <= self.most
        work = list(zip(batch.sequences, batch.pieces, strict=True))
        for writing in (True, False):
            for sequence, piece in work:
                self._touch(sequence, piece, writing)
        asks = iter(batch.asks)
        for sequence, piece in work:
            self.computed += len(piece.token_ids)
            end = piece.start + len(piece.token_ids)
            self.scheduler.advance(sequence, piece)
            for position in range(end - piece.outputs, end):
                self.asked.setdefault(sequence, []).append(position)
                if isinstance(next(asks), Draw):
                    sequence.append(position % 3)
            if sequence.length - sequence.prompt_length == sequence.request.max_tokens:
                self.scheduler.remove(sequence)

    def _touch(self, sequence, piece, writing):
        end = piece.start + len(piece.token_ids)
        assert list(piece.token_ids) == sequence.tokens[piece.start : end].tolist()
        expected, positions = np.array(fingerprints(sequence.tokens[:end].tolist())), np.arange(end)
        for memory, table in zip(self.memory, piece.page_tables, strict=True):
            pages, slots = np.array(table)[positions // PAGE_TOKENS], positions % PAGE_TOKENS
            if writing:
                memory[pages[piece.start :], slots[piece.start :]] = expected[piece.start :]
            else:
                assert (memory[pages, slots] == expected).all()

    def finish(self):
        for _ in range(5000):
            if self.scheduler.idle:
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
)


@settings(max_examples=120)
@given(
    events=st.lists(EVENTS, min_size=4, max_size=14),
    capacities=st.lists(st.integers(5, 9), min_size=1, max_size=2),
    limits=st.builds(StepLimits, st.sampled_from([5, 32, 50, 512]), st.sampled_from([2, 5, 64])),
    most=st.integers(1, 8),
    caching=st.booleans(),
)
def test_every_sequence_reads_its_own_prefix_and_finishes(events, capacities, limits, most, caching):
    simulation, sequences, cancelled = Simulation(capacities, limits, most, caching), [], set()
    for kind, *details in events:
        if kind == "add":
            sequences.append(sequence_of(*details))
            simulation.scheduler.add(sequences[-1])
        elif kind == "cancel" and sequences:
            cancelled.add(chosen := sequences[details[0] % len(sequences)])
            simulation.scheduler.remove(chosen)
        elif kind == "steps":
            for _ in range(details[0]):
                if not simulation.scheduler.idle:
                    simulation.step()
    simulation.finish()

    for sequence in set(sequences) - cancelled:
        first = 0 if sequence.request.params.prompt_logprobs is not None else sequence.prompt_length - 1
        assert simulation.asked[sequence] == list(
            range(first, sequence.prompt_length + sequence.request.max_tokens - 1)
        )
    assert [pool.free for pool in simulation.pools] == capacities


def test_sequences_that_arrive_together_compute_their_shared_prefix_once():
    simulation = Simulation([20], StepLimits(512, 64))
    for last in range(3):
        simulation.scheduler.add(sequence_of([7] * 96 + [last]))
    simulation.finish()
    assert simulation.computed == 96 + 3


def test_decoding_goes_on_beside_a_long_prompt():
    simulation = Simulation([20], StepLimits(16, 16))
    simulation.scheduler.add(short := sequence_of([1], max_tokens=30))
    simulation.scheduler.add(long := sequence_of([2] * 200))
    for _ in range(10):
        simulation.step()
    assert (short.length, long.computed) == (11, 150)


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
