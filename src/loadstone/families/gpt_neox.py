"""GPT-NeoX and Pythia: attention and the feed-forward block side by side, and a part of each head turning."""

from dataclasses import replace

from loadstone.families.config import MAX_LAYERS, Config
from loadstone.families.rotary import rotary
from loadstone.families.rotary_settings import rotary_settings
from loadstone.families.scope import Caches, Scope, size_of_heads, taking_turns, vocabulary_rows
from loadstone.model.spec import Attention, Block, Embedding, FeedForward, Head, Layer, ModelSpec


def gpt_neox(config: Config) -> ModelSpec:
    sizes = {"vocab_size": 50432, "hidden_size": 6144, "intermediate_size": 24576, "num_hidden_layers": 44}
    sizes |= {"num_attention_heads": 64, "max_position_embeddings": 2048}
    config.default_to(**sizes, layer_norm_epsilon=1e-5, partial_rotary_factor=0.25)
    config.spell(layer_norm_epsilon="layer_norm_eps", rope_theta="rotary_emb_base", partial_rotary_factor="rotary_pct")
    width, heads, inner = (config.size(name) for name in ("hidden_size", "num_attention_heads", "intermediate_size"))
    size, epsilon, caches = size_of_heads(config, width, heads), config.number("layer_norm_epsilon"), Caches()
    turning, context, limit = rotary(config, replace(rotary_settings(config), may_be_partial=True), size)
    biased, is_parallel = config.flag("attention_bias", True), config.flag("use_parallel_residual", True)
    activation = config.activation("hidden_act", "gelu")
    if config.is_gguf:
        config.require("num_key_value_heads", heads)

    def layer(index: int) -> Layer:
        at = Scope(config, f"gpt_neox.layers.{index}.", f"blk.{index}.")
        by_head = taking_turns(at.linear("attention.query_key_value", "", 3 * width, width, biased), 3, size)
        query, key, value = at.fused("", "attn_qkv", by_head, biased)
        output = at.linear("attention.dense", "attn_output", width, width, biased)
        up = at.linear("mlp.dense_h_to_4h", "ffn_up", inner, width, biased=True)
        down = at.linear("mlp.dense_4h_to_h", "ffn_down", width, inner, biased=True)
        attention = Attention(query, key, value, output, size, size**-0.5, caches.slot(heads, size), turning)
        second_norm = at.layer_norm("post_attention_layernorm", "ffn_norm", width, epsilon)
        return (
            Block(attention, at.layer_norm("input_layernorm", "attn_norm", width, epsilon)),
            Block(FeedForward(None, up, down, activation), second_norm, beside=is_parallel),
        )

    at = Scope(config, "gpt_neox.")
    table = at.weight("embed_in.weight", "token_embd.weight", vocabulary_rows(config), width)
    table, head = at.table_and_head(table, config.flag("tie_word_embeddings"))
    layers = tuple(map(layer, range(config.size("num_hidden_layers", most=MAX_LAYERS))))
    final_norm = at.layer_norm("final_layer_norm", "output_norm", width, epsilon)
    return ModelSpec(Embedding(table), layers, final_norm, Head(head), caches.groups, context, limit)
