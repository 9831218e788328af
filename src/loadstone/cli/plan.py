"""`loadstone plan`."""

import contextlib
import json
import logging
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tqdm import tqdm

from loadstone.cli.bench import TARGETS, WORKLOAD
from loadstone.cli.cluster_flags import KEY_VARIABLES
from loadstone.cli.command import Command, Flag, flags_in, given_among, refused
from loadstone.cli.console import STDERR, show_log, write_out
from loadstone.cli.engine_flags import MODEL, MODEL_SECTIONS, engine_settings
from loadstone.cli.flags import read_line
from loadstone.cli.report_files import require_plottable, require_writable, write_whole
from loadstone.cli.values import whole_number
from loadstone.engine.demand import Demand
from loadstone.errors import SettingsError
from loadstone.load.settings import LoadSettings
from loadstone.planning.description import as_yaml, read_machines
from loadstone.planning.layouts import ONE_PROCESS
from loadstone.planning.machines import Machine
from loadstone.planning.report import as_data, as_svg, as_text, flags_of, verdict
from loadstone.planning.search import Plan, plan
from loadstone.planning.subject import open_subject
from loadstone.planning.survey import survey, this_machine, warn_of_other_weights


def _of_serve(names: str) -> list[Flag]:
    flags = {flag.name: flag for flag in flags_in(MODEL_SECTIONS)}
    return [flags[name] for name in names.split()]


_MODEL = _of_serve(
    "--revision --download-dir --hf-overrides --max-model-len --kv-cache-memory-bytes --kv-cache-dtype --threads"
)
_VARIED = _of_serve("--max-num-batched-tokens --max-num-seqs")
_CLUSTER = _of_serve("--ray-address --cluster-key --cluster-address --min-workers --discovery-timeout")
_LOAD = [Flag("--requests", "N", "how many in each run (default: enough for a steady one)", whole_number), *WORKLOAD]

PLAN = Command(
    name="plan",
    description=(
        "Simulates the ways to spread a model over machines, ranks them by goodput, and prints the best's command.\n"
        "It reads headers only; a folder with a config.json will do. The exit status is 1 if none meets the targets."
    ),
    operands=[MODEL],
    sections={
        "machines (default: measure this one)": [
            Flag("--machines", "FILE", "describes machines in YAML, so that none is measured", Path),
            *_CLUSTER,
        ],
        "workload, as for loadstone bench": _LOAD,
        "goodput is the highest rate at which 90% of requests meet both targets": TARGETS,
        "model": [Flag("--weights", "TYPE", "plan as if its matrices were stored so, such as Q4_K or BF16"), *_MODEL],
        "chosen by the plan, unless given": _VARIED,
        "report": [
            Flag("--json", None, "print the report as JSON"),
            Flag("--plot", "FILE.svg", "also draw the curves", Path),
            Flag("--save-machines", "FILE", "also write the machines, for --machines", Path),
        ],
    },
    examples=[
        "loadstone plan ./model.gguf --target-ttft 3000 --target-tpot 150 --plot plan.svg",
        "loadstone plan ./model.gguf --ray-address auto --long-share 0.1 --long-prompt-tokens 2000",
        "loadstone plan Qwen/Qwen2.5-72B-Instruct --weights Q4_K --machines rack.yml",
    ],
    unlisted=[
        *refused(
            "a plan is made for weights as they are stored",
            "Give their type with --weights, such as Q4_K.",
            "--quantization/-q= --deepspeed-fp-bits=",
        ),
        *refused(
            "a plan keeps all weights in memory",
            "To plan for less, write the machines with --save-machines, lower their memory, and give --machines.",
            "--memory-gb=",
        ),
        *refused(
            "a plan simulates plain decoding, since what guesses gain depends on the text",
            "Leave it out here, and add it to the command that is printed.",
            """--speculation --speculative-model/--spec-model= --num-speculative-tokens/--spec-tokens=0 --spec-method=
            --ngram-prompt-lookup-max= --ngram-prompt-lookup-min= --speculative-config/-sc=""",
        ),
    ],
    variables=KEY_VARIABLES,
)


def main(words: Sequence[str]) -> int:
    line = read_line(PLAN, words, os.environ)
    line.require_no_faults()
    given = line.given
    if line.source("--speculation") or line.source("--num-speculative-tokens"):  # Only their "off" is not refused.
        given["speculation"] = False
    if "machines" in given:
        if given.get("cluster_key") in map(os.environ.get, KEY_VARIABLES):  # One that is only inherited.
            given.pop("cluster_key", None)
        if others := [flag.name for flag in _CLUSTER if flag.key in given]:
            raise SettingsError(f"--machines describes machines, and {others[0]} is for real ones. Give one of them.")
    settings, load = engine_settings(given), LoadSettings(url="", **given_among([*_LOAD, *TARGETS], given))
    described = read_machines(given["machines"]) if "machines" in given else None
    if plot := given.get("plot"):
        require_plottable(plot)
    if saved := given.get("save_machines"):
        require_writable(saved)
    show_log()
    demand = open_subject(settings, given.get("weights"))
    machines = described or _measured(demand)
    warn_of_other_weights(machines, demand)
    if saved:
        write_whole(saved, as_yaml(machines))
    logging.getLogger("loadstone").setLevel(logging.ERROR)  # What is said of placements that are only tried.
    with tqdm(desc="Simulating", unit=" runs", leave=False, disable=not os.isatty(STDERR)) as bar:
        fixed = {"chunk": given.get("max_num_batched_tokens"), "sequences": given.get("max_num_seqs")}
        found = plan(demand, machines, load, counted="requests" in given, on_trial=bar.update, **fixed)
    command = _command(found, given) if found.outcomes[0].goodput else None
    if given.get("json"):
        workload = given_among([*_LOAD, *TARGETS], asdict(found.load))
        placements = list(map(as_data, found.outcomes))
        report = {"workload": workload, "verdict": verdict(found), "command": command, "placements": placements}
        write_out(json.dumps(report, indent=2) + "\n")
    else:
        text = as_text(demand.name, found, "as described" if described else "as measured now", command)
        write_out(text + "\n")
    if plot:
        write_whole(plot, as_svg(demand.name, found))
    return 0 if command else 1


def _measured(demand: Demand) -> list[Machine]:
    if (cluster := demand.settings.cluster) is None:
        return [this_machine(demand)]
    from loadstone.cluster.opening import open_hosts

    with contextlib.closing(open_hosts(cluster)) as hosts:
        return survey(hosts, demand)


def _command(found: Plan, given: Mapping[str, Any]) -> str:
    """A key is never printed. Words in capitals are for the user to fill in."""
    layout, kept = found.outcomes[0].deployment.layout, given_among(_MODEL, given)
    if layout.kind != ONE_PROCESS:
        kept |= given_among(_CLUSTER, given)
        if "cluster_key" in kept:
            kept |= {"cluster_key": "KEY", "min_workers": len(found.machines) - 1}
        elif "machines" in given and found.machines[1:]:
            kept["ray_address"] = "HOST:PORT"
    values = {name: json.dumps(value) if isinstance(value, dict) else str(value) for name, value in kept.items()}
    flags = [word for name, value in values.items() for word in (f"--{name.replace('_', '-')}", value)]
    flags += ["--device", "cpu"] if any(machine.has_gpu for machine in found.machines) else []
    flags += ["--no-speculation"] if "speculation" in given else []
    # The model as it is stored would not run as planned, and might not fit.
    model = f"MODEL_AS_{given['weights'].upper()}" if "weights" in given else given[MODEL.key]
    return shlex.join(["loadstone", "serve", model, *flags_of(layout), *flags])
