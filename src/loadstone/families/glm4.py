"""GLM-4, from its release of April 2025 on: norms on both sides of each block, and half of each head turning."""

from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.rotary_settings import rotary_settings
from loadstone.model.spec import Layer, ModelSpec


def glm4(config: Config) -> ModelSpec:
    sizes = {"vocab_size": 151552, "hidden_size": 4096, "intermediate_size": 13696, "num_hidden_layers": 40}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 131072}
    config.default_to(**sizes, rms_norm_eps=1.5625e-7, partial_rotary_factor=0.5, attention_bias=True)
    decoder = Decoder(config, replace(rotary_settings(config), adjacent=True, may_be_partial=True))

    def layer(index: int) -> Layer:
        attention = decoder.attention(index, input_biases=config.flag("attention_bias"))
        first, second = decoder.layer(index, attention, decoder.fused_feed_forward(index))
        return (
            replace(first, output_norm=decoder.norm(index, "post_self_attn_layernorm", "post_attention_norm")),
            replace(second, output_norm=decoder.norm(index, "post_mlp_layernorm", "post_ffw_norm")),
        )

    return decoder.model(layer)
