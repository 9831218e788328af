"""A Hugging Face model's settings as GGUF's keys. Only those that llama.cpp obeys for the architecture are written."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from loadstone.checkpoint import Tensor
from loadstone.checkpoint.views import computed
from loadstone.convert.errors import Unconvertible, unconvertible
from loadstone.convert.original import Original
from loadstone.convert.sizes import attentions, inner_sizes, key_heads, recurrent_layers, sizes, windows
from loadstone.convert.translation import as_read_by
from loadstone.convert.turning import STANDING_STILL, Turning
from loadstone.families.registry import Family
from loadstone.families.windows import all_but_every
from loadstone.model.spec import Frequencies, ModelSpec, Rotary, parts_of

_USUAL_PERIODS = {"gemma2": 2, "gemma3": 6, "gpt-oss": 2}
"""The architectures in which llama.cpp has sliding windows, and how often a layer there has none."""
_ANY_HEAD_SIZE = (
    *("llama", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma2", "gemma3", "gemma4"),
    *("gpt-oss", "smollm3", "granite", "glm4", "t5"),
)
_TEXT_SECTIONS = [11, 11, 10, 0]
"""llama.cpp needs them. They share out the pairs among an image's axes, so for text these do as well as any."""
_USUAL_YARN = {"beta_fast": 32, "beta_slow": 1, "truncate": True}


