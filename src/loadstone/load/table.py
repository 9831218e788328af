"""A run's figures as text."""

from dataclasses import astuple

from loadstone.checkpoint import printable
from loadstone.load.running import Run
from loadstone.load.summary import Spread, Summary

_MAX_FAILURES_SHOWN = 5


def as_table(run: Run, summary: Summary) -> str:
    settings = run.settings
    facts = [
        ("server", run.url),
        ("model", printable(run.model)),
        ("load", load_in_words(run)),
        ("requests", f"{summary.completed:,} completed and {summary.failed:,} failed in {summary.seconds:,.2f} s"),
        ("tokens", f"{summary.prompt_tokens:,} in ({summary.cached_tokens:,} cached), {summary.output_tokens:,} out"),
        (
            "throughput",
            f"{summary.output_tokens_per_second:,.1f} output tokens/s, {summary.total_tokens_per_second:,.1f} with "
            f"prompts, {summary.requests_per_second:,.2f} requests/s",
        ),
        (
            "goodput",
            f"{summary.good_requests_per_second:,.2f} requests/s: {summary.good_requests:,} of {len(run.records):,} "
            f"began within {settings.target_ttft:g} ms and took at most {settings.target_tpot:g} ms per token",
        ),
    ]
    times = [
        f"{'milliseconds':<22}" + "".join(f"{title:>11}" for title in ("mean", "median", "p99", "max")),
        _row("time to first token", summary.ttft_ms),
        _row("time per token", summary.tpot_ms),
        _row("gap between tokens", summary.gap_ms),
        _row("whole request", summary.latency_ms),
    ]
    failures = [f"{count:,} failed: {reason}" for reason, count in summary.failures.items()]
    if len(failures) > _MAX_FAILURES_SHOWN:
        failures[_MAX_FAILURES_SHOWN:] = ["--json lists the other failures."]
    parts = [[f"{label:<12}{value}" for label, value in facts], times, failures, summary.notes]
    return "\n\n".join("\n".join(lines) for lines in parts if lines)


def load_in_words(run: Run) -> str:
    settings = run.settings
    if not settings.rate:
        return f"{settings.most_open} kept open, seed {settings.seed}"
    return f"{settings.rate:g} arrivals/s (Poisson), at most {settings.most_open} open, seed {settings.seed}"


def _row(label: str, spread: Spread | None) -> str:
    cells = [f"{value:,.1f}" for value in astuple(spread)] if spread else ["-"] * 4
    return f"{label:<22}" + "".join(f"{cell:>11}" for cell in cells)
