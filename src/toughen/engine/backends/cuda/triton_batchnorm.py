# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator, no-untyped-def"
"""BatchNorm and the activation after it, as one pass over GPU memory. torch takes two, and they are half of a
residual network's time. Images are channels-last, so a kernel sees (rows, channels).
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS, _COLUMNS = tl.constexpr(64), tl.constexpr(64)


@triton.jit
def _tile(x, mean, variance, weight, bias, eps, rows, channels):
    """This program's place, its standardised values, their slope, and what goes into the activation."""
    across = tl.cdiv(channels, _COLUMNS)
    column = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    row = (tl.program_id(0) // across).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    at, used = row * channels + column, column < channels
    inside = (row < rows) & used
    inverse, gain = tl.rsqrt(tl.load(variance + column, used, 1.0) + eps), tl.load(weight + column, used, 0.0)
    standard = (tl.load(x + at, inside, 0.0).to(tl.float32) - tl.load(mean + column, used, 0.0)) * inverse
    return at, inside, column, standard, gain * inverse, standard * gain + tl.load(bias + column, used, 0.0)


@triton.jit
def _before_activation(gradient, at, inside, z, activation: tl.constexpr):
    dz = tl.load(gradient + at, inside, 0.0).to(tl.float32)
    if activation == "relu":
        dz = tl.where(z > 0, dz, 0.0)
    if activation == "silu":
        gate = tl.sigmoid(z)
        dz = dz * gate * (1 + z * (1 - gate))
    return dz


@triton.jit(do_not_specialize=["rows"])
def _forward(x, mean, variance, weight, bias, eps, rows, channels, y, activation: tl.constexpr):
    at, inside, _, _, _, z = _tile(x, mean, variance, weight, bias, eps, rows, channels)
    if activation == "relu":
        z = tl.where(z < 0, 0.0, z)  # keeps NaN
    if activation == "silu":
        z = z * tl.sigmoid(z)
    tl.store(y + at, z, inside)


@triton.jit(do_not_specialize=["rows"])
def _sums(x, mean, variance, weight, bias, eps, rows, channels, gradient, sums, activation: tl.constexpr):
    """Each tile's share of the gradients of bias and weight."""
    at, inside, column, standard, _, z = _tile(x, mean, variance, weight, bias, eps, rows, channels)
    dz = _before_activation(gradient, at, inside, z, activation)
    place = sums + tl.program_id(0) // tl.cdiv(channels, _COLUMNS) * 2 * channels + column
    tl.store(place, tl.sum(dz, 0)[None, :], column < channels)
    tl.store(place + channels, tl.sum(dz * standard, 0)[None, :], column < channels)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    x, mean, variance, weight, bias, eps, rows, channels, gradient, sums, dx,
    activation: tl.constexpr, of_batch: tl.constexpr,
):  # fmt: skip
    at, inside, column, standard, slope, z = _tile(x, mean, variance, weight, bias, eps, rows, channels)
    dz = _before_activation(gradient, at, inside, z, activation)
    if of_batch:  # the statistics depend on the input too
        used = column < channels
        dz -= tl.load(sums + column, used, 0.0) / rows
        dz -= standard * (tl.load(sums + channels + column, used, 0.0) / rows)
    tl.store(dx + at, dz * slope, inside)


def _tiles(x: Tensor) -> tuple[int, int, int, tuple[int]]:
    """Rows, channels, tiles down, and the grid of all tiles."""
    rows, channels = x.numel() // x.shape[1], x.shape[1]
    down = -(-rows // _ROWS.value)
    return rows, channels, down, (down * -(-channels // _COLUMNS.value),)


class NormAndActivation(torch.autograd.Function):
    """apply(x, mean, variance, weight, bias, eps, activation, of_batch), for a dense channels-last `x`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.eps, ctx.activation, ctx.of_batch = arguments
        ctx.save_for_backward(*tensors)
        y: Tensor = torch.empty_like(tensors[0])
        rows, channels, _, grid = _tiles(y)
        with torch.cuda.device_of(y):
            _forward[grid](*tensors, ctx.eps, rows, channels, y, ctx.activation)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *incoming: Tensor) -> tuple[Tensor | None, ...]:
        x, sums, *_ = tensors = ctx.saved_tensors
        rows, channels, down, grid = _tiles(x)
        shared = (*tensors, ctx.eps, rows, channels, incoming[0].contiguous(memory_format=torch.channels_last))
        dx, of_bias, of_weight = torch.empty_like(x), None, None
        if ctx.of_batch or any(ctx.needs_input_grad[1:]):
            shares = sums.new_empty(down, 2, channels)
            _sums[grid](*shared, shares, ctx.activation)
            of_bias, of_weight = sums = shares.sum(0)
        _backward[grid](*shared, sums, dx, ctx.activation, ctx.of_batch)
        return dx, None, None, of_weight, of_bias, None, None, None
