"""Phi-3, Phi-3.5 and Phi-4: Llama with fused projections and LongRoPE."""

from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.rotary_settings import rotary_settings
from loadstone.families.windows import window_size
from loadstone.model.spec import Layer, ModelSpec


def phi3(config: Config) -> ModelSpec:
    config.default_to(
        vocab_size=32064,
        hidden_size=3072,
        intermediate_size=8192,
        num_hidden_layers=32,
        num_attention_heads=32,
        max_position_embeddings=4096,
        original_max_position_embeddings=4096,
        rms_norm_eps=1e-5,
    )
    turning = replace(rotary_settings(config), may_be_partial=True)
    if not config.is_gguf and turning.kind in ("su", "yarn"):  # LongRoPE's earlier names.
        turning = replace(turning, kind="longrope")
    decoder, window = Decoder(config, turning), window_size(config)

    def layer(index: int) -> Layer:
        at = decoder.scope(index)
        attention = decoder.attention(index, window=window)
        apart = at.has(at.weight("", "attn_q.weight"))
        inputs = [attention.query, attention.key, attention.value]
        query, key, value = at.fused("self_attn.qkv_proj", "" if apart else "attn_qkv", inputs)
        attention = replace(attention, query=query, key=key, value=value)
        return decoder.layer(index, attention, decoder.fused_feed_forward(index))

    return decoder.model(layer)
