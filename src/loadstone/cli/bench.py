"""`loadstone bench`."""

import json
import os
import signal
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from tqdm import tqdm

from loadstone.cli.command import Command, Flag, Operand, given_among
from loadstone.cli.console import STDERR, write_out
from loadstone.cli.flags import parse
from loadstone.cli.report_files import require_plottable, write_whole
from loadstone.cli.values import number, whole_number
from loadstone.load.plot import as_svg
from loadstone.load.running import run_load
from loadstone.load.settings import MAX_CLIENTS, USUAL_CLIENTS, LoadSettings
from loadstone.load.summary import summarise
from loadstone.load.table import as_table

_USUAL = LoadSettings(url="")
_SERVER = [
    Flag("--model", "NAME", "the model to ask for (default: the first that the server lists)"),
    Flag("--api-key", "KEY", "the server's key"),
    Flag("--chat", None, "use /v1/chat/completions (default: /v1/completions)"),
    Flag("--timeout", "SECONDS", f"the silence after which a request fails (default: {_USUAL.timeout})", number),
]
_LOAD = [
    Flag("--requests", "N", f"how many to send (default: {_USUAL.requests})", whole_number),
    Flag("--rate", "N", "Poisson arrivals per second (default: a request whenever a client is free)", number),
    Flag(
        "--clients", "N", f"the most open at once (default: {USUAL_CLIENTS}; {MAX_CLIENTS} with --rate)", whole_number
    ),
]
WORKLOAD = [
    Flag("--prompt-tokens", "N", f"a prompt's mean length (default: {_USUAL.prompt_tokens})", whole_number),
    Flag("--output-tokens", "N", f"an answer's mean length (default: {_USUAL.output_tokens})", whole_number),
    Flag("--spread", "SHARE", f"how far lengths stray from their means, 0 to 1 (default: {_USUAL.spread})", number),
    Flag("--long-share", "SHARE", "the share of requests that have long prompts, 0 to 1 (default: none)", number),
    Flag("--long-prompt-tokens", "N", "the mean length of those", whole_number),
    Flag("--temperature", "T", f"sent with every request (default: {_USUAL.temperature})", number),
    Flag("--seed", "N", f"decides the prompts, lengths and arrivals (default: {_USUAL.seed})", whole_number),
]
TARGETS = [
    Flag("--target-ttft", "MS", f"the longest time to first token (default: {_USUAL.target_ttft})", number),
    Flag("--target-tpot", "MS", f"the longest mean time per token (default: {_USUAL.target_tpot})", number),
]

BENCH = Command(
    name="bench",
    description=(
        "Puts load on any OpenAI-style server, and reports its throughput, latency and goodput.\n"
        "The exit status is 0 only if every request was answered."
    ),
    operands=[Operand("url", "the server, such as http://127.0.0.1:8000")],
    sections={
        "server": _SERVER,
        "load": [*_LOAD, *WORKLOAD],
        "goodput counts the requests that meet both targets": TARGETS,
        "report": [
            Flag("--json", None, "print the report as JSON"),
            Flag("--plot", "FILE.svg", "also draw the run", Path),
        ],
    },
    examples=[
        "loadstone bench http://127.0.0.1:8000 --clients 16",
        "loadstone bench http://127.0.0.1:8000 --rate 2 --requests 200 --chat --plot run.svg",
    ],
)


def main(words: Sequence[str]) -> int:
    given = parse(BENCH, words)
    settings = LoadSettings(url=given["url"], **given_among([*_SERVER, *_LOAD, *WORKLOAD, *TARGETS], given))
    if plot := given.get("plot"):
        require_plottable(plot)
    with tqdm(total=settings.requests, unit="request", leave=False, disable=not os.isatty(STDERR)) as bar:
        run = run_load(settings, bar.update)
    summary = summarise(run)
    if given.get("json"):
        used = asdict(settings) | {"url": run.url, "model": run.model, "clients": settings.most_open}
        del used["api_key"]
        write_out(json.dumps({"settings": used, **asdict(summary)}, indent=2) + "\n")
    else:
        write_out(as_table(run, summary) + "\n")
    if plot:
        write_whole(plot, as_svg(run, summary))
    return 128 + signal.SIGINT if run.interrupted else 1 if summary.failed else 0
