"""GPT-2: learned positions, layer norms, and matrices that Hugging Face folders hold transposed."""

from dataclasses import replace

from loadstone.families.config import MAX_LAYERS, Config
from loadstone.families.scope import Caches, Scope, in_hf, size_of_heads, vocabulary_rows
from loadstone.model.spec import Attention, Block, Embedding, FeedForward, Head, Layer, Linear, ModelSpec


def gpt2(config: Config) -> ModelSpec:
    config.spell(
        hidden_size="n_embd",
        intermediate_size="n_inner",
        max_position_embeddings="n_positions",
        num_attention_heads="n_head",
        num_hidden_layers="n_layer",
    )
    sizes = {"hidden_size": 768, "max_position_embeddings": 1024, "num_attention_heads": 12, "num_hidden_layers": 12}
    config.default_to(**sizes, vocab_size=50257, layer_norm_epsilon=1e-5, tie_word_embeddings=True)
    width, heads = config.size("hidden_size"), config.size("num_attention_heads")
    inner, head_size = config.size("intermediate_size", 4 * width), size_of_heads(config, width, heads)
    context, epsilon = config.size("max_position_embeddings"), config.number("layer_norm_epsilon")
    activation = config.activation("activation_function", "gelu_new")
    scale = head_size**-0.5 if config.flag("scale_attn_weights", True) else 1.0
    fades = config.flag("scale_attn_by_inverse_layer_idx")
    config.require("add_cross_attention", False)
    config.require("is_causal", True)
    if config.is_gguf:
        config.require("num_key_value_heads", heads)
    caches = Caches()

    def layer(index: int) -> Layer:
        at = Scope(config, f"transformer.h.{index}.", f"blk.{index}.")
        inputs = at.fused("attn.c_attn", "attn_qkv", [at.linear("", "", width, width)] * 3, biased=True)
        query, key, value = map(_conv1d, inputs)
        output = _conv1d(at.linear("attn.c_proj", "attn_output", width, width, biased=True))
        up = _conv1d(at.linear("mlp.c_fc", "ffn_up", inner, width, biased=True))
        down = _conv1d(at.linear("mlp.c_proj", "ffn_down", width, inner, biased=True))
        own_scale = scale / (index + 1) if fades else scale
        attention = Attention(query, key, value, output, head_size, own_scale, caches.slot(heads, head_size))
        return (
            Block(attention, at.layer_norm("ln_1", "attn_norm", width, epsilon)),
            Block(FeedForward(None, up, down, activation), at.layer_norm("ln_2", "ffn_norm", width, epsilon)),
        )

    at = Scope(config, "transformer.")
    table = at.weight("wte.weight", "token_embd.weight", vocabulary_rows(config), width)
    table, head = at.table_and_head(table, config.flag("tie_word_embeddings"))
    return ModelSpec(
        embedding=Embedding(table, positions=at.weight("wpe.weight", "position_embd.weight", context, width)),
        layers=tuple(map(layer, range(config.size("num_hidden_layers", most=MAX_LAYERS)))),
        final_norm=at.layer_norm("ln_f", "output_norm", width, epsilon),
        head=Head(head),
        cache_groups=caches.groups,
        context_length=context,
        context_limit=context,
    )


def _conv1d(linear: Linear) -> Linear:
    return replace(linear, weight=in_hf(linear.weight, transposed=True))
