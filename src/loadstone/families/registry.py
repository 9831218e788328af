"""Every family, with its names and how its tensors are prefixed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from loadstone.checkpoint import Layout
from loadstone.families.config import Config
from loadstone.families.gemma import gemma2, gemma3
from loadstone.families.gemma4 import gemma4
from loadstone.families.glm4 import glm4
from loadstone.families.gpt2 import gpt2
from loadstone.families.gpt_neox import gpt_neox
from loadstone.families.gpt_oss import gpt_oss
from loadstone.families.granite import granite
from loadstone.families.llama import llama
from loadstone.families.mistral import mistral, mixtral
from loadstone.families.naming import ROTARY_BUFFERS, Naming
from loadstone.families.olmo2 import olmo2
from loadstone.families.opt import opt
from loadstone.families.phi3 import phi3
from loadstone.families.qwen import qwen2, qwen2_moe, qwen3, qwen3_moe
from loadstone.families.qwen3_5 import qwen3_5, qwen3_5_moe
from loadstone.families.smollm3 import smollm3
from loadstone.families.starcoder2 import starcoder2
from loadstone.families.t5 import t5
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


def families_by_name(layout: Layout) -> dict[str, Family]:
    families: dict[str, Family] = {}
    for family in FAMILIES:
        if name := family.gguf_architecture if layout == "gguf" else family.model_type:
            families.setdefault(name, family)
    return families
