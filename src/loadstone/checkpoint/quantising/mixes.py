"""Which type each matrix gets, by its GGUF name. The choices are llama.cpp's, so that a mix means the same."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from loadstone.checkpoint.encodings import BLOCKS, FLOATS

_Choice = Callable[[int, int], str | None]
"""Given a matrix's place among those of its role, and their number: its type, or None for the mix's own."""


def _first(count: Callable[[int], int], encoding: str, others: str | None = None) -> _Choice:
    return lambda place, total: encoding if place < count(total) else others


def _all(encoding: str | None) -> _Choice:
    return lambda place, total: encoding


def _ends_and_every_third(place: int, total: int) -> str | None:
    return "Q6_K" if not total // 8 <= place < 7 * total // 8 or (place - total // 8) % 3 == 2 else None


@dataclass(frozen=True)
class Mix:
    file_type: int
    """The value of general.file_type."""
    encoding: str
    values: _Choice | None = None
    down: _Choice | None = None
    attention_output: str | None = None


MIXES = {
    "F32": Mix(0, "F32"),
    "F16": Mix(1, "F16"),
    "BF16": Mix(32, "BF16"),
    "Q8_0": Mix(7, "Q8_0"),
    "Q6_K": Mix(18, "Q6_K"),
    "Q5_K_M": Mix(17, "Q5_K", _ends_and_every_third, _ends_and_every_third),
    "Q5_K_S": Mix(16, "Q5_K"),
    "Q4_K_M": Mix(15, "Q4_K", _ends_and_every_third, _ends_and_every_third),
    "Q4_K_S": Mix(14, "Q4_K", _first(lambda _: 4, "Q5_K"), _first(lambda total: total // 8, "Q5_K")),
    "Q3_K_L": Mix(13, "Q3_K", _all("Q5_K"), _all("Q5_K"), "Q5_K"),
    "Q3_K_M": Mix(
        12, "Q3_K", _first(lambda _: 2, "Q5_K", "Q4_K"), _first(lambda total: total // 16, "Q5_K", "Q4_K"), "Q4_K"
    ),
    "Q3_K_S": Mix(11, "Q3_K"),
    "Q2_K": Mix(10, "Q2_K", _all("Q3_K"), _all("Q3_K"), "Q3_K"),
    "Q5_1": Mix(9, "Q5_1"),
    "Q5_0": Mix(8, "Q5_0"),
    "Q4_1": Mix(3, "Q4_1"),
    "Q4_0": Mix(2, "Q4_0"),
}
SHORT_NAMES = {"Q5_K": "Q5_K_M", "Q4_K": "Q4_K_M", "Q3_K": "Q3_K_M"}

# For rows that are no multiple of 256 values.
SMALL_BLOCKS = {"Q2_K": "Q4_0", "Q3_K": "Q4_0", "Q4_K": "Q5_0", "Q5_K": "Q5_1", "Q6_K": "Q8_0"}
_KEPT_WHOLE = (
    *("ffn_gate_inp.weight", "ffn_gate_inp_shexp.weight", "position_embd.weight", "attn_rel_b.weight"),
    *("ssm_conv1d.weight", "per_layer_model_proj.weight", ".bias"),
)
_VALUES = ("attn_v.weight", "attn_qkv.weight", "attn_qkv_gate.weight")


@dataclass(frozen=True)
class Proportions:
    """What a mix asks about a model."""

    family: str
    layers: int
    experts: int
    heads_per_group: int

    @classmethod
    def of_gguf(cls, metadata: Mapping[str, Any]) -> "Proportions":
        family = metadata["general.architecture"]
        layers, heads = metadata[f"{family}.block_count"], metadata[f"{family}.attention.head_count"]
        kv_heads = metadata.get(f"{family}.attention.head_count_kv")
        group = heads // ((kv_heads[0] if isinstance(kv_heads, list) else kv_heads) or heads)
        return cls(family, layers, metadata.get(f"{family}.expert_count") or 0, group)

    @property
    def is_70b(self) -> bool:
        grouped_llama = self.family in ("llama", "mistral", "mixtral") and self.heads_per_group > 1
        return self.layers == 80 and (self.family == "qwen2" or grouped_llama)


def is_kept_whole(name: str, shape: tuple[int, ...]) -> bool:
    """Vectors, routers and positions stay F32: they are small, and llama.cpp's operations on them need it."""
    return len(shape) < 2 or name.endswith(_KEPT_WHOLE)


def mixed_encodings(name: str, shapes: Mapping[str, tuple[int, ...]], model: Proportions) -> dict[str, str]:
    """The type of each tensor in the mix of that name."""
    mix = MIXES[name]
    in_order = sorted(shapes, key=_layer_then_name)
    values = [tensor for tensor in in_order if tensor.endswith(_VALUES)]
    downs = [tensor for tensor in in_order if "ffn_down" in tensor and tensor.endswith(".weight")]
    head = "output.weight" if "output.weight" in shapes else "token_embd.weight"

    def chosen(tensor: str) -> str | None:
        if tensor == head or (head, tensor) == ("token_embd.weight", "per_layer_token_embd.weight"):
            return "Q8_0" if mix.encoding == "Q8_0" else "Q6_K"
        if tensor.endswith((*_VALUES, "attn_k.weight")) and model.experts == 8:
            return "Q8_0"
        if tensor.endswith(_VALUES):
            if name == "Q2_K" and model.heads_per_group >= 4:
                return "Q5_K" if model.is_70b else "Q4_K"
            usual = (mix.values and mix.values(values.index(tensor), len(values))) or mix.encoding
            return "Q5_K" if model.is_70b and usual in ("Q3_K", "Q4_K") else usual
        if mix.down and tensor in downs:
            return mix.down(_layer_then_name(tensor)[0] if model.experts > 1 else downs.index(tensor), model.layers)
        if tensor.endswith("attn_output.weight"):
            if model.experts == 8:
                return "Q5_K" if mix.encoding in ("Q2_K", "Q3_K", "Q4_K") and name != "Q3_K_L" else None
            return mix.attention_output
        return None

    def encoding(tensor: str, shape: tuple[int, ...]) -> str:
        if is_kept_whole(tensor, shape):
            return "F32"
        if mix.encoding in FLOATS:
            return mix.encoding
        wanted = chosen(tensor) or mix.encoding
        options = (wanted, SMALL_BLOCKS.get(wanted, wanted), "F16")
        return next(option for option in options if shape[-1] % BLOCKS[option].values == 0)

    return {tensor: encoding(tensor, shape) for tensor, shape in shapes.items()}


def _layer_then_name(tensor: str) -> tuple[int, str]:
    """T5's names do not start with their layer, so they are counted as text sorts them."""
    layer = re.match(r"blk\.(\d+)\.", tensor)
    return int(layer[1]) if layer else -1, tensor
