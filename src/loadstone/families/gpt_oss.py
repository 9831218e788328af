"""gpt-oss: attention sinks, a short window in every other layer, and experts with biases."""

from dataclasses import replace

from loadstone.families.config import Config
from loadstone.families.decoder import Decoder
from loadstone.families.experts import ExpertNames, InFolder, Stack, experts
from loadstone.families.scope import Scope
from loadstone.families.windows import all_but_every, layer_windows, window_size
from loadstone.model.spec import Layer, ModelSpec, Source

_YARN = {"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096}


def gpt_oss(config: Config) -> ModelSpec:
    config.default_to(
        vocab_size=201088,
        hidden_size=2880,
        intermediate_size=2880,
        num_hidden_layers=36,
        num_attention_heads=64,
        num_key_value_heads=8,
        head_dim=64,
        num_local_experts=128,
        num_experts_per_tok=4,
        sliding_window=128,
        max_position_embeddings=131072,
        rms_norm_eps=1e-5,
        rope_theta=150000.0,
        rope_parameters=_YARN,
    )
    config.default_in_gguf(**{"rope.scaling.yarn_truncate": False})  # The first files left it out.
    config.spell(num_local_experts="num_experts")
    decoder, biased = Decoder(config), config.flag("attention_bias", True)
    windows = layer_windows(config, decoder.depth, window_size(config), all_but_every(2))
    inner = config.size("intermediate_size")
    inner = config.size("moe_intermediate_size", inner) if config.is_gguf else inner
    config.require("swiglu_alpha", 1.702)
    config.require("swiglu_limit", 7)
    config.require("rope.freq_base_swa", config.raw("rope_theta"))

    def layer(index: int) -> Layer:
        at, names = decoder.scope(index), ExpertNames(router="mlp.router")
        attention = decoder.attention(index, window=windows[index], input_biases=biased, output_bias=biased)
        attention = replace(attention, sinks=at.weight("self_attn.sinks", "attn_sinks.weight", decoder.heads))
        mixture = experts(decoder, index, inner, True, names, activation="clamped_swiglu", in_folder=_in_folder(at))
        router = at.linear(names.router, "ffn_gate_inp", len(mixture.experts), decoder.width, biased=True)
        return decoder.layer(index, attention, replace(mixture, router=router), second_norm="post_attention_norm")

    return decoder.model(layer)


def _in_folder(at: Scope) -> InFolder:
    """The rows of a gate and of what it gates take turns. Matrices are transposed, unless they are in MXFP4."""

    def sources(role: str, expert: int, stack: Stack) -> tuple[Source, Source]:
        (count, rows, columns), parts = stack, 1 if role == "down" else 2
        name = f"{at.hf}mlp.experts.{'down_proj' if role == 'down' else 'gate_up_proj'}"
        first, strides = expert * parts * rows + (role == "up"), ((rows, 2),) if parts == 2 else ()
        is_packed = f"{name}.weight" in at.config.tensors
        matrix = f"{name}.weight" if is_packed else name
        return (
            Source(matrix, (count, parts * rows, columns), first, transposed=not is_packed, row_strides=strides),
            Source(f"{name}_bias", (count, parts * rows), first, row_strides=strides),
        )

    return sources
