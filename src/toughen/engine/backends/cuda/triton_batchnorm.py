# mypy: disable-error-code="import-untyped, import-not-found, untyped-decorator, no-untyped-def"
"""BatchNorm and the activation after it, as one pass over GPU memory.

torch takes two, and they are half of a residual network's time.
Images are channels-last, so a kernel sees (rows, channels).
"""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = tl.constexpr(64)
_COLUMNS = tl.constexpr(64)
_OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless it is stated


@triton.jit
def _tile(x, mean, variance, weight, bias, eps, rows, channels):
    """Return this tile's offsets, mask and columns, its standardised values, their slope, and the output."""
    across = tl.cdiv(channels, _COLUMNS)
    column = tl.program_id(0) % across * _COLUMNS + tl.arange(0, _COLUMNS)[None, :]
    row = (tl.program_id(0) // across).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    at = row * channels + column
    used = column < channels
    inside = (row < rows) & used
    inverse = tl.rsqrt(tl.load(variance + column, used, 1.0) + eps)
    gain = tl.load(weight + column, used, 0.0)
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
    """Store each tile's share of the gradients of bias and weight."""
    at, inside, column, standard, _, z = _tile(x, mean, variance, weight, bias, eps, rows, channels)
    dz = _before_activation(gradient, at, inside, z, activation)
    place = sums + tl.program_id(0) // tl.cdiv(channels, _COLUMNS) * 2 * channels + column
    tl.store(place, tl.sum(dz, 0)[None, :], column < channels)
    tl.store(place + channels, tl.sum(dz * standard, 0)[None, :], column < channels)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    x, mean, variance, weight, bias, eps, rows, channels, gradient, sums, dx,
    activation: tl.constexpr, batch_statistics: tl.constexpr,
):  # fmt: skip
    at, inside, column, standard, slope, z = _tile(x, mean, variance, weight, bias, eps, rows, channels)
    dz = _before_activation(gradient, at, inside, z, activation)
    if batch_statistics:  # the statistics depend on the input too
        used = column < channels
        dz -= tl.load(sums + column, used, 0.0) / rows
        dz -= standard * (tl.load(sums + channels + column, used, 0.0) / rows)
    tl.store(dx + at, dz * slope, inside)


def _tiles(x: Tensor) -> tuple[int, int, int, tuple[int]]:
    """Return the numbers of rows, of channels and of tiles down, and the launch grid of all tiles."""
    channels = x.shape[1]
    rows = x.numel() // channels
    down = math.ceil(rows / _ROWS.value)
    across = math.ceil(channels / _COLUMNS.value)
    return rows, channels, down, (down * across,)


class NormAndActivation(torch.autograd.Function):
    """BatchNorm and an activation, for a dense channels-last `x`.

    Call it as `apply(x, mean, variance, weight, bias, eps, activation, batch_statistics)`.
    """

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        *tensors, ctx.eps, ctx.activation, ctx.batch_statistics = arguments
        ctx.save_for_backward(*tensors)
        y: Tensor = torch.empty_like(tensors[0])
        rows, channels, _, grid = _tiles(y)
        with torch.cuda.device_of(y):
            _forward[grid](*tensors, ctx.eps, rows, channels, y, ctx.activation, **_OPTIONS)
        return y

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        x, mean, *_ = tensors
        rows, channels, down, grid = _tiles(x)
        gradient = grad_outputs[0].contiguous(memory_format=torch.channels_last)
        shared = (*tensors, ctx.eps, rows, channels, gradient)
        dx = torch.empty_like(x)
        dbias = None
        dweight = None
        sums = mean  # the kernel needs a pointer even where it does not read the sums
        if ctx.batch_statistics or any(ctx.needs_input_grad[1:]):
            shares = mean.new_empty(down, 2, channels)
            _sums[grid](*shared, shares, ctx.activation, **_OPTIONS)
            sums = shares.sum(0)
            dbias, dweight = sums
        _backward[grid](*shared, sums, dx, ctx.activation, ctx.batch_statistics, **_OPTIONS)
        return dx, None, None, dweight, dbias, None, None, None
