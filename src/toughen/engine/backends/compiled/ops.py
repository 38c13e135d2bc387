"""The forms of a module's operations that are fastest once the steps between them are fused."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from toughen.engine.backends.compiled.fused_winograd import fused_winograd_conv
from toughen.engine.backends.compiled.int8_conv import int8_conv
from toughen.engine.backends.compiled.literals import Literals
from toughen.engine.backends.cpu.strided_conv import phase_kernel, strided_conv
from toughen.engine.backends.cpu.winograd import transform_weight, transforms
from toughen.engine.backends.ops import (
    BatchNormArgs,
    ChannelsLastOps,
    ConvArgs,
    cast_bias,
    channels_last,
    unfused_attention,
)

_WINOGRAD_MIN_CHANNELS = 48
_WINOGRAD_MIN_CHANNELS_BESIDE_INT8 = 128
_INT8_MIN_CHANNELS = 16  # narrower layers gain nothing, and the usual first one would round the pixels
_INT8_MIN_POSITIONS = 64  # in the whole batch; on fewer, rounding the weights costs more than it saves


class TracedOps(ChannelsLastOps):
    """The operations of a pass that is being traced. With `int8`, they multiply in 8 bits where that is faster."""

    def __init__(self, dtype: torch.dtype, winograd: bool, head_weight: Tensor | None, int8: bool) -> None:
        super().__init__(dtype, False, head_weight)
        self._fused_winograd = winograd
        self._int8 = int8
        self._literals = Literals()
        for mirrored in (False, True):  # they are cached, so they must not be made within a trace
            transforms(torch.float32, mirrored)

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is functional.batch_norm:
            return _batch_norm(args[0], BatchNormArgs(*args[1:], **kwargs))
        if func is functional.dropout and args[0].is_cpu and kwargs["training"] and kwargs["p"] > 0:
            return _dropout(*args, **kwargs)
        if func is functional.scaled_dot_product_attention:
            return unfused_attention(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name == "__bool__" and (answer := self._literals.values_of(args[0])) is not None:
            return bool(answer)
        result = super().run(func, args, kwargs)
        self._literals.note_call(name, args, result)
        return result

    def conv2d(self, conv: ConvArgs) -> Tensor:
        geometry = conv.square_geometry()
        if geometry is None:
            return super().conv2d(conv)
        _, stride, padding = geometry
        x = channels_last(conv.input, self.dtype)
        bias = cast_bias(conv.bias, self.dtype)
        suits_int8 = self._suits_int8(conv.input, conv.weight)
        least_channels = _WINOGRAD_MIN_CHANNELS_BESIDE_INT8 if suits_int8 else _WINOGRAD_MIN_CHANNELS
        if self._fused_winograd and conv.winograd_padding(least_channels) is not None:
            return _with_bias(fused_winograd_conv(x, transform_weight(conv.weight), padding), bias)
        if suits_int8:
            return _with_bias(int8_conv(x, conv.weight, stride, padding), bias)
        if conv.stride_and_padding(self.dtype) and not conv.weight.requires_grad:
            weight = channels_last(conv.weight, self.dtype)
            return strided_conv(x, weight, bias, phase_kernel(weight, stride), stride, padding)
        return super().conv2d(conv)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight is self.head_weight or weight.dim() != 2 or not self._suits_int8(input, weight):
            return super().linear(input, weight, bias)
        rows_as_pixels = input.to(self.dtype).reshape(1, -1, 1, weight.shape[1]).permute(0, 3, 1, 2)
        y = int8_conv(rows_as_pixels, weight[:, :, None, None], stride=1, padding=0)
        y = y.permute(0, 2, 3, 1).reshape(*input.shape[:-1], -1)
        return y if bias is None else y + bias.to(self.dtype)

    def _suits_int8(self, x: Tensor, weight: Tensor) -> bool:
        if not self._int8 or weight.requires_grad:
            return False
        positions = x.numel() // weight.shape[1]
        return min(weight.shape[:2]) >= _INT8_MIN_CHANNELS and positions >= _INT8_MIN_POSITIONS


def _with_bias(y: Tensor, bias: Tensor | None) -> Tensor:
    """Return a convolution's output with its bias added to each channel."""
    return y if bias is None else y + bias[:, None, None]


def _dropout(x: Tensor, **kwargs: Any) -> Tensor:
    """Draw the mask in the order in which `x` lies in memory, as an eager pass does and a traced one would not."""
    order = sorted(range(x.dim()), key=x.stride, reverse=True)
    dropped = functional.dropout(x.permute(order), **kwargs)
    return dropped.permute([order.index(axis) for axis in range(x.dim())])


def _batch_norm(x: Tensor, norm: BatchNormArgs) -> Tensor:
    """Compute BatchNorm in plain operations. torch's own one hides from a trace that it writes the statistics."""
    per_channel = (-1, *[1] * (x.dim() - 2))
    if not norm.training:
        scale, shift = norm.affine()
        return (x * scale.view(per_channel) + shift.view(per_channel)).to(x.dtype)
    weight = x.new_ones(x.shape[1], dtype=torch.float32) if norm.weight is None else norm.weight
    bias = torch.zeros_like(weight) if norm.bias is None else norm.bias
    results: tuple[Tensor, Tensor, Tensor] = _NormalisedByBatch.apply(
        x, weight.view(per_channel), bias.view(per_channel), norm.eps
    )
    y, mean, variance = results
    if norm.running_mean is not None:
        count = x.numel() // x.shape[1]
        # Through `data`, as an eager pass that awaits its gradient may hold these tensors.
        norm.running_mean.data.lerp_(mean.flatten(), norm.momentum)
        norm.running_var.data.lerp_(variance.flatten() * (count / (count - 1)), norm.momentum)
    return y


def _image_means(x: Tensor) -> Tensor:
    """Return each image's mean of each channel. Summing image by image keeps a CPU's reads in its cache."""
    return x.mean(tuple(range(2, x.dim())), keepdim=True) if x.dim() > 2 else x


class _NormalisedByBatch(torch.autograd.Function):
    """BatchNorm in train mode, with the closed form of its gradient (Ioffe and Szegedy 2015)."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, Tensor, Tensor]:
        values = x.float()
        mean = _image_means(values).mean(0)
        variance = _image_means((values - mean).square()).mean(0)
        inverse_deviation = (variance + eps).rsqrt()
        ctx.save_for_backward(x, weight, mean, inverse_deviation)
        ctx.mark_non_differentiable(mean, variance)
        return ((values - mean) * (inverse_deviation * weight) + bias).to(x.dtype), mean, variance

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, inverse_deviation = ctx.saved_tensors
        grad = grads[0].float()
        normalised = (x.float() - mean) * inverse_deviation
        mean_grad = _image_means(grad).mean(0)
        mean_product = _image_means(grad * normalised).mean(0)
        input_grad = (grad - mean_grad - normalised * mean_product) * (inverse_deviation * weight)
        count = x.numel() // x.shape[1]
        return input_grad.to(x.dtype), mean_product * count, mean_grad * count, None
