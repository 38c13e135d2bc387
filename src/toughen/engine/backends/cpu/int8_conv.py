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
            sums = _products(images, _pack(kernel, ones, 1, list(images.shape)), ones, None, 3, 1, torch.float32)
        except AttributeError, RuntimeError:  # torch registers oneDNN's operators, but does not promise them
            return None
        if (sums == _LEVELS * weight * kernel[0].numel()).all():
            return weight
    return None


@torch.library.custom_op("toughen::int8_pack", mutates_args=())
def _pack(kernel: Tensor, scale: Tensor, stride: int, image_shape: list[int]) -> Tensor:
    """Put an int8 kernel into oneDNN's layout, and return a ticket that keeps it for as long as it lives."""
    number = next(_tickets)
    _packed_weights[number] = torch.ops.onednn.qconv_prepack(
        kernel, scale, 1.0, 0, [stride] * 2, [0, 0], [1, 1], 1, image_shape
    )
    ticket = torch.tensor(number, device="cpu")
    weakref.finalize(ticket.untyped_storage(), _packed_weights.pop, number)
    return ticket


@_pack.register_fake
def _(kernel: Tensor, scale: Tensor, stride: int, image_shape: list[int]) -> Tensor:
    return kernel.new_empty((), dtype=torch.long)


@torch.library.custom_op("toughen::int8_products", mutates_args=())
def _products(
    levels: Tensor, ticket: Tensor, scale: Tensor, bias: Tensor | None, size: int, stride: int, dtype: torch.dtype
) -> Tensor:
    """Convolve uint8 images with a packed kernel, without padding. Each channel is scaled, and gets its bias."""
    zero_points = torch.zeros_like(scale, dtype=torch.long)
    geometry = ([stride] * 2, [0, 0], [1, 1], 1)
    result: Tensor = torch.ops.onednn.qconv_pointwise(
        levels,
        1.0,
        0,
        _packed_weights[int(ticket)],
        scale,
        zero_points,
        bias,
        *geometry,
        1.0,
        0,
        dtype,
        "none",
        [],
        "",
    )
    return result


@_products.register_fake
def _(
    levels: Tensor, ticket: Tensor, scale: Tensor, bias: Tensor | None, size: int, stride: int, dtype: torch.dtype
) -> Tensor:
    height, width = ((side - size) // stride + 1 for side in levels.shape[2:])
    shape = (len(levels), len(scale), height, width)
    return torch.empty(shape, dtype=dtype, device=levels.device, memory_format=torch.channels_last)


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
        rounded = (weight / weight_scale[:, None, None, None]).round()
        kernel = rounded.to(torch.int8)
        ctx.save_for_backward(kernel, weight_scale)
        ctx.geometry = (x.shape, stride, padding)

        values = x.float()
        lowest = values.amin(_shared_axes(size), keepdim=True).clamp(max=0)
        highest = values.amax(_shared_axes(size), keepdim=True).clamp(min=0)
        scale = ((highest - lowest) / (_LEVELS - 1)).clamp(min=_LEAST_SCALE)
        zero_point = (-lowest / scale).ceil()
        levels = _as_bytes(pad(values, (padding,) * 4) * scale.reciprocal() + zero_point)

        ticket = _pack(kernel, weight_scale, stride, list(levels.shape))
        sums = _products(levels, ticket, weight_scale, None, size, stride, x.dtype)
        sum_of_weights = (rounded.sum((1, 2, 3)) * weight_scale)[:, None, None]
        y: Tensor = (sums - zero_point * sum_of_weights) * scale
        return y.to(x.dtype)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grads
        kernel, weight_scale = ctx.saved_tensors
        shape, stride, padding = ctx.geometry
        phases = phase_kernel(kernel, stride)
        size = phases.shape[-1]
        # With a stride of 1, the rim that the padding would cut off afterwards is not computed.
        trimmed = min(padding, size - 1) if stride == 1 else 0

        values = grad * weight_scale[:, None, None]  # so the forward pass's kernel serves here too
        scale = (values.abs().amax(_shared_axes(size), keepdim=True) / (_MIDDLE - 1)).clamp(min=_LEAST_SCALE)
        levels = _as_bytes(pad(values, (size - 1 - trimmed,) * 4) * scale.reciprocal() + _MIDDLE)

        ones = weight_scale.new_ones(len(phases))
        bias = -_MIDDLE * phases.sum((1, 2, 3), dtype=torch.float32)
        sums = _products(levels, _pack(phases, ones, 1, list(levels.shape)), ones, bias, size, 1, grad.dtype)
        return join_phases((sums * scale).to(grad.dtype), shape, stride, padding - trimmed), None, None, None


def int8_conv(x: Tensor, weight: Tensor, stride: int, padding: int) -> Tensor:
    """Return a convolution with a square float32 kernel that needs no gradient. The result is channels-last."""
    if weight.shape[-1] == 1:
        x = pad(x, (padding,) * 4)[:, :, ::stride, ::stride]
        stride = 1
        padding = 0
    result: Tensor = _Int8Conv.apply(x, weight, stride, padding)
    return result
