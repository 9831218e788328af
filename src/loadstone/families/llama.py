"""Llama 1 to 3, and the many models that are published in its shape."""

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.mistral import mixtral_experts
from loadstone.families.rotary_settings import llama_rotary_settings
from loadstone.families.windows import window_size
from loadstone.model.spec import Layer, ModelSpec


def llama(config: Config) -> ModelSpec:
    """In GGUF, Mistral and Mixtral go by this name too."""
    config.default_to(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        max_position_embeddings=2048,
        rms_norm_eps=1e-6,
    )
    decoder = Decoder(config, llama_rotary_settings(config))
    attention_bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
    window = window_size(config) if config.is_gguf else None
    has_experts = config.is_gguf and any([config.raw("num_local_experts"), config.raw("num_experts_per_tok")])

    def layer(index: int) -> Layer:
        attention = decoder.attention(index, window=window, input_biases=attention_bias, output_bias=attention_bias)
        feed_forward = mixtral_experts(decoder, index) if has_experts else decoder.feed_forward(index, biased=mlp_bias)
        return decoder.layer(index, attention, feed_forward)

    return decoder.model(layer)
