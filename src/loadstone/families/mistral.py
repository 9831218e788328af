"""Mistral, which is Llama with a sliding window, and Mixtral, which adds experts."""

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.experts import ExpertNames, experts
from loadstone.families.windows import layer_windows, window_size
from loadstone.model.spec import Experts, ModelSpec

_DEFAULTS = {
    "vocab_size": 32000,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131072,
}
_EXPERTS = ExpertNames("block_sparse_moe.experts", "block_sparse_moe.gate", ("w1", "w3", "w2"))


def mistral(config: Config) -> ModelSpec:
    config.default_to(**_DEFAULTS, rms_norm_eps=1e-6, sliding_window=4096)
    decoder = Decoder(config)
    windows = layer_windows(config, decoder.depth, window_size(config), lambda index: True)
    return decoder.model(lambda i: decoder.layer(i, decoder.attention(i, window=windows[i]), decoder.feed_forward(i)))


def mixtral(config: Config) -> ModelSpec:
    config.default_to(**_DEFAULTS, rms_norm_eps=1e-5, rope_theta=1e6, num_local_experts=8, num_experts_per_tok=2)
    config.spell(num_local_experts="num_experts")
    decoder, window = Decoder(config), window_size(config)
    return decoder.model(lambda i: decoder.layer(i, decoder.attention(i, window=window), mixtral_experts(decoder, i)))


def mixtral_experts(decoder: Decoder, index: int) -> Experts:
    return experts(decoder, index, decoder.config.size("intermediate_size"), normalised=True, names=_EXPERTS)