def gguf_settings(original: Original, family: Family) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The keys, and the tensors that stand for rotary settings."""
    spec, name = original.spec, str(family.gguf_architecture)
    values = sizes(spec)
    if name not in _ANY_HEAD_SIZE and values["head_dim"] * values["num_attention_heads"] != values["hidden_size"]:
        raise _beyond_llama_cpp(
            f"llama.cpp's {name} needs heads that share the width evenly, and head_dim is {values['head_dim']}."
        )
    if values["num_decoder_layers"] > values["num_hidden_layers"]:
        raise _beyond_llama_cpp(
            "llama.cpp cannot run a T5 whose decoder has more layers (num_decoder_layers) than its encoder."
        )
    values["attention.value_length"] = values["head_dim"]
    tensors: dict[str, Tensor] = {}
    if any(parts_of(spec, Rotary)):
        turning = Turning.of(original)
        keys, tensors = _rotary(name, turning)
        values |= keys
    if name in _USUAL_PERIODS:
        values |= _windows(name, spec, turning.sliding_layers)
    elif name == "gemma4":
        values |= _gemma4(spec, turning.sliding_layers)
    elif name == "phi3":  # llama.cpp once required the key.
        values["sliding_window"] = 0
    elif name == "starcoder2":  # For Loadstone alone, which without the key assumes the published models' window.
        values["sliding_window"] = windows(spec)[0] or 0
    elif name == "gptneox":
        values["use_parallel_residual"] = spec.layers[0][-1].beside
    if any(recurrent := recurrent_layers(spec)):
        values |= _recurrence(values, recurrent)
    present = {key: value for key, value in values.items() if value is not None}
    return {"general.architecture": name} | as_read_by(family, "gguf", original, present), tensors


def _beyond_llama_cpp(cause: str) -> Unconvertible:
    return unconvertible(cause, "Convert it to safetensors instead.")


def _recurrence(values: dict[str, Any], layers: list[bool]) -> dict[str, Any]:
    if values["linear_key_head_dim"] != values["linear_value_head_dim"]:
        raise _beyond_llama_cpp("llama.cpp needs linear_key_head_dim and linear_value_head_dim to be equal.")
    return {
        "ssm.inner_size": values["linear_num_value_heads"] * values["linear_value_head_dim"],
        "attention.recurrent_layers": layers,
        "rope.dimension_sections": _TEXT_SECTIONS,
    }


def _gemma4(spec: ModelSpec, slides: list[bool]) -> dict[str, Any]:
    layers = attentions(spec)
    own = sum(each.keeps_own for each in layers)
    if len(set(slides)) < 2 or (own < len(layers) and slides[:own][-2:] != [True, False]):
        raise _beyond_llama_cpp(
            "llama.cpp needs layers with and without a window (layer_types), and one of each, in that order, "
            "just before any that share keys and values (num_kv_shared_layers)."
        )
    if spec.head.soft_cap is None:
        raise _beyond_llama_cpp("llama.cpp always caps Gemma 4's logits, and final_logit_softcapping is null.")
    local, full = (layers[slides.index(kind)].head_size for kind in (True, False))
    return {
        **dict.fromkeys(["head_dim", "attention.value_length"], full),
        **dict.fromkeys(["attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"], local),
        "num_key_value_heads": list(map(key_heads, layers)),
        "intermediate_size": inner_sizes(spec),
        "sliding_window": max(filter(None, windows(spec)), default=spec.context_limit),
        "attention.sliding_window_pattern": slides,
    }


def _rotary(architecture: str, turning: Turning) -> tuple[dict[str, Any], dict[str, Tensor]]:
    table, given, context = turning.table, turning.given, turning.context
    keys: dict[str, Any] = {"rope_theta": turning.base, "rope.freq_base_swa": turning.local_base}
    keys["rope.dimension_count"] = 2 * len(turning.plain)
    tables: dict[str, Frequencies] = {}
    gain = table.scale
    if architecture == "gpt-oss" and turning.kind == "yarn":  # Its published files have this, and llama.cpp runs them.
        keys["rope.scaling.yarn_truncate"] = bool(given.get("truncate", True))
        given = {**given, "truncate": True}
    if architecture == "gemma4":
        tables = {"rope_freqs.weight": table.frequencies}
    elif table.long_frequencies and architecture in ("llama", "phi3"):
        tables = {"rope_factors_short.weight": table.frequencies, "rope_factors_long.weight": table.long_frequencies}
        keys |= {"rope.scaling.original_context_length": table.long_after}
        keys |= {"rope.scaling.type": "longrope"} if architecture == "llama" else {}
    elif turning.kind == "linear" and given["factor"] != 1:
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": given["factor"]}
    elif turning.kind == "yarn" and all(given.get(key, usual) == usual for key, usual in _USUAL_YARN.items()):
        original = given.get("original_max_position_embeddings", context)
        factor = given.get("factor", context / original)
        keys |= {"rope.scaling.type": "yarn", "rope.scaling.factor": factor}
        keys |= {"rope.scaling.original_context_length": int(original)}
        gain /= 1 + 0.1 * math.log(max(factor, 1))
    elif turning.kind in ("llama3", "yarn") and architecture == "llama":
        tables = {"rope_freqs.weight": table.frequencies}
    if not math.isclose(gain, 1):
        keys["rope.scaling.attn_factor"] = gain
    return keys, {name: _divisors(name, turning.plain, frequencies) for name, frequencies in tables.items()}


def _divisors(name: str, plain: NDArray[np.float64], frequencies: Frequencies) -> Tensor:
    values = plain / np.maximum(frequencies.values, plain / STANDING_STILL)
    return computed(name, values.shape, lambda: values.astype(np.float32))


def _windows(architecture: str, spec: ModelSpec, slides: list[bool]) -> dict[str, int | None]:
    """Once there is a window, llama.cpp aborts unless some layers have it and some do not."""
    usual_period = _USUAL_PERIODS[architecture]
    if not any(slides):
        if architecture == "gemma3":
            return {}
        slides = list(map(all_but_every(usual_period), range(len(slides))))  # Gemma 2 needs one, so it hides nothing.
    if all(slides):
        raise _beyond_llama_cpp(
            "llama.cpp needs at least one layer without a sliding window, and in layer_types there is none."
        )
    length = max(filter(None, windows(spec)), default=spec.context_limit)
    return {"sliding_window": length, "attention.sliding_window_pattern": _pattern(slides, usual_period)}


def _pattern(slides: list[bool], usual_period: int) -> int | None:
    """GGUF can also list the layers, but some versions of llama.cpp ignore that without a word."""
    for period in (usual_period, *range(2, len(slides) + 1)):
        if slides == list(map(all_but_every(period), range(len(slides)))):
            return None if period == usual_period else period
    raise _beyond_llama_cpp(
        "llama.cpp needs the layers without a window to come at even steps, and in layer_types they do not."
    )
