"""Gemma 4's settings, layer by layer. config.json gives exceptions to the model's own, and GGUF gives lists."""

from dataclasses import dataclass
from typing import Any

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder, depth_of
from loadstone.families.rotary_settings import local_rotary_settings, rotary_settings
from loadstone.families.scope import Caches
from loadstone.families.windows import all_but_every, layer_windows
from loadstone.model.spec import Sharing

_DEFAULTS = {
    "vocab_size": 262144,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 30,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "global_head_dim": 512,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "sliding_window": 512,
    "tie_word_embeddings": True,
    "vocab_size_per_layer_input": 262144,
    "hidden_size_per_layer_input": 256,
    "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
    },
}
_OF_ONE_LAYER = ("head_dim", "num_key_value_heads")
_IN_WINDOWS = {
    "head_dim": "attention.key_length_swa",
    "attention.value_length": "attention.value_length_swa",
    "rope.dimension_count": "rope.dimension_count_swa",
}


@dataclass(frozen=True)
class LayerSettings:
    decoder: Decoder
    window: int | None
    inner: int
    sharing: Sharing | None


def layer_settings(config: Config) -> list[LayerSettings]:
    config.default_to(**_DEFAULTS)
    config.spell(num_local_experts="num_experts", num_experts_per_tok="top_k_experts")
    config.require("use_bidirectional_attention", "vision")
    config.require("attn_logit_softcapping")
    config.pass_over("num_experts_per_tok", "moe_intermediate_size")  # A dense model's GGUF may have them.
    depth, caches, decoders, layers = depth_of(config), Caches(), dict[str, Decoder](), []
    windows = layer_windows(config, depth, config.size("sliding_window"), all_but_every(6))
    if not config.is_gguf:
        windows[-1] = None  # As transformers has it, whatever the settings say.
    for index, (window, sharing) in enumerate(zip(windows, _sharing(config, windows), strict=True)):
        own = _from_gguf(config, index, depth, window) if config.is_gguf else _from_folder(config, index, window)
        with config.with_own(own):
            if (kind := repr((window, own))) not in decoders:
                turning = local_rotary_settings(config) if window else rotary_settings(config, "full_attention")
                decoders[kind] = Decoder(config, turning, caches=caches)
            is_doubled = config.flag("use_double_wide_mlp") and sharing is not None and sharing.role == "borrows"
            inner = config.size("intermediate_size") * (1 + is_doubled)
        layers.append(LayerSettings(decoders[kind], window, inner, sharing))
    return layers


def _sharing(config: Config, windows: list[int | None]) -> list[Sharing | None]:
    """The last layers each borrow from the latest of their kind that has keys and values of its own."""
    count, kinds = config.count("num_kv_shared_layers", 0), ["sliding" if window else "full" for window in windows]
    first = max(0, len(kinds) - count)
    lenders = {kind: index for index, kind in enumerate(kinds[:first]) if kind in kinds[first:]}
    if lenders.keys() != set(kinds[first:]):
        config.invalid(
            f"The setting {config.key('num_kv_shared_layers')} is {count}, which leaves no layer to share from."
        )
        return [None] * len(kinds)
    lending = [
        Sharing(kind, "lends") if lenders.get(kind) == index else None for index, kind in enumerate(kinds[:first])
    ]
    return [*lending, *(Sharing(kind, "borrows") for kind in kinds[first:])]


def _from_gguf(config: Config, index: int, depth: int, window: int | None) -> dict[str, Any]:
    listed = {name: config.raw(name) for name in ("num_key_value_heads", "intermediate_size")}
    own = {name: each[index] for name, each in listed.items() if isinstance(each, list) and len(each) == depth}
    in_windows = {name: config.raw(key) for name, key in _IN_WINDOWS.items()}
    return own | (in_windows if window else {})


def _from_folder(config: Config, index: int, window: int | None) -> dict[str, Any]:
    if (listed := config.raw("per_layer_config")) is None:
        heads = config.raw("num_global_key_value_heads") if config.flag("attention_k_eq_v") else None
        own = {"head_dim": config.size("global_head_dim"), "num_key_value_heads": heads}
        return {} if window else {name: value for name, value in own.items() if value is not None}

    def fits(value: Any) -> bool:
        return isinstance(value, dict) and all(str(at).isdecimal() and isinstance(it, dict) for at, it in value.items())

    empty: dict[str, Any] = {}
    listed = config.checked("per_layer_config", listed, None, fits, "an object of layers' numbers and settings", empty)
    own = next((each for at, each in listed.items() if str(at).lstrip("0") == str(index).lstrip("0")), empty)
    for name in own.keys() - _OF_ONE_LAYER:
        config.unimplemented(f"per_layer_config.{index}.{name}", own[name])
    return {name: own[name] for name in _OF_ONE_LAYER if name in own}
