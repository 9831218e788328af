"""`loadstone verify`."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from loadstone.cli.cluster_flags import CLUSTER_FLAGS
from loadstone.cli.command import Command, Flag
from loadstone.cli.console import loading_progress, note, show_log, write_out
from loadstone.cli.engine_flags import ENGINE_SECTIONS, MODEL, engine_settings
from loadstone.cli.flags import parse
from loadstone.cli.speculation_flags import SPECULATION_FLAGS
from loadstone.cli.values import whole_number
from loadstone.diagnosis.verification import USUAL_TOKENS, verify
from loadstone.errors import LoadstoneError

VERIFY = Command(
    name="verify",
    description=(
        "Compares tokens, chat template, log-probabilities and each layer with transformers.\n"
        "The exit status is 0 only if they agree."
    ),
    operands=[MODEL],
    sections={
        "verify": [
            Flag("--reference", "MODEL", "what transformers loads, such as the unquantised original (default: MODEL)"),
            Flag("--tokens", "N", f"the length of the text that both read (default: {USUAL_TOKENS})", whole_number),
        ],
        **ENGINE_SECTIONS,
    },
    examples=["loadstone verify ./my-finetune", "loadstone verify ./model.Q4_K_M.gguf --reference ./my-finetune"],
)


def main(words: Sequence[str]) -> int:
    given = parse(VERIFY, words)
    settings = engine_settings(given)
    if absent := [name for name in ("torch", "transformers", "peft") if find_spec(name) is None]:
        raise LoadstoneError(
            f"loadstone verify needs {', '.join(absent)}. Install Loadstone with its verify extra: "
            "pip install 'loadstone[verify]'"
        )
    show_log(logging.WARNING)
    if settings.cluster:
        names = ", ".join(flag.name for flag in CLUSTER_FLAGS if flag.key in given)
        note(f"Ignoring {names}: verify looks into each layer, so it loads the whole model here and starts no workers.")
    if names := ", ".join(flag.name for flag in SPECULATION_FLAGS if flag.key in given):
        note(f"Ignoring {names}: verify reads a fixed text, so nothing is guessed.")
    if settings.memory_gb is not None:
        note("Ignoring --memory-gb: transformers needs the whole model in memory.")
        settings = replace(settings, memory_gb=None)
    agrees = True
    with loading_progress() as progress:
        for outcome in verify(settings, given.get("reference"), given.get("tokens"), progress):
            write_out(f"{outcome.subject:<19}{outcome.verdict:<9}{outcome.detail}\n")
            agrees &= outcome.passes
    write_out("\nLoadstone agrees with transformers.\n" if agrees else "\nThe model is not verified.\n")
    return 0 if agrees else 1
