"""From settings to a running engine. Everything that can be refused is refused before the weights are read."""

import logging
import weakref
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from loadstone.backends import native
from loadstone.checkpoint.stamps import Opened
from loadstone.cluster.lanes import Fleet
from loadstone.engine.adapters import AdapterLibrary
from loadstone.engine.capacity import Plan
from loadstone.engine.engine import Engine
from loadstone.engine.holding import Beside, device_for, hold
from loadstone.engine.in_process import demand_of
from loadstone.engine.inspection import Audited, Findings, audit_adapter, open_and_audit
from loadstone.engine.requests import RequestMaker
from loadstone.engine.settings import EngineSettings, Location
from loadstone.engine.speculation.settings import speculation_of
from loadstone.engine.speculation.speculator import Speculator
from loadstone.engine.stepping import new_scheduler
from loadstone.errors import CheckpointError
from loadstone.model.adapters import Changes
from loadstone.progress import Progress, no_progress
from loadstone.text import end_token_ids

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Loaded:
    engine: Engine
    plan: Plan
    adapters: AdapterLibrary | None
    """Loads further adapters, if the settings allow any."""


class Holder(Protocol):
    """Of the weights: this process, or workers."""

    @property
    def fleet(self) -> Fleet: ...

    @property
    def plan(self) -> Plan: ...

    def add_adapter(self, number: int, changes: Changes, name: str) -> None: ...

    def drop_adapter(self, number: int) -> None: ...


def load_engine(settings: EngineSettings, progress: Progress = no_progress) -> Engine:
    return load(settings, progress).engine


def load(settings: EngineSettings, progress: Progress = no_progress, found: Findings | None = None) -> Loaded:
    cluster = settings.cluster
    device = None if cluster else device_for(settings)
    if cluster is None:
        settings.log_those_without_effect(on_torch=device is not None)
    speculation = speculation_of(settings.speculative_config)
    has_draft = speculation is not None and speculation.model is not None
    machine = native.Machine(1 if cluster and not has_draft else settings.threads)
    if speculation and has_draft:
        from loadstone.engine.speculation.draft_loading import fit_draft, load_draft, open_draft

        opened = open_draft(speculation, settings, progress)
        draft = fit_draft(opened, model := open_and_audit(settings, progress, found), settings)
        (drafting, beside), settings = load_draft(draft, device, machine, progress), draft.target_settings
    else:
        model, drafting, beside = open_and_audit(settings, progress, found), None, Beside()
    speculator = Speculator(speculation, drafting) if speculation else None
    adapters = dict(enumerate(model.adapters.values(), 1))
    if cluster is None:
        holder = hold(model, settings, device, machine, adapters, progress, beside)
        return _served(model, holder.settings, holder, speculator)
    from loadstone.engine.spreading import Spread

    spread = Spread(demand_of(model, settings), cluster, adapters, progress)
    try:
        loaded = _served(model, spread.settings, spread, speculator)
        weakref.finalize(loaded.engine, spread.fleet.abandon).atexit = False
    except BaseException:
        spread.fleet.close()
        raise
    return loaded


def _served(model: Audited, settings: EngineSettings, holder: Holder, speculator: Speculator | None) -> Loaded:
    model.files.require_unchanged()
    model.adapter_files.require_unchanged()
    spec, base = model.spec, model.adapter_base
    context, numbers = holder.plan.capacity.max_model_len, {name: n for n, name in enumerate(model.adapters, 1)}

    def add_adapter(number: int, location: Location) -> None:
        holder.add_adapter(number, audit_adapter(location, base, settings, files=(files := Opened())), str(location))
        try:
            files.require_unchanged()
        except CheckpointError:
            holder.drop_adapter(number)
            raise

    end_ids = model.defaults.end_ids | end_token_ids(model.tokenizer)
    engine = Engine(
        settings=settings,
        fleet=holder.fleet,
        new_scheduler=partial(new_scheduler, spec, settings),
        tokenizer=model.tokenizer,
        requests=RequestMaker(
            model.tokenizer, spec.vocab_size, context, end_ids, settings, encoder_decoder=spec.encoder is not None
        ),
        sampling_defaults=model.defaults.sampling_within(spec.vocab_size),
        max_model_len=context,
        speculator=speculator,
    )
    engine.requests.adapters |= numbers
    if settings.max_loras and settings.max_loras < len(numbers):
        logger.warning("max_loras has no effect on lora_modules: all stay loaded, and any number may share a batch.")
    if not (settings.enable_lora or numbers):
        return Loaded(engine, holder.plan, None)
    return Loaded(engine, holder.plan, AdapterLibrary(settings, numbers, add_adapter, holder.drop_adapter))
