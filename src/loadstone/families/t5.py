"""T5, T5 1.1 and Flan-T5: an encoder and a decoder, with learned biases in place of positions."""

import logging
import math
from dataclasses import replace

import numpy as np

from loadstone.errors import Problem
from loadstone.families.config import MAX_HEAD_SIZE, MAX_LAYERS, Config, shown
from loadstone.families.scope import Caches, Scope, vocabulary_rows
from loadstone.model.spec import (
    Activation,
    Attention,
    Block,
    CacheSlot,
    Embedding,
    Encoder,
    FeedForward,
    Head,
    Layer,
    ModelSpec,
    PositionBias,
    Weight,
)

logger = logging.getLogger(__name__)

# T5 has no limit of its own: it was trained on 512 tokens, and is commonly run on more.
_USUAL_CONTEXT, _LONGEST_CONTEXT = 2048, 65536


def t5(config: Config) -> ModelSpec:
    names = {"hidden_size": "d_model", "head_dim": "d_kv", "intermediate_size": "d_ff"}
    config.spell(
        **names, num_attention_heads="num_heads", num_hidden_layers="num_layers", rms_norm_eps="layer_norm_epsilon"
    )
    sizes = {"hidden_size": 512, "head_dim": 64, "intermediate_size": 2048, "num_attention_heads": 8}
    config.default_to(
        **sizes, vocab_size=32128, num_hidden_layers=6, rms_norm_eps=1e-6, relative_attention_num_buckets=32
    )
    width, inner, heads = (
        config.size("hidden_size"),
        config.size("intermediate_size"),
        config.size("num_attention_heads"),
    )
    size, epsilon = config.size("head_dim", most=MAX_HEAD_SIZE), config.number("rms_norm_eps")
    depth, (gated, activation) = config.size("num_hidden_layers", most=MAX_LAYERS), _feed_forward_kind(config)
    caches = Caches()

    def attention(at: Scope, hf: str, gguf: str, slot: CacheSlot, bias: PositionBias | None) -> Block:
        q, k, v = (at.linear(f"{hf}.{role}", f"{gguf}_{role}", heads * size, width) for role in "qkv")
        output = at.linear(f"{hf}.o", f"{gguf}_o", width, heads * size)
        body = Attention(q, k, v, output, size, 1.0, slot, position_bias=bias, crosses=bias is None)
        return Block(body, at.rms_norm(f"{hf[0]}.layer_norm", f"{gguf}_norm", width, epsilon))

    def feed_forward(at: Scope, place: int) -> Block:
        name = f"{place}.DenseReluDense"
        gate = at.linear(f"{name}.wi_0", "ffn_gate", inner, width) if gated else None
        up = at.linear(f"{name}.wi_1" if gated else f"{name}.wi", "ffn_up", inner, width)
        body = FeedForward(gate, up, at.linear(f"{name}.wo", "ffn_down", width, inner), activation)
        return Block(body, at.rms_norm(f"{place}.layer_norm", "ffn_norm", width, epsilon))

    def decoder_layer(index: int) -> Layer:
        at = Scope(config, f"decoder.block.{index}.layer.", f"dec.blk.{index}.")
        own = attention(at, "0.SelfAttention", "attn", caches.slot(heads, size), backward_bias)
        crossing = attention(at, "1.EncDecAttention", "cross_attn", caches.slot(heads, size, of_encoder=True), None)
        return own, crossing, feed_forward(at, 2)

    def encoder_layer(index: int) -> Layer:
        at = Scope(config, f"encoder.block.{index}.layer.", f"enc.blk.{index}.")
        # It works in the place that the decoder's first cross attention fills afterwards.
        return attention(at, "0.SelfAttention", "attn", CacheSlot(1, 0), two_way_bias), feed_forward(at, 1)

    two_way_bias, backward_bias = (_position_bias(config, side, heads) for side in ("encoder", "decoder"))
    at, (for_encoder, for_decoder, head) = Scope(config), _tables(config, width, gated)
    if config.is_gguf:
        config.require("attention.value_length", size)
        config.require("num_key_value_heads", heads)
        config.raw("layer_norm_epsilon")  # The converter writes it twice.
    trained_on = config.size("max_position_embeddings" if config.is_gguf else "n_positions", 512)
    return ModelSpec(
        embedding=Embedding(for_decoder),
        layers=tuple(map(decoder_layer, range(config.size("num_decoder_layers", depth, MAX_LAYERS)))),
        final_norm=at.rms_norm("decoder.final_layer_norm", "dec.output_norm", width, epsilon),
        head=head,
        cache_groups=caches.groups,
        context_length=min(max(trained_on, _USUAL_CONTEXT), _LONGEST_CONTEXT),
        context_limit=_LONGEST_CONTEXT,
        encoder=Encoder(
            embedding=Embedding(for_encoder),
            layers=tuple(map(encoder_layer, range(depth))),
            final_norm=at.rms_norm("encoder.final_layer_norm", "enc.output_norm", width, epsilon),
            start_token=_start_token(config, for_decoder.shape[0]),
        ),
    )


