"""What both directions share: settings under a layout's names, and the tensors that new settings call for."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from loadstone.checkpoint import Checkpoint, Layout, Tensor
from loadstone.convert.arrange import arranged
from loadstone.convert.errors import Unconvertible
from loadstone.convert.matching import Matching
from loadstone.convert.original import Original
from loadstone.errors import Problem
from loadstone.families import describe
from loadstone.families.config import Config
from loadstone.families.registry import FAMILIES, Family

# What a user knows each field of the spec as.
_SETTINGS = {
    "window": "the sliding window (sliding_window, layer_types)",
    "frequencies": "the rotary scaling (rope_scaling, rope_parameters)",
    "long_frequencies": "the rotary scaling (rope_scaling, rope_parameters)",
    "long_after": "the rotary scaling (rope_scaling, rope_parameters)",
    "rotary": "the layers without rotary positions (no_rope_layers)",
    "bias": "biases (attention_bias, mlp_bias, qkv_bias, use_bias)",
    "activation": "the activation function (hidden_act, activation_function, feed_forward_proj)",
    "soft_cap": "the soft caps (attn_logit_softcapping, final_logit_softcapping)",
    "normalised": "the experts' weights (norm_topk_prob)",
    "body": "dense layers among those with experts (mlp_only_layers, decoder_sparse_step)",
    "buckets": "the reach of the position bias (relative_attention_max_distance)",
    "shared": "a head or an embedding that is not tied (tie_word_embeddings)",
    "scale": "the scale of the head (tie_word_embeddings) or of the rotary table",
}


def family_of(original: Original) -> Family:
    is_gguf = original.checkpoint.layout == "gguf"
    return next(
        each for each in FAMILIES if (each.gguf_architecture if is_gguf else each.model_type) == original.family
    )


def config_of(family: Family, checkpoint: Checkpoint) -> Config:
    """The settings with the family's defaults and spellings, and a record of those that it reads."""
    config = Config(checkpoint, (family.gguf_architecture or "") if checkpoint.layout == "gguf" else family.model_type)
    family.describe(config)
    return config


def as_read_by(family: Family, layout: Layout, original: Original, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that the family reads in this layout, under its own keys for them."""
    config = config_of(family, sketch(original, layout, {}, {}))
    spelled = {config.key(name): value for name, value in values.items()}
    # Some are read only if others are there, such as the sizes of experts.
    read = config.keys_read | config_of(family, sketch(original, layout, spelled, {})).keys_read
    return {key: value for key, value in spelled.items() if key in read}


def sketch(
    original: Original, layout: Layout, settings: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> Checkpoint:
    """An output that is not written yet. `tensors` need only hold those whose presence is a setting."""
    generation = original.checkpoint.generation if layout == "hf" else {}
    return Checkpoint(original.checkpoint.name, layout, original.checkpoint.path, settings, generation, tensors)


def translated(original: Original, output: Checkpoint, form: str) -> dict[str, Tensor]:
    """The output's tensors. It is read back as any checkpoint is, and refused unless its arithmetic is the same."""
    model = describe(output)
    matching = Matching(original.spec, original.values, model.spec, output.tensors)
    problems = [_lost(field, old, output.layout, form) for field, (old, _) in matching.differences.items()]
    if problems := list(dict.fromkeys([*model.problems, *problems])):
        raise Unconvertible(problems)
    tensors = arranged(matching.values, output.layout)
    if output.layout == original.checkpoint.layout:
        # Those that stay as they are come whole, with their type and with any rows that no weight uses.
        names = {weight: weight.source(output.layout).name for weight in model.spec.weights}
        changed = {name for weight, name in names.items() if matching.values[weight] is not original.values.get(weight)}
        kept = [name for name in dict.fromkeys(names.values()) if name not in changed]
        tensors |= {name: replace(original.checkpoint.tensors[name], name=name) for name in kept}
    return tensors


def _lost(field: str, old: Any, layout: Layout, form: str) -> Problem:
    fix = "Convert it to safetensors instead." if layout == "gguf" else "Keep it as GGUF, or use its original folder."
    if field == "window" and old and layout == "gguf":
        fix = (
            f"Within {old} tokens the window hides nothing, so a model with that context is exact: pass "
            f"--hf-overrides '{{\"max_position_embeddings\": {old}}}'. Or convert it to safetensors."
        )
    return Problem(f"{form} cannot express {_SETTINGS.get(field, f'the {field} of its layers')} of this model.", fix)
