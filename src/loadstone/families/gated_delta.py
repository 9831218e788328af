"""A gated delta layer's weights, as Qwen3.5 names them."""

from dataclasses import replace

from loadstone.checkpoint.views import Strides
from loadstone.families.config import MAX_HEAD_SIZE, Config
from loadstone.families.decoder import Decoder
from loadstone.families.scope import in_gguf, in_hf
from loadstone.model.spec import GatedDelta, Linear, Recurrence, Weight

_MOST_TAPS = 32
_VALUES_AT_ONCE = 16


def gated_delta(decoder: Decoder, index: int) -> GatedDelta:
    config, width = decoder.config, decoder.width
    at = decoder.scope(index)
    at = replace(at, hf=f"{at.hf}linear_attn.")
    key_heads, size, state = _sizes(config)
    heads, taps = key_heads * state.sharers, state.taps
    keys, values = key_heads * size, heads * state.value_size

    def tiled(run: int) -> Strides:
        """GGUF's converter puts every key head's first value head first, then every second one."""
        return ((key_heads, run), (state.sharers, key_heads * run), (run, 1)) if state.sharers > 1 else ()

    def by_head(weight: Weight) -> Weight:
        return in_gguf(weight, row_strides=tiled(weight.shape[0] // heads))

    wide = at.fused("in_proj_qkv", "attn_qkv", [at.linear("", "", rows, width) for rows in (keys, keys, values)])
    wide.append(at.linear("in_proj_z", "attn_gate", values, width))
    narrow = [at.linear("in_proj_b", "ssm_beta", heads, width), at.linear("in_proj_a", "ssm_alpha", heads, width)]
    wide, narrow = (
        at.fused("", name, linears) if at.has(at.weight("", f"{name}.weight")) else linears
        for name, linears in (("attn_qkv_gate", wide), ("ssm_beta_alpha", narrow))
    )
    value, gate, strength, decay = (
        Linear(by_head(each.weight), each.bias and by_head(each.bias)) for each in (*wide[2:], *narrow)
    )

    def filters(first: int, channels: int) -> Weight:
        weight, total = at.weight("conv1d.weight", "ssm_conv1d.weight", channels * taps), 2 * keys + values
        weight = in_hf(weight, whole=(total, 1, taps), first_row=first * taps)
        return in_gguf(weight, whole=(total, taps), first_row=first * taps)

    decay_bias = "ssm_dt" if at.has(at.weight("", "ssm_dt")) else "ssm_dt.bias"  # The first is Ollama's name.
    output = at.linear("out_proj", "ssm_out", width, values)
    return GatedDelta(
        *(wide[0], wide[1], value, gate, strength, decay),
        decay_bias=by_head(at.weight("dt_bias", decay_bias, heads)),
        decay_rates=by_head(in_gguf(in_hf(at.weight("A_log", "ssm_a", heads), is_logarithm=True), times=-1.0)),
        filters=(filters(0, keys), filters(keys, keys), by_head(filters(2 * keys, values))),
        norm=at.rms_norm("norm", "ssm_norm", state.value_size, decoder.epsilon),
        output=replace(output, weight=in_gguf(output.weight, column_strides=tiled(state.value_size))),
        head_size=size,
        cache=decoder.caches.recurrent_slot(key_heads, size, state),
    )


def _sizes(config: Config) -> tuple[int, int, Recurrence]:
    key_heads, heads = config.size("linear_num_key_heads"), config.size("linear_num_value_heads")
    key = "ssm.inner_size" if config.is_gguf else "linear_value_head_dim"
    sharing_it = heads if config.is_gguf else 1
    value_size, rest = divmod(config.size(key, most=MAX_HEAD_SIZE * sharing_it), sharing_it)
    if heads % key_heads and config.describes_tensors:
        config.invalid(f"The {heads} value heads of the linear attention cannot be shared evenly among {key_heads}.")
    if (rest or value_size % _VALUES_AT_ONCE) and config.describes_tensors:
        config.invalid(
            f"The setting {config.key(key)} must give each value head a multiple of {_VALUES_AT_ONCE} values."
        )
    config.require("hidden_act", "silu", "swish")
    state = Recurrence(max(1, heads // key_heads), value_size, config.size("linear_conv_kernel_dim", most=_MOST_TAPS))
    return key_heads, config.size("linear_key_head_dim", most=MAX_HEAD_SIZE), state
