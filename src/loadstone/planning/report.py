"""A plan as text, as data and as a picture."""

import math
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from loadstone.checkpoint import printable
from loadstone.checkpoint.messages import listing
from loadstone.engine.capacity import size
from loadstone.engine.settings import EngineSettings
from loadstone.load.svg import Panel, figure
from loadstone.planning.layouts import ONE_PROCESS, Layout
from loadstone.planning.search import Outcome, Plan, with_curve
from loadstone.planning.workload import ATTAINMENT

_NAMED_MACHINES = 4


def flags_of(layout: Layout) -> list[str]:
    """Those that differ from the defaults."""
    changed = {name: value for name, value in layout.settings.items() if value != getattr(EngineSettings, name)}
    return [word for name, value in changed.items() for word in (f"--{name.replace('_', '-')}", str(value))]


def verdict(plan: Plan) -> str:
    if not (names := [machine.node.name for machine in plan.machines if machine.has_gpu]):
        return _verdict_on_cpus(plan)
    return (
        f"{_verdict_on_cpus(plan)}\nOnly CPUs were simulated, so the command has --device cpu. Without that flag, "
        f"the GPUs of {listing(names)} are used, which these figures say nothing about."
    )


def _verdict_on_cpus(plan: Plan) -> str:
    best, load = plan.outcomes[0], plan.load
    nodes, trial = best.deployment.nodes, best.at_goodput
    if not best.goodput:
        times = (("--target-ttft", trial.ttft_ms, load.target_ttft), ("--target-tpot", trial.tpot_ms, load.target_tpot))
        missed = " and ".join(f"{flag} to {math.ceil(1.1 * ms)}" for flag, ms, most in times if ms > most) or "both"
        return (
            "No placement meets the targets, even for requests that come alone. "
            f"The nearest is {best.deployment.layout}, at {trial.ttft_ms:,.0f} ms to the first token "
            f"and {trial.tpot_ms:,.1f} ms per token.\n"
            f"Raise {missed}, or use faster machines or a smaller model."
        )
    gives = f"{best.goodput:.3g} requests/s"
    if best.deployment.layout.kind == ONE_PROCESS:
        if len(plan.machines) == 1:
            return f"One process is best, with {gives}: spreading the model over this machine gains nothing."
        return f"One machine is best, with {gives}: spreading the model gains nothing. Run this on {nodes[0].name}."
    alone = next((each.goodput for each in plan.outcomes if each.deployment.layout.kind == ONE_PROCESS), None)
    if alone is None:
        contrast = f"One process is too few: {plan.alone}"
    else:
        contrast = (
            f"That is {best.goodput / alone:.2f} times one process." if alone else "One process misses the targets."
        )
    lead = "One machine is best, with" if len(nodes) == 1 < len(plan.machines) else "The best is"
    return f"{lead} {best.deployment.layout}, for {gives}. {contrast}"


def as_text(name: str, plan: Plan, source: str, command: str | None) -> str:
    weights = plan.outcomes[0].deployment.demand.whole().weights
    facts = [
        ("model", f"{printable(name)}, {size(weights)} of weights"),
        ("machines", f"{_machines_in_words(plan)}; {source}"),
        ("workload", _workload_in_words(plan)),
        ("goodput", f"the highest rate at which {_targets_in_words(plan)}"),
    ]
    rows = [("simulated", "machines", "chunk", "requests/s", "first token, ms", "per token, ms")]
    for outcome in plan.outcomes:
        layout, trial = outcome.deployment.layout, outcome.at_goodput
        figures = (f"{outcome.goodput:.3g}", f"{trial.ttft_ms:,.0f}", f"{trial.tpot_ms:,.1f}")
        rows.append((str(layout), str(len(outcome.deployment.nodes)), str(layout.chunk), *figures))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = ["  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) for row in rows]
    parts = ["\n".join(f"{label:<12}{value}" for label, value in facts), "\n".join(table), verdict(plan)]
    return "\n\n".join([*parts, f"  {command}"] if command else parts)


def as_data(outcome: Outcome) -> dict[str, Any]:
    layout, trial = outcome.deployment.layout, outcome.at_goodput
    return {
        "placement": str(layout),
        "settings": layout.settings,
        "machines": [node.name for node in outcome.deployment.nodes],
        "requests": outcome.workload.settings.requests,
        "goodput": outcome.goodput,
        "ttft_ms": trial.ttft_ms,
        "tpot_ms": trial.tpot_ms,
        "trials": list(map(asdict, outcome.trials)),
    }


def as_svg(name: str, plan: Plan) -> str:
    load, curves = plan.load, [with_curve(outcome) for outcome in plan.outcomes]
    fastest, best = max(curve[-1].rate for curve in curves), plan.outcomes[0].at_goodput
    panels, unit = [], "ms: 90th percentile"
    for title, most, target, field, scale in (
        ("% of requests that meet both targets", 100, 100 * ATTAINMENT, "attainment", 100),
        (f"Time to first token, {unit}", 2 * max(load.target_ttft, best.ttft_ms), load.target_ttft, "ttft_ms", 1),
        (f"Time per token, {unit}", 2 * max(load.target_tpot, best.tpot_ms), load.target_tpot, "tpot_ms", 1),
    ):
        series = [[(trial.rate, scale * getattr(trial, field)) for trial in curve] for curve in curves]
        panel = Panel(title, "requests per second", fastest, max(most, *(points[0][1] for points in series)))
        panel.draw([[(0, target), (panel.x_end, target)]], "target")
        for style, points in zip("abcde", series, strict=False):
            panel.draw([_below(points, panel.y_end)], style)
        panels.append(panel)
    bars = [(f"{each.deployment.layout}: {each.goodput:.3g}", each.goodput) for each in plan.outcomes]
    panels.insert(1, Panel.of_bars("Goodput", "requests per second", bars, "abcde"))
    return figure(f"{printable(name, 60)}, simulated", _workload_in_words(plan), panels)


def _below(points: Sequence[tuple[float, float]], top: float) -> list[tuple[float, float]]:
    """The line, up to where it leaves the panel."""
    for index, (x, y) in enumerate(points):
        if y > top:
            last_x, last_y = points[index - 1]
            return [*points[:index], (last_x + (x - last_x) * (top - last_y) / (y - last_y), top)]
    return list(points)


def _machines_in_words(plan: Plan) -> str:
    machines = plan.machines
    names = ", ".join(printable(each.node.name) for each in machines) if len(machines) <= _NAMED_MACHINES else ""
    cores, memory = sum(each.node.cores for each in machines), sum(each.memory for each in machines)
    return f"{names or len(machines)}, with {cores:,} cores and {size(memory)} free" + " in all" * (len(machines) > 1)


def _workload_in_words(plan: Plan) -> str:
    load = plan.load
    long = f" ({load.long_share:.0%} of {load.long_prompt_tokens:,})" if load.long_share else ""
    return (
        f"{load.requests:,} requests of about {load.prompt_tokens:,} tokens in{long} and {load.output_tokens:,} out, "
        f"Poisson arrivals, seed {load.seed}"
    )


def _targets_in_words(plan: Plan) -> str:
    load = plan.load
    return f"{ATTAINMENT:.0%} begin within {load.target_ttft:g} ms and take at most {load.target_tpot:g} ms per token"
