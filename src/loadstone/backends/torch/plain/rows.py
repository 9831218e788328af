"""Operations on each token's values by themselves. The arithmetic is float32."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loadstone.model.spec import Activation

_ACTIVATIONS: dict[Activation | None, Callable[[Tensor], Tensor]] = {
    None: lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": functional.silu,
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, centred: bool, out_dtype: torch.dtype
) -> Tensor:
    """Each stretch of a row that is as long as the weight, or without one the whole row."""
    size = x.shape[1] if weight is None else len(weight)
    parts = x.float().unflatten(1, (x.shape[1] // size, size))
    if centred:
        parts = parts - parts.mean(2, keepdim=True)
    parts = functional.rms_norm(parts, (size,), weight, epsilon)
    return (parts if bias is None else parts + bias).flatten(1).to(out_dtype)


def rotate(x: Tensor, turns: Tensor, head_size: int, adjacent: bool) -> Tensor:
    """`turns` has each token's cosines and sines, one for each pair. A head's values beyond the pairs stay."""
    heads, pairs = x.unflatten(1, (x.shape[1] // head_size, head_size)).float(), turns.shape[2]
    cosines, sines = turns[:, :1], turns[:, 1:]
    firsts = slice(0, 2 * pairs, 2) if adjacent else slice(pairs)
    seconds = slice(1, 2 * pairs, 2) if adjacent else slice(pairs, 2 * pairs)
    out = heads.clone(memory_format=torch.contiguous_format)
    out[..., firsts].mul_(cosines).addcmul_(heads[..., seconds], sines, value=-1)
    out[..., seconds].mul_(cosines).addcmul_(heads[..., firsts], sines)
    return out.flatten(1)


def activate(gate: Tensor | None, up: Tensor, activation: Activation | None, out_dtype: torch.dtype) -> Tensor:
    """activation(gate) * up, or without a gate, activation(up). A gate of one column serves all."""
    if activation == "clamped_swiglu":
        assert gate is not None
        gate = gate.float().clamp(max=7)
        return (up.float().clamp(-7, 7).add_(1) * gate).mul_((1.702 * gate).sigmoid_()).to(out_dtype)
    function = _ACTIVATIONS[activation]
    return (function(up.float()) if gate is None else function(gate.float()) * up).to(out_dtype)
