"""A layer's mixture of experts, stored expert by expert or stacked."""

from collections.abc import Callable
from dataclasses import dataclass

from loadstone.families.decoder import Decoder
from loadstone.families.scope import Scope, in_gguf
from loadstone.model.spec import Activation, Experts, FeedForward, Linear, Source, Weight

MAX_EXPERTS = 32768
"""Over all layers."""

_ROLES = ("gate", "up", "down")

Stack = tuple[int, int, int]
"""Experts, rows and columns."""
InFolder = Callable[[str, int, Stack], tuple[Source, Source | None]]
"""From a role and an expert's number to where a folder keeps its matrix, and its bias if it must have one."""


@dataclass(frozen=True)
class ExpertNames:
    """In Hugging Face folders."""

    experts: str = "mlp.experts"
    router: str = "mlp.gate"
    roles: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


def experts(
    decoder: Decoder,
    index: int,
    inner: int,
    normalised: bool,
    names: ExpertNames | None = None,
    *,
    activation: Activation | None = None,
    in_folder: InFolder | None = None,
) -> Experts:
    config, at, width, names = decoder.config, decoder.scope(index), decoder.width, names or ExpertNames()
    count = config.size("num_local_experts", most=MAX_EXPERTS // decoder.depth)
    active = config.size("num_experts_per_tok", most=count)
    activation = activation or config.activation("hidden_act", "silu")
    if config.is_gguf:
        config.require("expert_weights_scale", 0, 1)
        config.require("expert_weights_norm", normalised)
        config.require("expert_gating_func", 1)  # Softmax.
        if not at.has(at.weight("", "ffn_up_shexp.weight")):
            config.require("shared_expert_intermediate_size", 0)
    in_folder, in_file = in_folder or _in_folder(at, names), _in_gguf(at)

    def linear(expert: int, role: str) -> Linear:
        stack = (count, width, inner) if role == "down" else (count, inner, width)
        hf, hf_bias = in_folder(role, expert, stack)
        weight = Weight(hf, in_file(role, expert, stack), stack[1:])
        if hf_bias:
            gguf_bias = Source(f"{at.gguf}ffn_{role}_exps.bias", stack[:2], expert * stack[1])
            return Linear(weight, Weight(hf_bias, gguf_bias, stack[1:2]))
        name = hf.name.removesuffix("weight") + "bias"
        bias = Weight(Source(name), Source(""), stack[1:2]) if name in config.tensors else None
        return Linear(weight, bias if bias and at.brings_bias(weight, bias) else None)

    each = tuple(
        FeedForward(linear(it, "gate"), linear(it, "up"), linear(it, "down"), activation) for it in range(count)
    )
    router = "mlp.gate" if at.has(at.weight("mlp.gate.weight", "")) else names.router
    return Experts(at.linear(router, "ffn_gate_inp", count, width), each, active, normalised)


def shared_expert(decoder: Decoder, index: int, inner: int) -> FeedForward:
    """Qwen's, which every token goes through, in a share of its own choosing."""
    at, width = decoder.scope(index), decoder.width
    gate, up, down = (
        at.linear(f"mlp.shared_expert.{role}_proj", f"ffn_{role}_shexp", *shape)
        for role, shape in zip(_ROLES, ((inner, width), (inner, width), (width, inner)), strict=True)
    )
    share = at.weight("mlp.shared_expert_gate.weight", "ffn_gate_inp_shexp.weight", 1, width)
    stored = decoder.config.tensors.get(share.gguf.name)
    if stored and len(stored.shape) == 1:  # llama-quantize leaves out the axis of one row.
        share = in_gguf(share, whole=(width,))
    return FeedForward(gate, up, down, decoder.config.activation("hidden_act", "silu"), Linear(share))


def _in_folder(at: Scope, names: ExpertNames) -> InFolder:
    """transformers stacks experts in memory, under a name of its own, and that is how a plain state dict has them."""
    stacked = next((it for it in (names.experts, "mlp.experts") if at.has(at.weight(f"{it}.gate_up_proj", ""))), None)

    def source(role: str, expert: int, stack: Stack) -> tuple[Source, None]:
        if not stacked:
            return Source(f"{at.hf}{names.experts}.{expert}.{names.roles[_ROLES.index(role)]}.weight"), None
        if role == "down":
            return Source(f"{at.hf}{stacked}.down_proj", stack, expert * stack[1]), None
        return _beside_its_gate(f"{at.hf}{stacked}.gate_up_proj", role, expert, stack), None

    return source


def _in_gguf(at: Scope) -> Callable[[str, int, Stack], Source]:
    is_apart = at.has(at.weight("", "ffn_up.0.weight"))  # As the first Mixtral files were written.
    is_fused = at.has(at.weight("", "ffn_gate_up_exps.weight"))

    def source(role: str, expert: int, stack: Stack) -> Source:
        if is_apart:
            return Source(f"{at.gguf}ffn_{role}.{expert}.weight")
        if is_fused and role != "down":
            return _beside_its_gate(f"{at.gguf}ffn_gate_up_exps.weight", role, expert, stack)
        return Source(f"{at.gguf}ffn_{role}_exps.weight", stack, expert * stack[1])

    return source


def _beside_its_gate(name: str, role: str, expert: int, stack: Stack) -> Source:
    count, rows, columns = stack
    return Source(name, (count, 2 * rows, columns), (2 * expert + (role == "up")) * rows)
