"""A run as a picture: what happened when, and how the times are spread."""

import numpy as np

from loadstone.checkpoint import printable
from loadstone.load.running import Run
from loadstone.load.summary import Summary, Times, first_token_ms, gaps_ms, per_token_ms
from loadstone.load.svg import Panel, Point, figure
from loadstone.load.table import load_in_words

_INTERVALS = 40
_MAX_ROWS = 200


def as_svg(run: Run, summary: Summary) -> str:
    answered, settings = run.answered, run.settings
    subtitle = (
        f"{load_in_words(run)}. {summary.completed:,} completed, {summary.failed:,} failed. "
        f"{summary.output_tokens_per_second:,.1f} output tokens/s. "
        f"Goodput {summary.good_requests_per_second:,.2f} of {summary.requests_per_second:,.2f} requests/s."
    )
    per_token = {"request's mean": per_token_ms(answered), "gap": gaps_ms(answered)}
    panels = [
        _throughput(run, summary),
        _requests(run),
        _distribution("Time to first token", settings.target_ttft, {"request": first_token_ms(answered)}),
        _distribution("Time per token", settings.target_tpot, per_token),
    ]
    return figure(printable(run.model, 80), subtitle, panels)


def _throughput(run: Run, summary: Summary) -> Panel:
    edges, rates = np.linspace(0, run.seconds or 1, _INTERVALS + 1), np.zeros(_INTERVALS)
    for record in run.answered:
        events = np.histogram(np.array(record.events) - run.started, edges)[0]
        rates += events * record.output_tokens / len(record.events) / edges[1]
    panel = Panel("Output tokens per second", "seconds", run.seconds, rates.max())
    panel.draw([list(zip(edges.repeat(2)[1:-1], rates.repeat(2), strict=True))], "a", "in each interval")
    mean = summary.output_tokens_per_second
    panel.draw([[(0, mean), (run.seconds, mean)]], "b", "over the run")
    return panel


def _requests(run: Run) -> Panel:
    waiting, writing, failed = [], [], []
    for row, record in list(enumerate(run.records, 1))[:: len(run.records) // _MAX_ROWS + 1]:
        start, end = (record.arrived - run.started, row), (record.ended - run.started, row)
        if record.failure:
            # A refusal takes no time, and must still be seen.
            failed.append([start, (max(end[0], start[0] + run.seconds / 100), row)])
        else:
            first = (record.events[0] - run.started, row)
            waiting.append([start, first])
            writing.append([first, end])
    panel = Panel("Requests, in order of arrival", "seconds", run.seconds, max(5, len(run.records)))
    panel.draw(waiting, "b", "before the first token")
    panel.draw(writing, "a", "answering")
    panel.draw(failed, "bad", "failed")
    return panel


def _distribution(title: str, target: float, series: dict[str, Times]) -> Panel:
    longest = max(times.max(initial=0) for times in series.values())
    panel = Panel(f"{title}: % at or below", "milliseconds", longest, 100)
    for style, (label, times) in zip("ab", series.items(), strict=False):
        panel.draw([_percentiles(times)], style, label)
    if target <= panel.x_end:
        panel.draw([[(target, 0), (target, 100)]], "target", "target")
    return panel


def _percentiles(times: Times) -> list[Point]:
    shares = np.linspace(0, 100, 201)
    return list(zip(np.percentile(times, shares), shares, strict=True)) if times.size else []
