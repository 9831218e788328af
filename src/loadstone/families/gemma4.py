"""The text model of Gemma 4: layers with settings of their own, shared keys and values, and inputs for each layer."""

from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.experts import ExpertNames, experts
from loadstone.families.gemma4_settings import LayerSettings, layer_settings
from loadstone.families.scope import Scope, in_gguf, in_hf
from loadstone.model.spec import (
    Activation,
    Attention,
    Block,
    Embedding,
    FeedForward,
    Layer,
    LayerInputs,
    ModelSpec,
    Norm,
)


def gemma4(config: Config) -> ModelSpec:
    layers, lenders = layer_settings(config), dict[str, Attention]()
    activation = config.activation("hidden_activation", "gelu_pytorch_tanh")
    inputs = 0 if config.raw("hidden_size_per_layer_input") is None else config.count("hidden_size_per_layer_input")

    def layer(index: int) -> Layer:
        own, decoder = layers[index], layers[index].decoder
        before = decoder.norm(index, "input_layernorm", "attn_norm")
        after = decoder.norm(index, "post_attention_layernorm", "post_attention_norm")
        blocks = [Block(_attention(own, index, lenders), before, after), *_feeding(own, index, activation)]
        blocks += [_taking_inputs(decoder, index, inputs, activation)] if inputs else []
        at = decoder.scope(index)
        scale = at.weight("layer_scalar", "layer_output_scale.weight", 1)
        return *blocks[:-1], replace(blocks[-1], sum_scale=scale if at.has(scale) or not config.is_gguf else None)

    decoder = layers[-1].decoder
    spec = decoder.model(layer)
    layer_inputs = _layer_inputs(decoder, spec.vocab_size, inputs) if inputs else None
    return replace(
        spec,
        embedding=replace(spec.embedding, scale=decoder.width**0.5, layer_inputs=layer_inputs),
        head=replace(spec.head, soft_cap=config.number_or_none("final_logit_softcapping")),
    )


def _attention(own: LayerSettings, index: int, lenders: dict[str, Attention]) -> Attention:
    decoder, sharing, biased = own.decoder, own.sharing, own.decoder.config.flag("attention_bias")
    config, at = decoder.config, decoder.scope(index)
    lender = lenders.get(sharing.name) if sharing else None
    plain = decoder.attention(
        index,
        window=own.window,
        input_biases=biased,
        output_bias=biased,
        head_norms=True,
        slot=lender.cache if lender else None,
    )
    if lender:
        if lender.key.weight.shape != plain.key.weight.shape or lender.head_size != plain.head_size:
            config.invalid(f"Layer {index} shares the keys of an earlier one, but per_layer_config gives it others.")
        config.leftovers += [f"{at.hf}self_attn.{name}" for name in ("k_", "v_")]
        config.leftovers += [f"{at.gguf}attn_{name}" for name in ("k", "v")]
        return replace(lender, query=plain.query, query_norm=plain.query_norm, output=plain.output, sharing=sharing)
    is_key = not own.window and (not at.has(plain.value.weight) if config.is_gguf else config.flag("attention_k_eq_v"))
    value_norm = Norm(None, decoder.epsilon, head_size=decoder.head_size)
    attention = replace(
        plain, value=plain.key if is_key else plain.value, value_norm=value_norm, scale=1.0, sharing=sharing
    )
    if sharing:
        lenders[sharing.name] = attention
    return attention


def _feeding(own: LayerSettings, index: int, activation: Activation) -> list[Block]:
    decoder, config, at = own.decoder, own.decoder.config, own.decoder.scope(index)

    def norm(side: str, number: str = "") -> Norm:
        gguf = "ffn_norm" if (side, number) == ("pre", "") else f"{side}_ffw_norm{number}"
        return decoder.norm(index, f"{side}_feedforward_layernorm{number}", gguf)

    with config.with_own({"intermediate_size": own.inner}):
        dense = decoder.feed_forward(index, activation=activation)
    if not (config.raw("num_local_experts") if config.is_gguf else config.flag("enable_moe_block")):
        return [Block(dense, norm("pre"), norm("post"))]
    names, inner = ExpertNames("experts", "router.proj"), config.size("moe_intermediate_size")
    mixture = experts(decoder, index, inner, True, names, activation=activation)
    lengths, factor = at.weight("router.scale", "ffn_gate_inp.scale", decoder.width), decoder.width**-0.5
    mixture = replace(
        mixture,
        router_norm=Norm(in_gguf(in_hf(lengths, times=factor), times=factor), decoder.epsilon),
        scales=at.weight("router.per_expert_scale", "ffn_down_exps.scale", len(mixture.experts)),
    )
    return [
        Block(dense, norm("pre"), norm("post", "_1")),
        Block(mixture, norm("pre", "_2"), norm("post", "_2"), beside=True, joint_norm=norm("post")),
    ]


def _taking_inputs(decoder: Decoder, index: int, size: int, activation: Activation) -> Block:
    at = decoder.scope(index)
    up = at.linear("per_layer_input_gate", "inp_gate", size, decoder.width)
    down = at.linear("per_layer_projection", "proj", decoder.width, size)
    body = FeedForward(None, up, down, activation, layer_inputs=range(index * size, (index + 1) * size))
    return Block(body, output_norm=decoder.norm(index, "post_per_layer_input_norm", "post_norm"))


def _layer_inputs(decoder: Decoder, vocabulary: int, size: int) -> LayerInputs:
    config, at, total = decoder.config, Scope(decoder.config, "model."), decoder.depth * size
    if (rows := config.size("vocab_size_per_layer_input", vocabulary)) < vocabulary:
        config.unimplemented("vocab_size_per_layer_input", rows)
    table = at.weight("embed_tokens_per_layer.weight", "per_layer_token_embd.weight", rows, total)
    return LayerInputs(
        embedding=Embedding(table, size**0.5),
        projection=at.linear("per_layer_model_projection", "per_layer_model_proj", total, decoder.width),
        projection_scale=decoder.width**-0.5,
        norm=at.rms_norm("per_layer_projection_norm", "per_layer_proj_norm", size, decoder.epsilon),
        scale=0.5**0.5,
    )
