"""The arithmetic, on streams and clocks that are made up."""

import itertools
import json
import math
import statistics
from array import array
from dataclasses import astuple

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from loadstone.load.running import Run
from loadstone.load.settings import LoadSettings
from loadstone.load.stream import BadAnswer, Record, read_answer
from loadstone.load.summary import summarise
from loadstone.load.workload import jobs
from tests.load.mock_server import event

END = event(choices=[{"delta": {}, "finish_reason": "length"}])


def read(*events):
    """The clock ticks once for each event."""
    record = Record(arrived=0, asked_tokens=0)
    read_answer(b"".join(events).splitlines(keepends=True), record, itertools.count(1).__next__)
    return record


def delta(**fields):
    return event(choices=[{"delta": fields}])


def test_only_tokens_are_timed():
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}
    opening, tokens = delta(role="assistant", content=""), [delta(reasoning="a"), delta(content=""), delta(content="b")]
    record = read(opening, b": keep-alive\n\n", *tokens, END, event(choices=[], usage=usage), b"data: [DONE]\n\n")
    assert (list(record.events), record.ended) == ([2, 3, 4], 5)
    assert (record.prompt_tokens, record.cached_tokens, record.output_tokens) == (7, 2, 3)
    assert (record.time_to_first_token, record.time_per_token) == (2, 1.5)


def test_events_may_have_crlf_and_several_lines_and_no_usage():
    record = read(b'data:{"choices":\r\ndata: [{"text": "a"}]}\r\n\r\n', delta(role="assistant", content="b"), END)
    assert (record.output_tokens, record.has_usage) == (2, False)


@pytest.mark.parametrize(
    ("last", "reason"),
    [
        (b"", "ended before"),
        (event(error={"message": "It \x1b broke."}), r"It \\x1b broke"),
        (b"data: <\n\n", "not Op"),
    ],
)
def test_a_broken_stream_is_a_failure(last, reason):
    with pytest.raises(BadAnswer, match=reason):
        read(delta(content="a"), last)


KEYS = st.sampled_from(["choices", "delta", "text", "usage", "prompt_tokens", "completion_tokens", "finish_reason"])
LEAVES = st.none() | st.integers() | st.floats() | st.text(max_size=2)


@settings(max_examples=150, derandomize=True, deadline=None)
@given(st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=6))
def test_any_event_is_read_or_refused(chunk):
    try:
        assert read(f"data: {json.dumps(chunk)}\n\n".encode(), END).events
    except BadAnswer as error:
        assert "not OpenAI's" in str(error)


def answered(arrived, *events, tokens=None, **fields):
    tokens = tokens or len(events)
    fields = {"asked_tokens": tokens, "has_usage": True, "prompt_tokens": 10, "output_tokens": tokens, **fields}
    return Record(arrived, events=array("d", events), ended=events[-1], **fields)


def summary_of(*records, **given):
    return summarise(Run(LoadSettings(url="", **given), "", "", 100, list(records)))


def test_figures_of_a_worked_example():
    summary = summary_of(
        answered(100, 101, 101.25, 101.5),
        answered(100, 103, 103.25),  # Late to begin.
        answered(101, 102, 102.25, 104),  # Slow to go on.
        answered(102, 102.5),
        answered(102, 103, 105, failure="Cut."),
        target_ttft=1000,
        target_tpot=250,
    )
    assert (summary.seconds, summary.completed, summary.failed, summary.failures) == (5, 4, 1, {"Cut.": 1})
    assert (summary.output_tokens_per_second, summary.total_tokens_per_second) == (9 / 5, 49 / 5)
    assert (summary.requests_per_second, summary.good_requests, summary.good_requests_per_second) == (0.8, 2, 0.4)
    assert astuple(summary.ttft_ms) == pytest.approx((1375, 1000, 2940, 3000))
    assert astuple(summary.tpot_ms) == pytest.approx((500, 250, 985, 1000))
    assert astuple(summary.gap_ms) == pytest.approx((550, 250, 1690, 1750))
    assert summary.latency_ms.max == 3250 and not summary.notes


@pytest.mark.parametrize(
    ("fields", "note"),
    [
        ({"asked_tokens": 9}, "shorter than asked"),
        ({"cached_tokens": 8}, "80% of prompt tokens"),
        ({"has_usage": False}, "no usage"),
        ({"was_held": True}, "waited"),
        ({"tokens": 8}, "4.0 tokens on average"),
    ],
)
def test_what_would_mislead_is_noted(fields, note):
    (only,) = summary_of(answered(100, 101, 102, **fields)).notes
    assert note in only


def test_arrivals_are_poisson_and_prompts_are_distinct():
    load = {"url": "", "requests": 4000, "prompt_tokens": 20, "output_tokens": 100}
    made = list(jobs(LoadSettings(**load, rate=5)))
    gaps = [later.arrival - earlier.arrival for earlier, later in itertools.pairwise(made)]
    assert statistics.mean(gaps) == pytest.approx(0.2, rel=0.05)
    assert sum(gap > 0.4 for gap in gaps) / len(gaps) == pytest.approx(math.exp(-2), abs=0.02)
    assert len({tuple(job.prompt.split()[:2]) for job in made}) == len(made)
    assert {len(job.prompt.split()) for job in made} == set(range(15, 26))
    assert {job.max_tokens for job in made} == set(range(75, 126))
    prompts = [job.prompt for job in made]
    assert [job.prompt for job in jobs(LoadSettings(**load))] == prompts
    assert not {job.prompt for job in jobs(LoadSettings(**load, seed=1))} & set(prompts)
