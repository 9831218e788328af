"""Finds a checkpoint's family, and has it describe the model."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from loadstone.checkpoint import Checkpoint, Layout
from loadstone.checkpoint.adapter_folder import BASE_KEY
from loadstone.checkpoint.lora import apply_adapter, with_adapters_vocabulary
from loadstone.checkpoint.messages import refusal
from loadstone.checkpoint.quantised import assemble, scheme_problems
from loadstone.errors import CheckpointError, Problem
from loadstone.families.config import Config, shown
from loadstone.families.leftovers import Leftovers
from loadstone.families.naming import renamed, without_vision
from loadstone.families.nearest import nearest
from loadstone.families.registry import families_by_name
from loadstone.model.adapters import AdapterBase
from loadstone.model.spec import ModelSpec


@dataclass(frozen=True)
class Description:
    family: str
    spec: ModelSpec
    checkpoint: Checkpoint
    """With its tensors as the spec names them: renamed, their quantised parts joined, and any adapter applied."""
    problems: tuple[Problem, ...]
    """Settings that are not implemented. The spec still names the right tensors, so the audit can add to these."""
    keys_read: frozenset[str]
    adapter_base: AdapterBase


def describe(checkpoint: Checkpoint) -> Description:
    if checkpoint.adapter and checkpoint.layout == "gguf":
        raise refusal(
            checkpoint.name,
            "The adapter's base is a GGUF, whose tensors are not laid out as PEFT's are.",
            f"Name the base's Hugging Face folder as {BASE_KEY}. It may be quantised with GPTQ, AWQ or FP8. "
            "Or load the GGUF as the model, and the adapter with --lora-modules NAME=PATH.",
        )
    checkpoint = with_adapters_vocabulary(checkpoint)
    name = _family_name(checkpoint)
    family = families_by_name(checkpoint.layout)[name]
    tensors, problems = assemble(replace(checkpoint, tensors=without_vision(checkpoint.tensors, family.naming)))
    if checkpoint.layout == "hf":
        tensors, clashes = renamed(tensors, family.naming)
        problems += clashes

    def read() -> tuple[Config, ModelSpec]:
        config = Config(replace(checkpoint, tensors=tensors), name)
        spec = family.describe(config)
        config.refuse_unread()
        if not config.describes_tensors:
            raise CheckpointError(f"{checkpoint.name} ({name})", [*config.problems, *problems])
        return config, spec

    config, spec = read()
    leftovers = Leftovers.of(family.naming, config, spec)
    tensors = leftovers.dropped_from(tensors)
    if checkpoint.adapter:
        tensors, faults = apply_adapter(checkpoint.adapter, tensors, leftovers.in_adapter, config.ties)
        problems += faults
        config, spec = read()  # An adapter can untie a head.
        leftovers = Leftovers.of(family.naming, config, spec)
        tensors = leftovers.dropped_from(tensors)
    keys_read = frozenset({*config.keys_read, _family_key(checkpoint.layout), "quantization_config"})
    base = AdapterBase(spec, checkpoint.layout, tensors, leftovers.in_adapter, config.ties)
    return Description(name, spec, replace(checkpoint, tensors=tensors), (*config.problems, *problems), keys_read, base)


def settings_problems(settings: Mapping[str, Any], layout: Layout) -> list[Problem]:
    """What is known without tensors, and so before a model is downloaded."""
    return _unknown_family(settings, layout) + scheme_problems(settings)


def _family_name(checkpoint: Checkpoint) -> str:
    settings, layout = checkpoint.settings, checkpoint.layout
    name, unknown = str(settings.get(_family_key(layout))), _unknown_family(settings, layout)
    if unknown and checkpoint.tensors:
        is_wrapper = layout == "gguf" or "text_config" in settings
        families = (
            (key, each) for key, each in families_by_name(layout).items() if is_wrapper or not each.naming.has_vision
        )
        joined = replace(checkpoint, tensors=assemble(checkpoint)[0])
        likeness = nearest(joined, name, {key: (each.describe, each.naming) for key, each in families})
        unknown = [replace(each, cause=f"{each.cause} {likeness}") for each in unknown]
    if problems := unknown + scheme_problems(settings):
        raise CheckpointError(checkpoint.name, problems)
    return name


def _unknown_family(settings: Mapping[str, Any], layout: Layout) -> list[Problem]:
    key, known = _family_key(layout), families_by_name(layout)
    if isinstance(family := settings.get(key), str) and family in known:
        return []
    found = f"Its settings have no {key}" if family is None else f"Its architecture ({key}) is {shown(family)}"
    fix = (
        f"Use a model of one of those families. If this is one under another name, "
        f'pass --hf-overrides \'{{"{key}": "NAME"}}\', and compare the answers with `loadstone verify`.'
    )
    return [Problem(f"{found}, and Loadstone runs these: {', '.join(known)}.", fix)]


def _family_key(layout: Layout) -> str:
    return "general.architecture" if layout == "gguf" else "model_type"
