"""What the programs' tables share."""

from collections.abc import Mapping, Sequence
from typing import Any

from loadstone.cli.cluster_flags import KEY_VARIABLES
from loadstone.cli.command import Command, Flag, Operand, flags_in
from loadstone.cli.engine_flags import ADAPTER_FLAGS, MODEL_SECTIONS, REASONING_FLAG
from loadstone.cli.line import Line
from loadstone.cli.server_flags import SERVER_SECTIONS

OWN_SECTIONS = {**SERVER_SECTIONS, "adapters and reasoning": [*ADAPTER_FLAGS, REASONING_FLAG], **MODEL_SECTIONS}
EVERY_ADDRESS = "0.0.0.0"

# Reasons that end "has no effect: ..." or "is refused: ...".
OWN_LINKS = "workers are linked by Loadstone's own sockets"
OWN_GUESSES = "speculation tunes itself, and never changes a result"
INTERNAL = "it tunes another engine's internals"
OWN_OFFLOAD = "the layers or experts that do not fit on a GPU run on the CPU, within --cpu-offload-gb"
OWN_CACHE_SIZE = "the cache is sized by --gpu-memory-utilization and --kv-cache-memory-bytes"
OWN_GRAPHS = "the sizes of CUDA graphs are fixed, and --enforce-eager turns them off"
OWN_LOG = "the log has one form, and goes to stderr"
NO_TRACES = "no traces are sent"
ONLY_TEXT = "only text is taken and generated"
NO_PLUGINS = "no code from outside is run"
ALWAYS_ON = "that is always on"
LEAVE_IT_OUT = "Leave it out."
JOIN_MACHINES = "Run loadstone worker on the other machines and give all one --cluster-key, or use --ray-address."


def imitation(
    name: str,
    flags: Sequence[Flag],
    others: Sequence[Flag],
    example: str,
    operands: Sequence[Operand] = (),
    **options: Any,
) -> Command:
    """It takes our own flags too, where their names are free: our messages advise them."""
    description = (
        f"Stands in for {name}, with its flags and defaults. These have an effect, and so do those of\n"
        "loadstone serve. --help=all also lists the flags that have none or are refused."
    )
    sections: Mapping[str, Sequence[Flag]] = {"flags": flags}
    unlisted = [*flags_in(OWN_SECTIONS), *others]
    variables = {**options.pop("variables", {}), **KEY_VARIABLES}
    examples = [f"loadstone {name} {example}"]
    return Command(name, description, operands, sections, examples, unlisted, variables, **options)


def variable_for(flag_name: str, prefix: str = "") -> str:
    return prefix + flag_name.removeprefix("--").replace("-", "_").upper()


def add_entry(line: Line, key: str, name: str, value: Any) -> None:
    """To a setting that is a mapping."""
    line.given[key] = {**line.given.get(key, {}), name: value}


def drop_if(line: Line, **unset: Sequence[Any]) -> None:
    """For values such as -1, by which a program means that there is none."""
    for key, values in unset.items():
        if key in line.given and line.given[key] in values:
            del line.given[key]
