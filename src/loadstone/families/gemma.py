"""Gemma 2, and the text model of Gemma 3: norms on both sides of each block, and windows in most layers."""

from collections.abc import Callable
from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.rotary import rotary
from loadstone.families.rotary_settings import local_rotary_settings, rotary_settings
from loadstone.families.scope import from_one
from loadstone.families.windows import all_but_every, layer_windows, window_size
from loadstone.model.spec import Attention, Block, Layer, ModelSpec, Norm

_DEFAULTS = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "rms_norm_eps": 1e-6,
    "sliding_window": 4096,
    "tie_word_embeddings": True,
}


def gemma2(config: Config) -> ModelSpec:
    caps = {"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0}
    config.default_to(**_DEFAULTS, **caps, vocab_size=256000, max_position_embeddings=8192)
    config.default_in_gguf(**caps, sliding_window=4096)
    decoder, cap = Decoder(config), config.number_or_none("attn_logit_softcapping")
    windows = layer_windows(config, decoder.depth, window_size(config), all_but_every(2))
    config.require("rope.freq_base_swa", config.raw("rope_theta") or 10000)
    return _gemma(decoder, lambda i: replace(_attention(decoder, i, windows[i], depth_of_27b=46), soft_cap=cap))


def gemma3(config: Config) -> ModelSpec:
    config.default_to(**_DEFAULTS, vocab_size=262208, max_position_embeddings=131072, rope_theta=1e6)
    if config.is_gguf:
        _fill_in_for_ollama(config)
    decoder = Decoder(config, rotary_settings(config, "full_attention"))
    local, _, _ = rotary(config, local_rotary_settings(config), decoder.head_size)
    period = config.count("sliding_window_pattern", 6)
    windows = layer_windows(config, decoder.depth, window_size(config), all_but_every(period))
    config.require("attn_logit_softcapping")

    def attention(index: int) -> Attention:
        plain = _attention(decoder, index, windows[index], depth_of_27b=62, head_norms=True)
        return replace(plain, rotary=local) if windows[index] else plain

    return _gemma(decoder, attention)


def _fill_in_for_ollama(config: Config) -> None:
    """Ollama's files leave out settings that its code supplies, among them the larger models' rotary scaling."""
    bases = {
        "rope_theta": config.raw("rope.global.freq_base") or 1e6,
        "rope.freq_base_swa": config.raw("rope.local.freq_base"),
    }
    has_vision = config.pass_over("vision.", "mm.")
    is_ollamas = has_vision or config.gives("rope.global.freq_base") or not config.gives("rms_norm_eps")
    is_scaled = is_ollamas and config.size("max_position_embeddings") >= 131072
    config.default_in_gguf(**bases, **{"rope.scaling.factor": 8.0 if is_scaled else None}, rms_norm_eps=1e-6)


def _attention(
    decoder: Decoder, index: int, window: int | None, depth_of_27b: int, head_norms: bool = False
) -> Attention:
    config, biased = decoder.config, decoder.config.flag("attention_bias")
    # GGUF does not record the scalar. Like llama.cpp, know the one size that differs by its depth.
    usual = decoder.width // decoder.heads if decoder.depth == depth_of_27b else decoder.head_size
    scalar = config.number("query_pre_attn_scalar", max(usual, 1) if config.is_gguf else None)
    plain = decoder.attention(index, window=window, input_biases=biased, output_bias=biased, head_norms=head_norms)
    return replace(plain, scale=scalar**-0.5, query_norm=from_one(plain.query_norm), key_norm=from_one(plain.key_norm))


def _gemma(decoder: Decoder, attention: Callable[[int], Attention]) -> ModelSpec:
    config = decoder.config
    config.require("use_bidirectional_attention", False)
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")

    def layer(index: int) -> Layer:
        def norm(hf: str, gguf: str) -> Norm | None:
            return from_one(decoder.norm(index, hf, gguf))

        before = norm("input_layernorm", "attn_norm"), norm("pre_feedforward_layernorm", "ffn_norm")
        after = (
            norm("post_attention_layernorm", "post_attention_norm"),
            norm("post_feedforward_layernorm", "post_ffw_norm"),
        )
        bodies = attention(index), decoder.feed_forward(index, activation=activation)
        return tuple(Block(bodies[i], before[i], after[i]) for i in (0, 1))

    spec = decoder.model(layer)
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=decoder.width**0.5),
        final_norm=from_one(spec.final_norm),
        head=replace(spec.head, soft_cap=config.number_or_none("final_logit_softcapping")),
    )
