"""Takes loading's own steps up to the point where it would read weights, and reports what they found."""

import logging
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from loadstone.backends import native
from loadstone.checkpoint import Checkpoint, Tensor, printable
from loadstone.diagnosis.collecting import faults_kept_in, log_kept_in, logging_from
from loadstone.diagnosis.stored import parameter_count, used_tensors
from loadstone.diagnosis.values import non_finite_problem, non_finite_tensors
from loadstone.engine.allowance import budget_of
from loadstone.engine.budget import plan_within, with_smaller_steps
from loadstone.engine.capacity import Plan, size
from loadstone.engine.engine import Engine
from loadstone.engine.holding import device_for, unless_the_cpu_may_serve
from loadstone.engine.in_process import demand_of
from loadstone.engine.inspection import Audited, Findings, open_and_audit
from loadstone.engine.loading import load
from loadstone.engine.settings import EngineSettings
from loadstone.engine.speculation.draft_loading import fit_draft, open_draft
from loadstone.engine.speculation.settings import speculation_of
from loadstone.errors import Problem
from loadstone.model.adapters import rank_of
from loadstone.model.spec import ModelSpec
from loadstone.progress import Progress
from loadstone.resources import available_memory
from loadstone.text import template_origin

if TYPE_CHECKING:
    from loadstone.backends.torch.device import Device


@dataclass
class Share:
    tensors: int = 0
    bytes: int = 0


@dataclass(frozen=True)
class Memory:
    weights: int
    working: int
    cache: int
    """For one whole context."""
    available: int
    weights_in_file: int = 0
    """Beside `weights`, which are in memory."""
    read_per_token: int = 0


@dataclass
class Report:
    """The fields of `loadstone check --json`. None is what a fault kept from being known."""

    model: str
    family: str | None = None
    parameters: int | None = None
    tensor_types: dict[str, Share] | None = None
    head: str | None = None
    template: str | None = None
    context: int | None = None
    memory: Memory | None = None
    non_finite: list[str] | None = None
    notes: list[str] = field(default_factory=list)
    problems: list[Problem] = field(default_factory=list)


def check(settings: EngineSettings, progress: Progress, *, deep: bool) -> Report:
    report, found = Report(str(settings.model)), Findings()
    with log_kept_in(report.notes, logging.INFO), logging_from(logging.INFO):
        device = None
        with faults_kept_in(report.problems):
            native.Machine(settings.threads)
            device = None if settings.cluster else device_for(settings)
        settings.log_those_without_effect(on_torch=device is not None)
        draft, draft_bytes = None, 0
        with faults_kept_in(report.problems):
            if (speculation := speculation_of(settings.speculative_config)) and speculation.model is not None:
                draft = open_draft(speculation, settings, progress, headers_only=True)
        with faults_kept_in(report.problems):
            model = open_and_audit(settings, progress, found, headers_only=not deep)
            if draft:
                draft = fit_draft(draft, model, settings)
                settings, draft_bytes = draft.target_settings, draft.total_bytes
            _add_memory(report, model, settings, device, draft_bytes)
        report.problems = list(dict.fromkeys(report.problems))  # A setting's fault may be found for both models.

    tensors = _add_findings(report, found)
    if deep and found.description and tensors:
        with faults_kept_in(report.problems):
            readable = [tensor for tensor in tensors if tensor.nbytes and tensor.encoding in native.ENCODINGS]
            report.non_finite = non_finite_tensors([*readable, *_of_adapters(found)], progress)
            report.problems += [non_finite_problem(report.non_finite)] if report.non_finite else []
    return report


def load_and_report(
    settings: EngineSettings, progress: Progress, found: Findings | None = None
) -> tuple[Engine, Report]:
    report, found = Report(str(settings.model)), found or Findings()
    with log_kept_in(report.notes, logging.WARNING):
        loaded = load(settings, progress, found)
    _add_findings(report, found)
    report.context = loaded.engine.max_model_len
    report.memory = _memory(loaded.plan)
    return loaded.engine, report


def _add_findings(report: Report, found: Findings) -> list[Tensor] | None:
    """Returns the tensors that were counted."""
    tensors = list(found.checkpoint.tensors.values()) if found.checkpoint else None
    if model := found.description:
        report.family, report.parameters = model.family, parameter_count(model.spec)
        report.head, tensors = _head(model.spec, model.checkpoint), used_tensors(model.spec, model.checkpoint)
    report.tensor_types = None if tensors is None else _by_type(tensors)
    report.notes += [
        f"The adapter {printable(name)} has a rank of {rank_of(each)}, and takes {size(native.adapter_bytes(each))}."
        for name, each in found.adapters.items()
    ]
    report.template = None if found.tokenizer is None else template_origin(found.tokenizer)
    return tensors


def _of_adapters(found: Findings) -> Iterator[Tensor]:
    for name, changes in found.adapters.items():
        tensors = dict.fromkeys(tensor for change in changes.values() for tensor in change.tensors)
        yield from (replace(tensor, name=f"{name}: {tensor.name}") for tensor in tensors)


def _add_memory(
    report: Report, model: Audited, settings: EngineSettings, device: "Device | None", draft_bytes: int
) -> None:
    demand, available = demand_of(model, settings), available_memory() - draft_bytes
    needs, asked = demand.whole(), settings.max_model_len or -1
    report.context = min(asked, needs.context_limit) if asked > 0 else needs.context_length
    if cluster := settings.cluster:
        from loadstone.diagnosis.spread import plan_and_notes  # Slow to import, and one process needs none of it.

        plan, notes = plan_and_notes(demand, cluster)
        report.notes += notes
        if plan:
            report.context = plan.capacity.max_model_len
            report.memory = _memory(plan)
        return
    if device:
        from loadstone.engine.on_device import foresee

        with unless_the_cpu_may_serve(settings):
            *_, plan = foresee(demand, device, draft_bytes)
            report.context, report.memory = plan.capacity.max_model_len, _memory(plan)
            return
    # A model that does not fit still shows what it needs.
    report.memory = Memory(needs.weights, needs.working, needs.cache(report.context), budget_of(settings, available))
    plan = plan_within(demand.with_settings(with_smaller_steps(demand, available)), available, draft_bytes)
    report.context, report.memory = plan.capacity.max_model_len, _memory(plan)


def _memory(plan: Plan) -> Memory:
    needs, overflow = plan.needs, plan.overflow or native.Overflow()
    cache = needs.cache(plan.capacity.max_model_len)
    return Memory(needs.weights, needs.working, cache, plan.available, overflow.weight_bytes, overflow.bytes_per_token)


def _head(spec: ModelSpec, checkpoint: Checkpoint) -> str:
    head = spec.head.linear.weight
    name = head.source(checkpoint.layout).name
    if name not in checkpoint.tensors:
        return f"missing ({name})"
    return f"tied to the embedding ({name})" if head == spec.embedding.table else f"its own tensor ({name})"


def _by_type(tensors: Iterable[Tensor]) -> dict[str, Share]:
    shares: dict[str, Share] = {}
    for tensor in tensors:
        share = shares.setdefault(tensor.encoding, Share())
        share.tensors += 1
        share.bytes += tensor.nbytes
    return dict(sorted(shares.items(), key=lambda entry: -entry[1].bytes))
