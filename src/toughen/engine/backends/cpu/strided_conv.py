"""The input gradient of a strided convolution on few channels, such as a network's first layer.

oneDNN vectorises it over the input channels, so most lanes idle. Here the stride's phases become channels of one
convolution of stride 1, which is two to three times as fast.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def phase_kernel(weight: Tensor, stride: int) -> Tensor:
    """(out, in, k, k) to (stride * stride * in, out, taps, taps)."""
    outputs, inputs, size, _ = weight.shape
    taps = -(-size // stride)
    padded = pad(weight, (0, taps * stride - size) * 2).reshape(outputs, inputs, taps, stride, taps, stride)
    phases = padded.flip(2, 4).permute(3, 5, 1, 0, 2, 4).reshape(-1, outputs, taps, taps)
    return phases.contiguous(memory_format=torch.channels_last)


class _Strided(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, phases: Tensor, stride: int, padding: int
    ) -> Tensor:
        ctx.phases, ctx.stride, ctx.padding, ctx.shape = phases, stride, padding, x.shape
        return torch.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (count, channels, height, width), stride, first = ctx.shape, ctx.stride, ctx.padding
        blocks = torch.conv2d(grads[0], ctx.phases, padding=ctx.phases.shape[2] - 1).permute(0, 2, 3, 1)
        rows, columns = (stride * side for side in blocks.shape[1:3])
        gradient = blocks.unflatten(3, (stride, -1)).transpose(2, 3).reshape(count, rows, columns, channels)
        # The convolution's padding is cut off, and pixels that no window covered get zeros.
        margins = (0, 0, -first, first + width - columns, -first, first + height - rows)
        return pad(gradient, margins).permute(0, 3, 1, 2), None, None, None, None, None


def strided_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, phases: Tensor, stride: int, padding: int
) -> Tensor:
    """A convolution whose weights need no gradient, with `phases` from `phase_kernel`."""
    result: Tensor = _Strided.apply(x, weight, bias, phases, stride, padding)
    return result
