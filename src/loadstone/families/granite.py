"""Granite: Llama with factors on the embedding, the scores, each block's result and the logits."""

from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.rotary_settings import llama_rotary_settings
from loadstone.model.spec import Layer, ModelSpec


def granite(config: Config) -> ModelSpec:
    sizes = {"vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32}
    sizes |= {"num_attention_heads": 32, "max_position_embeddings": 2048}
    config.default_to(**sizes, rms_norm_eps=1e-6, attention_multiplier=1.0)
    config.require("rope.scaling.finetuned", True)  # To llama.cpp, false means no rotary positions here.
    decoder, biased = Decoder(config, llama_rotary_settings(config)), config.flag("attention_bias")
    scores = config.number("attention_multiplier", decoder.head_size**-0.5)
    results = config.number("residual_multiplier", 1.0)

    def layer(index: int) -> Layer:
        attention = replace(decoder.attention(index, input_biases=biased, output_bias=biased), scale=scores)
        blocks = decoder.layer(index, attention, decoder.feed_forward(index, biased=config.flag("mlp_bias")))
        return tuple(replace(block, scale=results) for block in blocks)

    spec = decoder.model(layer)
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=config.number("embedding_multiplier", 1.0)),
        head=replace(spec.head, scale=1 / config.number("logits_scaling", 1.0)),
    )
