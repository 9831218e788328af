"""Operations on each token's values by themselves, in one launch each."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loadstone.model.spec import Activation

VALUES_AT_ONCE = 1024
"""For a program of four warps."""


def normalise(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, centred: bool, out_dtype: torch.dtype
) -> Tensor:
    out = torch.empty(x.shape, dtype=out_dtype, device=x.device)
    rows, width = x.shape
    size = width if weight is None else len(weight)
    if count := out.numel() and rows * width // size:
        columns, at_once = tile_for(size)
        warps = min(max(columns // 512, 4), 16)
        _normalise[(-(-count // at_once),)](
            x, weight, bias, out, count, x.stride(0), float(epsilon), width // size, size, centred, at_once, columns,
            num_warps=warps,
        )  # fmt: skip
    return out


def rotate(x: Tensor, turns: Tensor, head_size: int, adjacent: bool) -> Tensor:
    out = torch.empty(x.shape, dtype=torch.float32, device=x.device)
    if count := out.numel() // head_size:
        heads, pairs = x.shape[1] // head_size, turns.shape[2]
        columns, at_once = tile_for(head_size)
        _rotate[(-(-count // at_once),)](
            x, turns.contiguous(), out, count, x.stride(0), heads, head_size, pairs, adjacent, at_once, columns
        )
    return out


def activate(gate: Tensor | None, up: Tensor, activation: Activation | None, out_dtype: torch.dtype) -> Tensor:
    out = torch.empty(up.shape, dtype=out_dtype, device=up.device)
    if out.numel():
        (rows, width), gate_stride = up.shape, 0 if gate is None else gate.stride(0)
        is_one_gate = gate is not None and gate.shape[1] == 1
        _activate[(rows, -(-width // VALUES_AT_ONCE))](
            gate, up, out, gate_stride, up.stride(0), width, activation or "none", is_one_gate, VALUES_AT_ONCE
        )
    return out


def tile_for(size: int) -> tuple[int, int]:
    """The columns of a tile that holds stretches of this size, and how many of them it takes."""
    columns = 1 << (size - 1).bit_length()
    return columns, max(1, VALUES_AT_ONCE // columns)


@triton.jit
def own_stretches(count: tl.tensor, AT_ONCE: tl.constexpr) -> tl.tuple:
    """This program's, as a column, when those of all rows are counted together. And which of them exist."""
    stretches = tl.program_id(0) * AT_ONCE + tl.arange(0, AT_ONCE)[:, None]
    return stretches, stretches < count


@triton.jit
def start_of(stretches: tl.tensor, stride: tl.tensor, PER_ROW: tl.constexpr, SIZE: tl.constexpr) -> tl.tensor:
    return (stretches // PER_ROW).to(tl.int64) * stride + stretches % PER_ROW * SIZE


@triton.jit(do_not_specialize=["count"])
def _normalise(
    x: tl.tensor, weight: tl.tensor, bias: tl.tensor, out: tl.tensor, count: tl.tensor, stride: tl.tensor,
    epsilon: tl.tensor, PER_ROW: tl.constexpr, SIZE: tl.constexpr, CENTRED: tl.constexpr, AT_ONCE: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    stretches, exist = own_stretches(count, AT_ONCE)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = exist & (columns < SIZE)
    values = tl.load(x + start_of(stretches, stride, PER_ROW, SIZE) + columns, inside, 0).to(tl.float32)
    if CENTRED:
        values = tl.where(inside, values - tl.sum(values, 1, keep_dims=True) / SIZE, 0)
    values *= tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / SIZE + epsilon)
    if weight is not None:
        values *= tl.load(weight + columns, columns < SIZE)
    if bias is not None:
        values += tl.load(bias + columns, columns < SIZE)
    tl.store(out + stretches.to(tl.int64) * SIZE + columns, values, inside)


@triton.jit(do_not_specialize=["count"])
def _rotate(
    x: tl.tensor, turns: tl.tensor, out: tl.tensor, count: tl.tensor, stride: tl.tensor, HEADS: tl.constexpr,
    SIZE: tl.constexpr, PAIRS: tl.constexpr, ADJACENT: tl.constexpr, AT_ONCE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    heads, exist = own_stretches(count, AT_ONCE)
    x += start_of(heads, stride, HEADS, SIZE)
    out += heads.to(tl.int64) * SIZE
    columns, pairs = tl.arange(0, COLUMNS)[None, :], tl.arange(0, COLUMNS // 2)[None, :]
    turning = exist & (pairs < PAIRS)
    turns += (heads // HEADS).to(tl.int64) * (2 * PAIRS) + pairs
    cosines, sines = tl.load(turns, turning), tl.load(turns + PAIRS, turning)
    if ADJACENT:
        inside = exist & (columns < 2 * PAIRS)
        firsts, seconds = tl.split(tl.load(x + columns, inside).to(tl.float32).reshape(AT_ONCE, COLUMNS // 2, 2))
    else:
        firsts, seconds = tl.load(x + pairs, turning).to(tl.float32), tl.load(x + PAIRS + pairs, turning).to(tl.float32)
    firsts, seconds = firsts * cosines - seconds * sines, seconds * cosines + firsts * sines
    if ADJACENT:
        tl.store(out + columns, tl.interleave(firsts, seconds), inside)
    else:
        tl.store(out + pairs, firsts, turning)
        tl.store(out + PAIRS + pairs, seconds, turning)
    if 2 * PAIRS < SIZE:
        staying = exist & (columns >= 2 * PAIRS) & (columns < SIZE)
        tl.store(out + columns, tl.load(x + columns, staying), staying)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """Of float32."""
    if ACTIVATION == "silu":
        x /= 1 + tl.exp(-x)
    elif ACTIVATION == "relu":
        x = tl.where(x < 0, 0, x)  # A maximum would drop NaN.
    elif ACTIVATION == "gelu":
        x *= 0.5 + 0.5 * tl.erf(0.7071067811865476 * x)
    elif ACTIVATION == "sigmoid":
        x = 1 / (1 + tl.exp(-x))
    elif ACTIVATION == "clamped_swiglu":
        x = tl.where(x > 7, 7, x)
        x /= 1 + tl.exp(-1.702 * x)
    elif ACTIVATION == "gelu_tanh":
        x /= 1 + tl.exp(-1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(y)) / 2 is logistic in 2y.
    else:
        tl.static_assert(ACTIVATION == "none")
    return x


@triton.jit
def _activate(
    gate: tl.tensor, up: tl.tensor, out: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor, width: tl.tensor,
    ACTIVATION: tl.constexpr, ONE_GATE: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = columns < width
    values = tl.load(up + row * up_stride + columns, inside).to(tl.float32)
    if ACTIVATION == "clamped_swiglu":
        values = tl.where(values > 7, 7, tl.where(values < -7, -7, values)) + 1
    if gate is None:
        values = activated(values, ACTIVATION)
    elif ONE_GATE:
        values *= activated(tl.load(gate + row * gate_stride).to(tl.float32), ACTIVATION)
    else:
        values *= activated(tl.load(gate + row * gate_stride + columns, inside).to(tl.float32), ACTIVATION)
    tl.store(out + row * width + columns, values, inside)
