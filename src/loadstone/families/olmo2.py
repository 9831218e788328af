"""OLMo 2: norms after each block, and over all of a token's queries and keys."""

from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.model.spec import Block, Layer, ModelSpec


def olmo2(config: Config) -> ModelSpec:
    sizes = {"vocab_size": 50304, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    config.default_to(**sizes, num_attention_heads=32, max_position_embeddings=2048, rms_norm_eps=1e-5)
    decoder, biased = Decoder(config), config.flag("attention_bias")

    def layer(index: int) -> Layer:
        at, attention = decoder.scope(index), decoder.attention(index, input_biases=biased, output_bias=biased)
        query_norm = at.rms_norm("self_attn.q_norm", "attn_q_norm", attention.query.weight.shape[0], decoder.epsilon)
        key_norm = at.rms_norm("self_attn.k_norm", "attn_k_norm", attention.key.weight.shape[0], decoder.epsilon)
        attention = replace(attention, query_norm=query_norm, key_norm=key_norm)
        first = decoder.norm(index, "post_attention_layernorm", "post_attention_norm")
        second = decoder.norm(index, "post_feedforward_layernorm", "post_ffw_norm")
        return Block(attention, output_norm=first), Block(decoder.feed_forward(index), output_norm=second)

    return decoder.model(layer)
