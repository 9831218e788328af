"""Finds a checkpoint's family, and has it describe the model."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from loadstone.checkpoint import Checkpoint, Layout
from loadstone.checkpoint.adapter_folder import BASE_KEY
from loadstone.checkpoint.lora import apply_adapter, with_adapters_vocabulary
from loadstone.checkpoint.messages import refusal
from loadstone.checkpoint.quantised import assemble, scheme_problems
from loadstone.errors import CheckpointError, Problem
from loadstone.families.config import Config, shown
from loadstone.families.gemma import gemma2, gemma3
from loadstone.families.gemma4 import gemma4
from loadstone.families.glm4 import glm4
from loadstone.families.gpt2 import gpt2
from loadstone.families.gpt_neox import gpt_neox
from loadstone.families.gpt_oss import gpt_oss
from loadstone.families.granite import granite
from loadstone.families.leftovers import Leftovers
from loadstone.families.llama import llama
from loadstone.families.mistral import mistral, mixtral
from loadstone.families.naming import ROTARY_BUFFERS, Naming, renamed, without_vision
from loadstone.families.nearest import nearest
from loadstone.families.olmo2 import olmo2
from loadstone.families.opt import opt
from loadstone.families.phi3 import phi3
from loadstone.families.qwen import qwen2, qwen2_moe, qwen3, qwen3_moe
from loadstone.families.qwen3_5 import qwen3_5, qwen3_5_moe
from loadstone.families.smollm3 import smollm3
from loadstone.families.starcoder2 import starcoder2
from loadstone.families.t5 import t5
from loadstone.model.adapters import AdapterBase
from loadstone.model.spec import ModelSpec

_LLAMA = Naming("model.", ("embed_tokens.", "layers.", "norm.", "rotary_emb"))
_QWEN3_5 = replace(_LLAMA, leftovers=rf"{ROTARY_BUFFERS}|(model\.)?mtp\..*")  # A layer that predicts further tokens.
_GEMMA4 = replace(_LLAMA, tops=(*_LLAMA.tops, "embed_tokens_per_layer.", "per_layer_"))
_NEOX = Naming(
    "gpt_neox.",
    ("embed_in.", "layers.", "final_layer_norm.", "rotary_emb"),
    rf"{ROTARY_BUFFERS}|.*\.attention\.(masked_)?bias",
    head="embed_out.",
)
_GPT2 = Naming("transformer.", ("wte.", "wpe.", "h.", "ln_f."), r"transformer\.h\.\d+\.attn\.(masked_)?bias")
_OPT = Naming("model.", ("decoder.",), r"model\.decoder\.version")
_T5 = Naming(
    "",
    ("shared.", "encoder.", "decoder."),
    r"shared\.weight|decoder\.block\.0\.layer\.1\.EncDecAttention\.relative_attention_bias\.weight"
    r"|dec\.blk\.0\.cross_attn_rel_b\.weight",
)


@dataclass(frozen=True)
class Family:
    model_type: str
    gguf_architecture: str | None
    describe: Callable[[Config], ModelSpec]
    naming: Naming = _LLAMA


def _with_wrapper(model_type: str, text: Family, tied: bool) -> tuple[Family, Family]:
    """A multimodal model, of which the text model runs, and that one by itself."""

    def unwrapped(config: Config) -> ModelSpec:
        if not config.is_gguf:
            config.unwrap("text_config", tied)
        return text.describe(config)

    return Family(model_type, text.gguf_architecture, unwrapped, replace(text.naming, has_vision=True)), text


FAMILIES = (
    Family("llama", "llama", llama),
    Family("qwen2", "qwen2", qwen2),
    Family("qwen2_moe", "qwen2moe", qwen2_moe),
    Family("qwen3", "qwen3", qwen3),
    Family("qwen3_moe", "qwen3moe", qwen3_moe),
    *_with_wrapper("qwen3_5", Family("qwen3_5_text", "qwen35", qwen3_5, _QWEN3_5), tied=False),
    *_with_wrapper("qwen3_5_moe", Family("qwen3_5_moe_text", "qwen35moe", qwen3_5_moe, _QWEN3_5), tied=False),
    Family("mistral", "llama", mistral),
    Family("mixtral", "llama", mixtral),
    Family("phi3", "phi3", phi3),
    Family("gemma2", "gemma2", gemma2),
    *_with_wrapper("gemma3", Family("gemma3_text", "gemma3", gemma3), tied=True),
    *_with_wrapper("gemma4", Family("gemma4_text", "gemma4", gemma4, _GEMMA4), tied=True),
    Family("gpt_oss", "gpt-oss", gpt_oss),
    Family("smollm3", "smollm3", smollm3),
    Family("olmo2", "olmo2", olmo2),
    Family("granite", "granite", granite),
    Family("starcoder2", "starcoder2", starcoder2),
    Family("glm4", "glm4", glm4),
    Family("gpt_neox", "gptneox", gpt_neox, _NEOX),
    Family("gpt2", "gpt2", gpt2, _GPT2),
    Family("opt", None, opt, _OPT),
    Family("t5", "t5", t5, _T5),
)
"""Where several share a GGUF architecture, the first reads it."""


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
    family = _by_name(checkpoint.layout)[name]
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
        families = ((key, each) for key, each in _by_name(layout).items() if is_wrapper or not each.naming.has_vision)
        joined = replace(checkpoint, tensors=assemble(checkpoint)[0])
        likeness = nearest(joined, name, {key: (each.describe, each.naming) for key, each in families})
        unknown = [replace(each, cause=f"{each.cause} {likeness}") for each in unknown]
    if problems := unknown + scheme_problems(settings):
        raise CheckpointError(checkpoint.name, problems)
    return name


def _unknown_family(settings: Mapping[str, Any], layout: Layout) -> list[Problem]:
    key, known = _family_key(layout), _by_name(layout)
    if isinstance(family := settings.get(key), str) and family in known:
        return []
    found = f"Its settings have no {key}" if family is None else f"Its architecture ({key}) is {shown(family)}"
    fix = (
        f"Use a model of one of those families. If this is one under another name, "
        f'pass --hf-overrides \'{{"{key}": "NAME"}}\', and compare the answers with `loadstone verify`.'
    )
    return [Problem(f"{found}, and Loadstone runs these: {', '.join(known)}.", fix)]


def _by_name(layout: Layout) -> dict[str, Family]:
    families: dict[str, Family] = {}
    for family in FAMILIES:
        if name := family.gguf_architecture if layout == "gguf" else family.model_type:
            families.setdefault(name, family)
    return families


def _family_key(layout: Layout) -> str:
    return "general.architecture" if layout == "gguf" else "model_type"
