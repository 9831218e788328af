"""Opens a checkpoint and finds all of its faults, without reading its weights."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

from loadstone.backends import native
from loadstone.checkpoint import Checkpoint, Tensor, open_adapter_alone, open_checkpoint, printable
from loadstone.checkpoint.adapter_folder import BASE_KEY
from loadstone.checkpoint.stamps import Opened
from loadstone.engine.cache_types import cache_type, log_cache_type
from loadstone.engine.defaults import ModelDefaults, model_defaults
from loadstone.engine.quantization import mix_asked_for, quantised_as_asked, require_stored_as_named
from loadstone.engine.settings import EngineSettings, Location
from loadstone.errors import CheckpointError, Problem, SettingsError
from loadstone.families import Description, describe, settings_problems
from loadstone.model.adapters import AdapterBase, Changes, rank_of
from loadstone.model.audit import audit
from loadstone.model.binding import bind
from loadstone.model.spec import ModelSpec, Weight
from loadstone.progress import Progress, no_progress
from loadstone.text import Tokenizer, tokenizer_of

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Audited:
    """What outlives the checkpoint's headers, which for a GGUF hold the whole vocabulary."""

    name: str
    spec: ModelSpec
    tensors: Mapping[Weight, Tensor]
    tokenizer: Tokenizer
    defaults: ModelDefaults
    adapter_base: AdapterBase
    adapters: Mapping[str, Changes]
    """Those of lora_modules, by name."""
    files: Opened
    adapter_files: Opened
    """They may change once they are loaded, while the base's can be needed again."""


@dataclass
class Findings:
    """What is learnt on the way, for a caller that wants it even when the model is refused."""

    checkpoint: Checkpoint | None = None
    description: Description | None = None
    tokenizer_checkpoint: Checkpoint | None = None
    tokenizer: Tokenizer | None = None
    adapters: dict[str, Changes] = field(default_factory=dict)
    """Those of lora_modules that have no fault."""


def open_and_audit(
    settings: EngineSettings, progress: Progress, found: Findings | None = None, *, headers_only: bool = False
) -> Audited:
    """With `headers_only`, the weights of a hub model are not downloaded, and its tensors cannot be read."""
    _refuse_before_downloading(settings)
    opened = partial(
        open_checkpoint,
        settings.model,
        revision=settings.revision,
        download_dir=settings.download_dir,
        overrides=settings.hf_overrides,
        progress=progress,
    )
    try:
        checkpoint = opened(approve=_approve, headers_only=headers_only)
    except _NotWorthDownloading as refused:
        raise _from_headers(str(settings.model), refused.problems, opened) from None
    return audit_opened(checkpoint, settings, found or Findings(), progress, headers_only=headers_only)


def audit_opened(
    checkpoint: Checkpoint,
    settings: EngineSettings,
    found: Findings,
    progress: Progress = no_progress,
    *,
    headers_only: bool = False,
) -> Audited:
    found.checkpoint, files = checkpoint, Opened(checkpoint.files)
    require_stored_as_named(settings, checkpoint)
    defaults = model_defaults(checkpoint.generation, settings)

    try:
        found.description = model = _described(checkpoint, settings)
        name = f"{checkpoint.name} ({model.family})"
        problems = [*model.problems, *audit(model.spec, model.checkpoint, native.ENCODINGS), *defaults.problems]
    except CheckpointError as error:
        name, problems = error.model, [*error.problems, *defaults.problems]
    try:
        found.tokenizer_checkpoint = _holder_of_tokenizer(checkpoint, settings, headers_only)
        found.tokenizer = tokenizer = tokenizer_of(found.tokenizer_checkpoint, chat_template=settings.chat_template)
    except CheckpointError as error:
        problems += error.problems
    base, adapter_files = found.description.adapter_base if found.description else None, Opened()
    for label, location in (settings.lora_modules or {}).items():
        try:
            found.adapters[label] = audit_adapter(location, base, settings, progress, headers_only, adapter_files)
        except CheckpointError as error:
            whose = f"{printable(label)} ({printable(location)})"
            problems += [Problem(f"In the adapter {whose}: {each.cause}", each.fix) for each in error.problems]
    if problems:
        raise CheckpointError(name, problems)
    tensors = quantised_as_asked(settings, checkpoint, model.family, model.spec, bind(model.spec, model.checkpoint))
    log_cache_type(settings.kv_cache_dtype)
    spec = model.spec.with_cache_type(cache_type(settings.kv_cache_dtype))
    return Audited(name, spec, tensors, tokenizer, defaults, model.adapter_base, found.adapters, files, adapter_files)


def audit_adapter(
    location: Location,
    base: AdapterBase | None,
    settings: EngineSettings,
    progress: Progress = no_progress,
    headers_only: bool = False,
    files: Opened | None = None,
) -> Changes:
    """Without a base, which its own faults may keep from being known, only the adapter's files are checked."""
    adapter = open_adapter_alone(
        location, download_dir=settings.download_dir, progress=progress, headers_only=headers_only
    )
    if files:
        files.add(tensor.file for tensor in adapter.tensors.values())
    changes, problems = base.fit(adapter) if base else ({}, [])
    if settings.max_lora_rank and (rank := rank_of(changes)) > settings.max_lora_rank:
        cause = f"The adapter has a rank of {rank}, and max_lora_rank is {settings.max_lora_rank}."
        problems.append(Problem(cause, "Raise max_lora_rank, or leave it out: any rank runs."))
    if problems:
        raise CheckpointError(str(location), problems)
    return changes


def _refuse_before_downloading(settings: EngineSettings) -> None:
    if settings.memory_gb is not None and settings.cluster:
        raise SettingsError(
            "memory_gb is for a model in one process, and workers keep all of their weights in memory. Leave it out: "
            "each worker uses what its machine or container has free."
        )
    mix_asked_for(settings)
    cache_type(settings.kv_cache_dtype)


@dataclass
class _NotWorthDownloading(Exception):
    problems: list[Problem]


def _approve(settings: Mapping[str, object]) -> None:
    if problems := settings_problems(settings, "gguf" if "general.architecture" in settings else "hf"):
        raise _NotWorthDownloading(problems)


def _from_headers(name: str, problems: list[Problem], opened: Callable[..., Checkpoint]) -> CheckpointError:
    """The same refusal with what the tensors' names add to it, if they can be had."""
    try:
        checkpoint = opened(headers_only=True)
    except CheckpointError as error:
        return CheckpointError(name, [*problems, *error.problems])
    try:
        describe(checkpoint)
    except CheckpointError as error:
        problems = list(error.problems)
    return CheckpointError(name, problems)


def _described(checkpoint: Checkpoint, settings: EngineSettings) -> Description:
    model = describe(checkpoint)
    for key, value in (settings.hf_overrides or {}).items():
        if value is not None and key not in model.keys_read and not (checkpoint.adapter and key == BASE_KEY):
            logger.warning(
                "hf_overrides sets %s, which is not part of the %s architecture.", printable(key), model.family
            )
    return model


def _holder_of_tokenizer(checkpoint: Checkpoint, settings: EngineSettings, headers_only: bool) -> Checkpoint:
    if settings.tokenizer is None:
        return checkpoint
    return open_checkpoint(
        settings.tokenizer, download_dir=settings.download_dir, weights=False, headers_only=headers_only
    )
