"""The input gradient of a strided convolution on few channels, such as a network's first layer.

oneDNN vectorises it over the input channels, so most lanes idle. Here the stride's phases become channels of one
convolution of stride 1, which is two to three times as fast.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad


def phase_kernel(weight: Tensor, stride: int) -> Tensor:
    """Turn an (out, in, k, k) weight into the gradient's kernel: (stride * stride * in, out, taps, taps)."""
    outputs, inputs, size, _ = weight.shape
    taps = math.ceil(size / stride)
    padded = pad(weight, (0, taps * stride - size) * 2).reshape(outputs, inputs, taps, stride, taps, stride)
    phases = padded.flip(2, 4).permute(3, 5, 1, 0, 2, 4).reshape(-1, outputs, taps, taps)
    return phases.contiguous(memory_format=torch.channels_last)


def join_phases(blocks: Tensor, shape: torch.Size, stride: int, padding: int) -> Tensor:
    """Turn the full convolution of an output's gradient with a `phase_kernel` into the gradient of the input."""
    count, channels, height, width = shape
    rows, columns = (stride * side for side in blocks.shape[2:])
    by_phase = blocks.permute(0, 2, 3, 1).unflatten(3, (stride, stride, channels))
    gradient: Tensor = by_phase.transpose(2, 3).reshape(count, rows, columns, channels).permute(0, 3, 1, 2)
    gradient = gradient[:, :, padding : padding + height, padding : padding + width]
    if gradient.shape == shape:
        return gradient
    return pad(gradient, (0, width - gradient.shape[3], 0, height - gradient.shape[2]))  # no window covered these


class _StridedConv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, phases: Tensor, stride: int, padding: int
    ) -> Tensor:
        ctx.phases = phases
        ctx.stride = stride
        ctx.padding = padding
        ctx.shape = x.shape
        return torch.conv2d(x, weight, bias, stride, padding)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        blocks = torch.conv2d(grads[0], ctx.phases, padding=ctx.phases.shape[2] - 1)
        return join_phases(blocks, ctx.shape, ctx.stride, ctx.padding), None, None, None, None, None


def strided_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, phases: Tensor, stride: int, padding: int
) -> Tensor:
    """Return a convolution whose weights need no gradient, with `phases` from `phase_kernel`."""
    result: Tensor = _StridedConv.apply(x, weight, bias, phases, stride, padding)
    return result