def _feed_forward_kind(config: Config) -> tuple[bool, Activation]:
    if config.is_gguf:
        gated = "enc.blk.0.ffn_gate.weight" in config.tensors
        activation = config.activation("dense_act_fn", "gelu_new" if gated else "relu")
        logger.info("GGUF does not record T5's activation function (t5.dense_act_fn). Using %s.", activation)
        return gated, activation
    given = config.raw("feed_forward_proj")
    kind = config.checked("feed_forward_proj", given, "relu", lambda value: isinstance(value, str), "text", "relu")
    function = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    return config.flag("is_gated_act", kind.startswith("gated-")), config.activation("dense_act_fn", function)


def _tables(config: Config, width: int, gated: bool) -> tuple[Weight, Weight, Head]:
    """The encoder's embedding, the decoder's and the head. A file may hold the one table under any of four names."""
    at, rows = Scope(config), vocabulary_rows(config)
    names = ("shared", "encoder.embed_tokens", "decoder.embed_tokens")
    shared, for_encoder, for_decoder = (at.weight(f"{name}.weight", "token_embd.weight", rows, width) for name in names)
    head, tied = at.linear("lm_head", "output", rows, width), config.flag("tie_word_embeddings", True)
    # GGUF has no setting for this. Only the original T5, which has no gate, ties its head and scales its input.
    scaled = config.flag("scale_decoder_outputs", not (gated and at.has(head.weight)) if config.is_gguf else tied)
    table = at.shared(shared, for_decoder, for_encoder, *([head.weight] if tied and scaled else []))
    if tied and not (scaled or at.has(head.weight)):  # transformers 5 calls every T5 tied, so a loss looks like this.
        logger.warning(
            "lm_head.weight is not stored, so the head is the embedding. T5 1.1 and Flan-T5 have a head of their "
            "own, and give nonsense without it. If this is one of those, download or save it again."
        )
    if tied:
        weight = at.shared(head.weight, table) if at.has(table) else table
    else:
        cause = "lm_head.weight is missing, and config.json says tie_word_embeddings: false."
        fix = "T5 1.1 and Flan-T5 give nonsense without their own head. Download or save the model again."
        weight = replace(head.weight, if_missing=Problem(cause, fix))
    tables = (at.tied(each, table) if config.is_gguf else at.shared(each, table) for each in (for_encoder, for_decoder))
    for_encoder, for_decoder = (each if at.has(each) else table for each in tables)
    return for_encoder, for_decoder, Head(replace(head, weight=weight), width**-0.5 if scaled else 1.0)


def _start_token(config: Config, rows: int) -> int:
    given = (config.generation.get("decoder_start_token_id"), config.raw("decoder_start_token_id"))
    token = next((each for each in given if each is not None), 0)
    if type(token) is not int or not 0 <= token < rows:
        config.invalid(f"The setting decoder_start_token_id is {shown(token)}, and must be one of the model's tokens.")
        return 0
    return token


def _position_bias(config: Config, side: str, heads: int) -> PositionBias:
    """Near distances have a bucket each, and far ones share buckets that widen geometrically."""
    count = config.size("relative_attention_num_buckets", most=4096)
    reach = config.size("relative_attention_max_distance", 128, _LONGEST_CONTEXT)
    at = Scope(config, f"{side}.block.0.layer.0.SelfAttention.", f"{side[:3]}.blk.0.")
    table = at.weight("relative_attention_bias.weight", "attn_rel_b.weight", count, heads)
    each_way = count // 2 if side == "encoder" else count
    exact = each_way // 2
    if not 0 < exact < reach:
        if config.describes_tensors:
            config.invalid(f"{count} relative attention buckets cannot cover a distance of {reach}.")
        return PositionBias(table, (0,))
    offsets = np.arange(-reach - 1, reach + 2)
    distances = np.abs(offsets) if side == "encoder" else np.maximum(-offsets, 0)
    # In 32 bits at every step, as in training: rounding decides the buckets' edges.
    ratios = np.maximum(distances, exact).astype(np.float32) / np.float32(exact)
    shares = np.log(ratios.astype(np.float64)).astype(np.float32) / np.float32(math.log(reach / exact))
    far = np.minimum(exact + (shares * np.float32(each_way - exact)).astype(np.int64), each_way - 1)
    buckets = np.where(distances < exact, distances, far) + (each_way * (offsets > 0) if side == "encoder" else 0)
    return PositionBias(table, tuple(buckets.tolist()))
