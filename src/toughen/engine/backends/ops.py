"""Faster forms of a module's own operations. They read the weights at every call, so they can train."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toughen.engine.backends.cpu.dense_conv import dense_taps
from toughen.engine.backends.cpu.winograd import has_avx512, saved_share, transform_weight, winograd_conv
from toughen.engine.backends.lost_writes import LostWrites

# Below these, Winograd's transforms cost more than the saved multiplications.
WINOGRAD_MIN_CHANNELS = {torch.bfloat16: 128, torch.float32: 128 if has_avx512() else 64}
_WINOGRAD_MIN_SAVING = 0.6
_STRIDED_MAX_BYTES = 32  # in the channels of one pixel
_UNFUSED_ATTENTION_MAX_TOKENS = 1024  # memory grows with their square
_POOLS_AND_RESHAPES = {"adaptive_avg_pool2d", "flatten", "mean", "reshape", "view"}


class ConvArgs(NamedTuple):
    """The arguments of `conv2d`."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1

    def run(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return the convolution of other tensors, with this one's stride, padding, dilation and groups."""
        return torch.conv2d(x, weight, bias, self.stride, self.padding, self.dilation, self.groups)

    def winograd_padding(self, least_channels: int) -> int | None:
        """Return the padding on each side if Winograd's method wins on this convolution, else None."""
        one = (1, (1, 1), [1, 1])
        if self.weight.shape[2:] != (3, 3) or self.stride not in one or self.dilation not in one:
            return None
        if self.groups != 1 or self.input.dim() != 4:
            return None
        if min(self.weight.shape[:2]) < least_channels:
            return None
        if self.padding in (*one, "same"):
            padding = 1
        elif self.padding in (0, (0, 0), [0, 0], "valid"):
            padding = 0
        else:
            return None
        height, width = (side + 2 * padding - 2 for side in self.input.shape[2:])
        return padding if saved_share(height, width) > _WINOGRAD_MIN_SAVING else None

    def dense_taps(self) -> Tensor | None:
        """Return what `dense_weight` needs if the map is so small that a matrix product wins, else None."""
        geometry = self.square_geometry()
        return None if geometry is None else dense_taps(self.input.shape[2:], *geometry)

    def square_geometry(self) -> tuple[int, int, int] | None:
        """Return the kernel's size, stride and padding on a CPU, if each is one number and all else is plain."""
        if not self.input.is_cpu or self.input.dim() != 4 or self.groups != 1 or _on_both_axes(self.dilation) != 1:
            return None
        size = _on_both_axes(self.weight.shape[2:])
        stride = _on_both_axes(self.stride)
        padding = _on_both_axes(self.padding)
        if size is None or stride is None or padding is None:
            return None
        return size, stride, padding

    def stride_and_padding(self, dtype: torch.dtype) -> tuple[int, int] | None:
        """Return the stride and padding if `strided_conv` wins on this convolution, else None."""
        geometry = self.square_geometry()
        if geometry is None or self.weight.shape[1] * dtype.itemsize > _STRIDED_MAX_BYTES:
            return None
        _, stride, padding = geometry
        return None if stride == 1 else (stride, padding)


class BatchNormArgs(NamedTuple):
    """The arguments of `batch_norm` after its input."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    @property
    def tensors(self) -> tuple[Tensor | None, ...]:
        """The running statistics and the parameters."""
        return self.running_mean, self.running_var, self.weight, self.bias

    @property
    def key(self) -> Hashable:
        """What tells this layer from any other."""
        return (*map(id, self.tensors), self.eps)

    def affine(self) -> tuple[Tensor, Tensor]:
        """Return the scale and the shift of each channel in eval mode."""
        weight = 1 if self.weight is None else self.weight
        bias = 0 if self.bias is None else self.bias
        scale = (self.running_var + self.eps).rsqrt() * weight
        return scale, bias - self.running_mean * scale


def _on_both_axes(value: Any) -> int | None:
    """Return the number that a size, stride or padding has on both axes, or None if it has no single one."""
    if isinstance(value, tuple | list) and value[0] == value[-1]:
        value = value[0]
    return value if isinstance(value, int) else None


def channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """Return `tensor` in `dtype` and, if it has four axes, in the channels-last layout."""
    if tensor.is_cpu:  # two passes, as a copy that both casts and transposes is not vectorised
        tensor = tensor.to(dtype)
    return tensor.to(dtype, memory_format=torch.channels_last if tensor.dim() == 4 else torch.preserve_format)


def cast_bias(bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Return `bias` in `dtype`, or None for a layer without one."""
    return None if bias is None else bias.to(dtype)


def direct_conv(conv: ConvArgs, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run `conv` with torch's own kernel, on tensors that are already in their layout and precision."""
    if not _has_slow_bfloat16_gradient(conv, x, weight):
        return conv.run(x, weight, bias)
    with torch.autocast("cpu", enabled=False):
        return conv.run(x.float(), weight.float(), cast_bias(bias, torch.float32)).to(x.dtype)


def _has_slow_bfloat16_gradient(conv: ConvArgs, x: Tensor, weight: Tensor) -> bool:
    """Return whether `conv` is of a depthwise kind that oneDNN differentiates up to 90 times faster in float32."""
    is_depthwise = conv.groups > 1 and weight.shape[1] == 1
    if not (is_depthwise and x.is_cpu):
        return False
    slow_for_input = x.requires_grad and _on_both_axes(conv.stride) != 1
    slow_for_weight = weight.requires_grad and weight.shape[-1] > 3
    return slow_for_input or slow_for_weight


def unfused_attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Compute attention step by step where that is faster: torch's kernel has a slow gradient on a CPU."""
    has_options = any(isinstance(option, Tensor) or bool(option) for option in (*args, *kwargs.values()))
    is_slow = query.is_cpu and query.requires_grad
    if has_options or not is_slow or key.shape[-2] > _UNFUSED_ATTENTION_MAX_TOKENS:
        return functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    scores = (query * query.shape[-1] ** -0.5) @ key.mT
    attended: Tensor = scores.softmax(-1) @ value
    return attended


def _needs_channels_last_gradient(x: Any) -> bool:
    if not (isinstance(x, Tensor) and x.requires_grad and x.dim() == 4):
        return False
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


class _ChannelsLastGradient(torch.autograd.Function):
    """The identity, with a channels-last gradient.

    Pooling and flattening give their gradient back channels-first, and mixed layouts are up to 30 times slower.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> Tensor:
        return grad_outputs[0].contiguous(memory_format=torch.channels_last)


class ChannelsLastOps(TorchFunctionMode):
    """Runs convolutions channels-last in `dtype`. The head stays in float32, so that logits are not rounded."""

    def __init__(self, dtype: torch.dtype, winograd: bool, head_weight: Tensor | None) -> None:
        super().__init__()
        self.dtype = dtype
        self.winograd = winograd
        self.head_weight = head_weight
        self.lost_writes = LostWrites()

    def refresh(self) -> None:
        """Update whatever was computed from the weights, which may have changed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        self.lost_writes.check_call(name, args, kwargs)
        result = self.run(func, args, kwargs)
        self.lost_writes.note_result(name, args, result)
        return result

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Return the result of one call of the module's."""
        if getattr(func, "__name__", "") in _POOLS_AND_RESHAPES and args and _needs_channels_last_gradient(args[0]):
            args = (_ChannelsLastGradient.apply(args[0]), *args[1:])
        if func is functional.scaled_dot_product_attention and self.dtype == torch.bfloat16:
            return unfused_attention(*args, **kwargs)
        if func is torch.conv2d:
            return self.conv2d(ConvArgs(*args, **kwargs))
        if func is functional.linear:
            return self.linear(*args, **kwargs)
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            # Modules flatten with `view`, which a channels-last tensor refuses.
            return args[0].reshape(*args[1:])
        return func(*args, **kwargs)

    def conv2d(self, conv: ConvArgs) -> Tensor:
        x = channels_last(conv.input, self.dtype)
        bias = cast_bias(conv.bias, self.dtype)
        padding = conv.winograd_padding(WINOGRAD_MIN_CHANNELS[self.dtype]) if self.winograd else None
        if padding is not None:
            return winograd_conv(x, transform_weight(conv.weight).to(self.dtype), bias, padding)
        return direct_conv(conv, x, channels_last(conv.weight, self.dtype), bias)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight is not self.head_weight:
            return functional.linear(input, weight, bias)
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(input.float(), weight, bias)
