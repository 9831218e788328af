"""`loadstone check`."""

import gc
import json
from collections.abc import Sequence
from dataclasses import asdict

from loadstone.cli.command import Command, Flag
from loadstone.cli.console import loading_progress, write_out
from loadstone.cli.engine_flags import ADAPTER_FLAGS, ENGINE_SECTIONS, MODEL, engine_settings
from loadstone.cli.flags import parse
from loadstone.diagnosis.checking import Memory, Report, check
from loadstone.diagnosis.collecting import problems_of
from loadstone.engine.capacity import size
from loadstone.errors import SettingsError

CHECK = Command(
    name="check",
    description=(
        "Says what a model is and whether it will load here, from its headers alone.\n"
        "The exit status is 0 if they show no fault. Only --deep finds damage inside the weights.\n"
        "With flags for workers it also checks the cut, but starts none and contacts no node."
    ),
    operands=[MODEL],
    sections={
        "check": [
            Flag("--json", None, "print the report as JSON"),
            Flag("--deep", None, "also read the weights for NaN and Inf, which downloads a hub model"),
        ],
        "adapters": ADAPTER_FLAGS,
        **ENGINE_SECTIONS,
    },
    examples=["loadstone check ./my-finetune --deep", "loadstone check openai-community/gpt2 --json"],
)


def main(words: Sequence[str]) -> int:
    given = parse(CHECK, words)
    try:
        settings = engine_settings(given)
    except SettingsError as error:
        report = Report(given[MODEL.key], problems=problems_of(error))
    else:
        gc.disable()  # It would spend a third of the time walking the headers of a large mixture of experts.
        try:
            with loading_progress() as progress:
                report = check(settings, progress, deep=given.get("deep", False))
        finally:
            gc.enable()
    as_json = json.dumps({"ok": not report.problems, **asdict(report)}, indent=2)
    text = as_json if given.get("json") else _as_text(report)
    write_out(f"{text}\n")
    return 1 if report.problems else 0


def _as_text(report: Report) -> str:
    types = (f"{name}: {share.tensors} ({size(share.bytes)})" for name, share in (report.tensor_types or {}).items())
    rows = [
        ("model", report.model),
        ("family", report.family),
        ("parameters", report.parameters and f"{report.parameters:,}"),
        ("tensors", ", ".join(types)),
        ("head", report.head),
        ("template", report.template),
        ("context", report.context and f"{report.context:,} tokens"),
        ("memory", report.memory and _memory(report.memory)),
        ("values", _values(report)),
        *(("note", note) for note in report.notes),
    ]
    count = len(report.problems)
    verdict = f"{count} problem{'' if count == 1 else 's'}:" if count else "It will load."
    faults = (f"  {problem.cause}\n    {problem.fix}" for problem in report.problems)
    return "\n\n".join(["\n".join(f"{label:<12}{value}" for label, value in rows if value), verdict, *faults])


def _values(report: Report) -> str | None:
    if report.problems:
        return "all finite" if report.non_finite == [] else None
    return "not read; --deep looks for damage in them" if report.non_finite is None else "all finite"


def _memory(memory: Memory) -> str:
    return (
        f"{size(memory.weights + memory.working + memory.cache)} of {size(memory.available)} available: weights "
        f"{size(memory.weights)}, working {size(memory.working)}, cache for a full context {size(memory.cache)}"
    )
