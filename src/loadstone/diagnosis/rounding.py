"""Rounds a torch model as quantisation or a 16-bit type does, to learn how far rounding alone moves this model."""

from collections.abc import Callable

import torch

_WEIGHT_BLOCK = 32

Rounding = Callable[[torch.Tensor], torch.Tensor]


def round_activations(network: torch.nn.Module, block: int) -> None:
    """From now on, each matrix meets 8-bit inputs, as quantised ones do in our kernels."""
    _round_inputs(network, lambda values: _rounded(values, 8, block))


def round_products(network: torch.nn.Module, dtype: torch.dtype) -> None:
    """Both factors get a 16-bit type's precision. They keep their range, as they do on a device."""

    def narrowed(values: torch.Tensor) -> torch.Tensor:
        fractions, exponents = torch.frexp(values)
        return torch.ldexp(fractions.to(dtype).float(), exponents)

    _round_inputs(network, narrowed)
    _round_matrices(network, narrowed)


def _round_inputs(network: torch.nn.Module, rounded: Rounding) -> None:
    def rounded_input(module: torch.nn.Module, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        return (rounded(inputs[0]), *inputs[1:])

    for module in network.modules():
        if not isinstance(module, torch.nn.Embedding) and any(p.ndim > 1 for p in module.parameters(recurse=False)):
            module.register_forward_pre_hook(rounded_input)


def round_weights(network: torch.nn.Module, bits: float) -> None:
    _round_matrices(network, lambda rows: rows.bfloat16() if bits > 8 else _rounded(rows, bits, _WEIGHT_BLOCK))


def _round_matrices(network: torch.nn.Module, rounded: Rounding) -> None:
    for weight in network.parameters():
        if weight.ndim > 1:
            for rows in torch.split(weight.data, 1024 if weight.ndim == 2 else 1):
                rows.copy_(rounded(rows))


def _rounded(values: torch.Tensor, bits: float, block: int) -> torch.Tensor:
    """Each block of the last axis, on 2**bits even steps between minus and plus its largest value."""
    width = values.shape[-1]
    blocks = torch.nn.functional.pad(values, (0, -width % block)).reshape(*values.shape[:-1], -1, block)
    step = (blocks.abs().amax(-1, keepdim=True) / 2 ** (bits - 1)).clamp_min(1e-30)
    return torch.flatten(torch.round(blocks / step) * step, -2)[..., :width]
