"""The shape that Llama and its relatives share, and the one place that names their weights."""

from collections.abc import Collection
from dataclasses import replace

from loadstone.errors import Problem
from loadstone.families.config import MAX_SIZE, Config
from loadstone.families.rotary import rotary
from loadstone.model.spec import (
    Attention,
    CacheGroup,
    CacheSlot,
    FeedForward,
    Layer,
    Linear,
    ModelSpec,
    RmsNorm,
    Weight,
)

MAX_LAYERS = 1024
MAX_HEAD_SIZE = 512

QUERY_KEY_VALUE = ("query", "key", "value")
ATTENTION = (*QUERY_KEY_VALUE, "output")
FEED_FORWARD = ("gate", "up", "down")

# Each role within a layer, in Hugging Face folders and in GGUF.
_NAMES = {
    "mixer_norm": ("input_layernorm", "attn_norm"),
    "query": ("self_attn.q_proj", "attn_q"),
    "key": ("self_attn.k_proj", "attn_k"),
    "value": ("self_attn.v_proj", "attn_v"),
    "output": ("self_attn.o_proj", "attn_output"),
    "query_norm": ("self_attn.q_norm", "attn_q_norm"),
    "key_norm": ("self_attn.k_norm", "attn_k_norm"),
    "feed_forward_norm": ("post_attention_layernorm", "ffn_norm"),
    "gate": ("mlp.gate_proj", "ffn_gate"),
    "up": ("mlp.up_proj", "ffn_up"),
    "down": ("mlp.down_proj", "ffn_down"),
}


def llama_like(
    config: Config, *, biased: Collection[str] = (), head_norms: bool = False, adjacent_pairs: bool = False
) -> ModelSpec:
    """`biased` names the roles that must have a bias. GGUF has no setting for them: any that it stores applies."""
    width, inner = config.size("hidden_size"), config.size("intermediate_size")
    depth, epsilon = config.size("num_hidden_layers", most=MAX_LAYERS), config.number("rms_norm_eps")
    heads, kv_heads, head_size = _heads(config, width)
    table, context, limit = rotary(config, head_size, config.size("max_position_embeddings"), adjacent_pairs)
    _require_plain_decoder(config, head_size)

    def layer(index: int) -> Layer:
        def weight(role: str, part: str, *shape: int) -> Weight:
            hf, gguf = _NAMES[role]
            return Weight(f"model.layers.{index}.{hf}.{part}", f"blk.{index}.{gguf}.{part}", shape)

        def norm(role: str, size: int) -> RmsNorm:
            return RmsNorm(weight(role, "weight", size), epsilon)

        def linear(role: str, outputs: int, inputs: int) -> Linear:
            bias = weight(role, "bias", outputs)
            has_bias = role in biased or _in_gguf(config, bias)
            return Linear(weight(role, "weight", outputs, inputs), bias if has_bias else None)

        attention = Attention(
            query=linear("query", heads * head_size, width),
            key=linear("key", kv_heads * head_size, width),
            value=linear("value", kv_heads * head_size, width),
            output=linear("output", width, heads * head_size),
            head_size=head_size,
            scale=head_size**-0.5,
            rotary=table,
            cache=CacheSlot(group=0, layer=index),
            query_norm=norm("query_norm", head_size) if head_norms else None,
            key_norm=norm("key_norm", head_size) if head_norms else None,
        )
        dense = FeedForward(linear("gate", inner, width), linear("up", inner, width), linear("down", width, inner))
        return Layer(norm("mixer_norm", width), attention, norm("feed_forward_norm", width), dense)

    embedding, head = _embedding_and_head(config, width)
    return ModelSpec(
        embedding=embedding,
        layers=tuple(map(layer, range(depth))),
        final_norm=RmsNorm(Weight("model.norm.weight", "output_norm.weight", (width,)), epsilon),
        head=head,
        cache_groups=(CacheGroup(depth, kv_heads, head_size),),
        context_length=min(context, MAX_SIZE),
        context_limit=min(limit, MAX_SIZE),
    )


def _in_gguf(config: Config, weight: Weight) -> bool:
    return config.is_gguf and weight.gguf_name in config.tensors


def _heads(config: Config, width: int) -> tuple[int, int, int]:
    heads = config.size("num_attention_heads")
    kv_heads = config.size("num_key_value_heads", heads)
    head_size = config.size("head_dim", width // heads)
    if not config.describes_tensors:
        return heads, kv_heads, 2
    if heads % kv_heads:
        config.invalid(f"The {heads} attention heads cannot be shared evenly among {kv_heads} key-value heads.")
    if head_size % 2 or not 0 < head_size <= MAX_HEAD_SIZE:
        config.invalid(f"Each attention head has {head_size} values; it must be an even number up to {MAX_HEAD_SIZE}.")
        head_size = 2
    return heads, kv_heads, head_size


def _require_plain_decoder(config: Config, head_size: int) -> None:
    if not config.is_gguf:
        config.require("hidden_act", "silu", "swish")
        config.require("is_causal", True)
        return
    config.require("attention.causal", True)
    config.require("attention.value_length", head_size)
    config.require("pooling_type", 0)
    config.raw("use_parallel_residual")  # Older converters wrote it for Qwen2, and llama.cpp does not read it there.
    config.require("tensor_data_layout", "Meta AI original pth")
    experts, _ = config.raw("expert_count"), config.raw("expert_used_count")
    if experts:
        config.describes_tensors = False
        config.refuse("This is a mixture of experts, which Loadstone does not implement.", "Use a dense model.")


def _embedding_and_head(config: Config, width: int) -> tuple[Weight, Linear]:
    """A stored head is always used, as transformers and llama.cpp do, even where the settings say that it is tied."""
    if config.is_gguf:
        table = config.tensors.get("token_embd.weight")
        rows = config.size("vocab_size", table.rows if table and table.rows else 1)
    else:
        rows = config.size("vocab_size")
    embedding = Weight("model.embed_tokens.weight", "token_embd.weight", (rows, width))
    head = Weight("lm_head.weight", "output.weight", (rows, width))
    if config.is_gguf:
        bias = Weight("lm_head.bias", "output.bias", (rows,))
        return embedding, Linear(
            head if _in_gguf(config, head) else embedding, bias if _in_gguf(config, bias) else None
        )
    if not config.flag("tie_word_embeddings"):
        untied = Problem(
            "lm_head.weight is missing, and config.json does not say tie_word_embeddings: true.",
            "If this model shares its head with its embedding, pass --hf-overrides '{\"tie_word_embeddings\": true}'.",
        )
        return embedding, Linear(replace(head, if_missing=untied))
    stored = [weight for weight in (embedding, head) if weight.hf_name in config.tensors] or [embedding]
    return stored[0], Linear(stored[-1])
