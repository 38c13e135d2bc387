"""A convolution and its input gradient in 8-bit integers, for the search for adversarial images.

Each image is scaled by its own range, so its answer depends on no other image and on no earlier pass. The
rounding around the products is written in plain operations, which only pay once they are compiled into one loop.
"""

import weakref
from functools import cache
from itertools import count
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from toughen.engine.backends.compiled.storing import stored
from toughen.engine.backends.cpu.strided_conv import join_phases, phase_kernel

FULL_WEIGHT = 127
_LEVELS = 255
_MIDDLE = 128  # oneDNN takes only unsigned images, so this stands for a gradient of zero
_LEAST_SCALE = 1e-37

# oneDNN's packed weights are opaque, so compiled code passes a ticket for them.
_packed_weights: dict[int, Tensor] = {}
_tickets = count()


@cache
def largest_weight() -> int | None:
    """Return the largest weight whose products this processor sums exactly, or None if it has no fast ones.

    Without VNNI or AMX, each pair of products is summed in 16 bits, so the weights get only 7 of their 8 bits.
    """
    if torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"):
        return None
    channels = 64
    images = torch.full((1, channels, 8, 8), _LEVELS, dtype=torch.uint8, device="cpu")
    ones = torch.ones(channels, dtype=torch.float32, device="cpu")
    for weight in (FULL_WEIGHT, FULL_WEIGHT // 2):
        kernel = torch.full((channels, channels, 3, 3), weight, dtype=torch.int8, device="cpu")
        try:
            sums = _convolve(images, kernel, ones, stride=1, padding=0, dtype=torch.float32)
        except AttributeError, RuntimeError:  # torch registers oneDNN's operators, but does not promise them
            return None
        if (sums == _LEVELS * weight * kernel[0].numel()).all():
            return weight
    return None


@torch.library.custom_op("toughen::int8_pack", mutates_args=())
def _pack(kernel: Tensor, stride: int, padding: int, image_shape: list[int]) -> Tensor:
    """Put an int8 kernel into oneDNN's layout, and return a ticket that keeps it for as long as it lives."""
    number = next(_tickets)
    scale = torch.ones(1, dtype=torch.float32, device="cpu")  # the layout does not depend on it
    _packed_weights[number] = torch.ops.onednn.qconv_prepack(
        kernel, scale, 1.0, 0, [stride] * 2, [padding] * 2, [1, 1], 1, image_shape
    )
    ticket = torch.tensor(number, device="cpu")
    weakref.finalize(ticket.untyped_storage(), _packed_weights.pop, number)
    return ticket


@_pack.register_fake
def _(kernel: Tensor, stride: int, padding: int, image_shape: list[int]) -> Tensor:
    return kernel.new_empty((), dtype=torch.long)


def _products(
    levels: Tensor, ticket: Tensor, scale: Tensor, size: int, stride: int, padding: int, dtype: torch.dtype
) -> Tensor:
    """Convolve uint8 images with a packed kernel, and scale each channel of the sums."""
    weights = (_packed_weights[int(ticket)], scale, torch.zeros_like(scale, dtype=torch.long), None)
    geometry = ([stride] * 2, [padding] * 2, [1, 1], 1)
    unscaled = (1.0, 0)
    no_activation: tuple[str, list[float], str] = ("none", [], "")
    result: Tensor = torch.ops.onednn.qconv_pointwise(
        levels, *unscaled, *weights, *geometry, *unscaled, dtype, *no_activation
    )
    return result


def _empty_products(
    levels: Tensor, ticket: Tensor, scale: Tensor, size: int, stride: int, padding: int, dtype: torch.dtype
) -> Tensor:
    """Return a tensor of the shape and layout of `_products`, for a trace."""
    height, width = ((side + 2 * padding - size) // stride + 1 for side in levels.shape[2:])
    shape = (len(levels), len(scale), height, width)
    return torch.empty(shape, dtype=dtype, device=levels.device, memory_format=torch.channels_last)


# `custom_op` would wrap each call in checks that take as long as a small layer.
torch.library.define("toughen::int8_products", torch.library.infer_schema(_products, mutates_args=()))
torch.library.impl("toughen::int8_products", "cpu", _products)
torch.library.register_fake("toughen::int8_products", _empty_products)


def _convolve(
    levels: Tensor, kernel: Tensor, scale: Tensor, stride: int, padding: int, dtype: torch.dtype
) -> Tensor:
    """Convolve uint8 images with an int8 kernel, whose output channels have these scales."""
    ticket = _pack(kernel, stride, padding, list(levels.shape))
    sums: Tensor = torch.ops.toughen.int8_products(levels, ticket, scale, kernel.shape[-1], stride, padding, dtype)
    return sums


def _sums_of_ones(kernel: Tensor, like: Tensor, stride: int, padding: int) -> Tensor:
    """Return what `kernel` makes of an image of ones, which is less where it reaches into the padding."""
    taps = kernel.sum(1, keepdim=True, dtype=torch.float32)
    if padding == 0:
        return taps.sum((1, 2, 3))[:, None, None]
    with torch.autocast("cpu", enabled=False):
        sums = torch.conv2d(taps.new_ones(1, 1, *like.shape[2:]), taps, None, stride, padding)
    return sums.contiguous(memory_format=torch.channels_last)


def _shared_axes(size: int) -> tuple[int, ...]:
    """Return the axes along which values share a scale. A 1 x 1 kernel allows one for each position."""
    return (1,) if size == 1 else (1, 2, 3)


def _as_bytes(levels: Tensor) -> Tensor:
    return levels.round().to(torch.uint8).contiguous(memory_format=torch.channels_last)


class _Int8Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
        size = weight.shape[-1]
        limit = largest_weight()
        assert limit is not None
        weight_scale = (weight.abs().amax((1, 2, 3)) / limit).clamp(min=_LEAST_SCALE)
        kernel = (weight / weight_scale[:, None, None, None]).round().to(torch.int8)
        ctx.save_for_backward(kernel, weight_scale)
        ctx.geometry = (x.shape, stride, padding)

        values = stored(x.contiguous(memory_format=torch.channels_last)).float()
        lowest = values.amin(_shared_axes(size), keepdim=True).clamp(max=0)
        highest = values.amax(_shared_axes(size), keepdim=True).clamp(min=0)
        scale = ((highest - lowest) / (_LEVELS - 1)).clamp(min=_LEAST_SCALE)
        zero_point = (-lowest / scale).ceil()
        levels = _as_bytes(values * scale.reciprocal() + zero_point)

        sums = _convolve(levels, kernel, weight_scale, stride, padding, x.dtype)
        sums_of_ones = _sums_of_ones(kernel, levels, stride, padding) * weight_scale[:, None, None]
        return ((sums - zero_point * sums_of_ones) * scale).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        kernel, weight_scale = ctx.saved_tensors
        shape, stride, padding = ctx.geometry
        phases = phase_kernel(kernel, stride)
        size = phases.shape[-1]
        # With a stride of 1, the rim that the padding would cut off afterwards is not computed.
        trimmed = min(padding, size - 1) if stride == 1 else 0
        rim = size - 1 - trimmed

        values = grad * weight_scale[:, None, None]  # so the forward pass's kernel serves here too
        values = stored(values.contiguous(memory_format=torch.channels_last))
        scale = (values.abs().amax(_shared_axes(size), keepdim=True) / (_MIDDLE - 1)).clamp(min=_LEAST_SCALE)
        levels = _as_bytes(values * scale.reciprocal() + _MIDDLE)

        sums = _convolve(levels, phases, weight_scale.new_ones(len(phases)), 1, rim, torch.float32)
        blocks = (sums - _MIDDLE * _sums_of_ones(phases, levels, 1, rim)) * scale
        return join_phases(blocks.to(grad.dtype), shape, stride, padding - trimmed), None, None, None


def int8_conv(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """Return a convolution with a square float32 kernel that needs no gradient. The result is channels-last."""
    if weight.shape[-1] == 1:
        x = pad(x, (padding,) * 4)[:, :, ::stride, ::stride]
        stride = 1
        padding = 0
    result: Tensor = _Int8Conv.apply(x, weight, stride, padding)
    return result
