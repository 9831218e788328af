"""SmolLM3: Llama with some layers that have no rotary positions."""

from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.rotary_settings import llama_rotary_settings
from loadstone.families.windows import all_but_every, layer_windows, window_size
from loadstone.model.spec import Layer, ModelSpec


def smollm3(config: Config) -> ModelSpec:
    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 11008, "num_hidden_layers": 36}
    sizes |= {"num_attention_heads": 16, "num_key_value_heads": 4, "max_position_embeddings": 32768}
    config.default_to(**sizes, rms_norm_eps=1e-6, rope_theta=2e6, tie_word_embeddings=True)
    decoder, biased = Decoder(config, llama_rotary_settings(config)), config.flag("attention_bias")
    usual = map(all_but_every(config.size("no_rope_layer_interval", 4)), range(decoder.depth))
    turns = config.each_layer("no_rope_layers", decoder.depth, (0, 1)) or list(usual)  # 1 stands for those that do.
    slides = config.flag("use_sliding_window")
    windows = layer_windows(config, decoder.depth, window_size(config), lambda index: slides and not turns[index])

    def layer(index: int) -> Layer:
        attention = decoder.attention(index, window=windows[index], input_biases=biased, output_bias=biased)
        attention = attention if turns[index] else replace(attention, rotary=None)
        return decoder.layer(index, attention, decoder.feed_forward(index, biased=config.flag("mlp_bias")))

    return decoder.model(layer)
