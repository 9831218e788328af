"""Llama 1 to 3, and the many models that are published in its shape."""

from loadstone.families.config import Config
from loadstone.families.decoder import ATTENTION, FEED_FORWARD, llama_like
from loadstone.model.spec import ModelSpec


def llama(config: Config) -> ModelSpec:
    config.default_to(
        vocab_size=32000,
        hidden_size=4096,
        intermediate_size=11008,
        num_hidden_layers=32,
        num_attention_heads=32,
        max_position_embeddings=2048,
        rms_norm_eps=1e-6,
    )
    biased = (*(ATTENTION if config.flag("attention_bias") else ()), *(FEED_FORWARD if config.flag("mlp_bias") else ()))
    # GGUF's converter reorders Llama's query and key rows so that rotary pairs are neighbours.
    return llama_like(config, biased=biased, adjacent_pairs=config.is_gguf)
