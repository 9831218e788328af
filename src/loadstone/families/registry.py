"""Finds a checkpoint's family, and has it describe the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoint import Checkpoint, Layout
from loadstone.errors import CheckpointError, Problem
from loadstone.families.config import Config, shown
from loadstone.families.llama import llama
from loadstone.families.qwen import qwen2, qwen3
from loadstone.model.spec import ModelSpec

FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {"llama": llama, "qwen2": qwen2, "qwen3": qwen3}


@dataclass(frozen=True)
class Description:
    family: str
    spec: ModelSpec
    problems: tuple[Problem, ...]
    """Settings that are not implemented. The spec still names the right tensors, so the audit can add to these."""
    keys_read: frozenset[str]


def describe(checkpoint: Checkpoint) -> Description:
    family = require_known_family(checkpoint.name, checkpoint.settings, checkpoint.layout)
    config = Config(checkpoint, family)
    spec = FAMILIES[family](config)
    config.refuse_unread()
    if not config.describes_tensors:
        raise CheckpointError(f"{checkpoint.name} ({family})", config.problems)
    return Description(
        family, spec, tuple(config.problems), frozenset({*config.keys_read, _family_key(checkpoint.layout)})
    )


def require_known_family(model: str, settings: Mapping[str, Any], layout: Layout = "hf") -> str:
    """The family's name. This needs no weights, so it can refuse a model before they are downloaded."""
    key, problems = _family_key(layout), []
    family = settings.get(key)
    if not isinstance(family, str) or family not in FAMILIES:
        found = f"Its settings have no {key}" if family is None else f"Its architecture ({key}) is {shown(family)}"
        problems.append(
            Problem(
                f"{found}, and Loadstone runs these: {', '.join(FAMILIES)}.",
                f"Use a model of one of those families. If this is one under another name, "
                f'pass --hf-overrides \'{{"{key}": "llama"}}\'.',
            )
        )
    if quantisation := settings.get("quantization_config"):
        method = quantisation.get("quant_method") if isinstance(quantisation, dict) else quantisation
        problems.append(
            Problem(
                f"Its weights are quantised with {shown(method)} (quantization_config), which Loadstone cannot run.",
                "Use the model's unquantised weights, or a GGUF of it.",
            )
        )
    if problems:
        raise CheckpointError(model, problems)
    return str(family)


def _family_key(layout: Layout) -> str:
    return "general.architecture" if layout == "gguf" else "model_type"
