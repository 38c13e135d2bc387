"""Faster forms of a module's own operations. They read the weights at every call, so they can train."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toughen.engine.backends.cpu.winograd import has_wide_vectors, saved_share, transform_weight, winograd_conv

# Below these widths the transforms cost more than the saved multiplications.
_WINOGRAD_LEAST_CHANNELS = {torch.bfloat16: 128, torch.float32: 128 if has_wide_vectors() else 64}
_LEAVING_MAPS = {"adaptive_avg_pool2d", "flatten", "mean", "reshape", "view"}
_LONGEST_PLAIN_ATTENTION = 1024  # tokens; memory grows with their square
_NARROW_CHANNELS = {torch.bfloat16: 16, torch.float32: 8}


class Convolution(NamedTuple):
    """The arguments of `conv2d`."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None = None
    stride: Any = 1
    padding: Any = 0
    dilation: Any = 1
    groups: int = 1

    def winograd_padding(self, dtype: torch.dtype) -> int | None:
        """The padding on each side if Winograd's method wins on this convolution, else None."""
        unit = (1, (1, 1), [1, 1])
        paddings = {1: (*unit, "same"), 0: (0, (0, 0), [0, 0], "valid")}
        padding = next((size for size, forms in paddings.items() if self.padding in forms), None)
        plain = self.weight.shape[2:] == (3, 3) and self.stride in unit and self.dilation in unit
        if padding is None or not plain or self.groups != 1 or self.input.dim() != 4:
            return None
        wide = min(self.weight.shape[:2]) >= _WINOGRAD_LEAST_CHANNELS[dtype]
        height, width = (side + 2 * padding - 2 for side in self.input.shape[2:])
        return padding if wide and saved_share(height, width) > 0.6 else None

    def narrow_stride(self, dtype: torch.dtype) -> tuple[int, int] | None:
        """The stride and padding if `strided_conv` wins on this convolution, else None."""
        if not self.input.is_cpu or self.input.dim() != 4 or self.weight.shape[1] > _NARROW_CHANNELS[dtype]:
            return None
        size, stride, padding, dilation = map(_on_both_axes, (self.weight.shape[2:], *self[3:6]))
        return (
            (stride, padding) if size > 0 and stride > 1 and padding >= 0 and dilation == self.groups == 1 else None
        )


class Normalization(NamedTuple):
    """The arguments of `batch_norm` after its input."""

    running_mean: Tensor
    running_var: Tensor
    weight: Tensor | None = None
    bias: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5

    def affine(self) -> tuple[Tensor, Tensor]:
        """The scale and shift of each channel."""
        scale = (self.running_var + self.eps).rsqrt() * (1 if self.weight is None else self.weight)
        return scale, (0 if self.bias is None else self.bias) - self.running_mean * scale


def _on_both_axes(value: Any) -> int:
    """The one number that a setting has, or -1."""
    first, *rest = {*value} if isinstance(value, tuple | list) else {value}
    return first if isinstance(first, int) and not rest else -1


def channels_last(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    if tensor.is_cpu:  # two passes, as a copy that both casts and transposes is not vectorised
        tensor = tensor.to(dtype)
    return tensor.to(dtype, memory_format=torch.channels_last if tensor.dim() == 4 else torch.preserve_format)


def direct_conv(conv: Convolution, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`conv`, on tensors that are already in their layout and precision."""
    depthwise = conv.groups > 1 and x.is_cpu and weight.shape[1] == 1
    if not depthwise or not (
        (x.requires_grad and _on_both_axes(conv.stride) != 1) or (weight.requires_grad and weight.shape[-1] > 3)
    ):
        return torch.conv2d(x, weight, bias, *conv[3:])
    # For these depthwise convolutions, oneDNN's bfloat16 gradients are up to 90 times slower than its float32 ones.
    with torch.autocast("cpu", enabled=False):
        return torch.conv2d(x.float(), weight.float(), None if bias is None else bias.float(), *conv[3:]).to(
            x.dtype
        )


def _attention(query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """torch's fused attention has a slow bfloat16 gradient on a CPU."""
    has_options = any(it is not None and (isinstance(it, Tensor) or it) for it in (*args, *kwargs.values()))
    if has_options or not (query.is_cpu and query.requires_grad) or key.shape[-2] > _LONGEST_PLAIN_ATTENTION:
        return functional.scaled_dot_product_attention(query, key, value, *args, **kwargs)
    attended: Tensor = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1) @ value
    return attended


def _is_learning_map(x: Any) -> bool:
    is_map = isinstance(x, Tensor) and x.requires_grad and x.dim() == 4
    return is_map and x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


class _KeepLayout(torch.autograd.Function):
    """Pooling and flattening give their gradient back channels-first. Mixed layouts are up to 30 times slower."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor) -> Tensor:
        return incoming[0].contiguous(memory_format=torch.channels_last)


class LiveOps(TorchFunctionMode):
    """Convolutions run channels-last in `dtype`. The head stays in float32, so logits are not rounded."""

    def __init__(self, dtype: torch.dtype, winograd: bool, head_weight: Tensor | None) -> None:
        super().__init__()
        self.dtype, self.winograd, self.head_weight = dtype, winograd, head_weight

    def refresh(self) -> None:
        """The weights may have changed."""

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__name__", "") in _LEAVING_MAPS and args and _is_learning_map(args[0]):
            args = (_KeepLayout.apply(args[0]), *args[1:])
        if func is functional.scaled_dot_product_attention and self.dtype == torch.bfloat16:
            return _attention(*args, **kwargs)
        if func is torch.conv2d:
            return self.conv2d(Convolution(*args, **kwargs))
        if func is functional.linear:
            return self.linear(*args, **kwargs)
        if func is Tensor.view and len(args) > 1 and not isinstance(args[1], torch.dtype):
            # Modules flatten with `view`, which a channels-last tensor refuses.
            return args[0].reshape(*args[1:])
        return func(*args, **kwargs)

    def conv2d(self, conv: Convolution) -> Tensor:
        x = channels_last(conv.input, self.dtype)
        bias = None if conv.bias is None else conv.bias.to(self.dtype)
        padding = conv.winograd_padding(self.dtype) if self.winograd else None
        if padding is not None:
            return winograd_conv(x, transform_weight(conv.weight).to(self.dtype), bias, padding)
        return direct_conv(conv, x, channels_last(conv.weight, self.dtype), bias)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight is not self.head_weight:
            return functional.linear(input, weight, bias)
        with torch.autocast(input.device.type, enabled=False):
            return functional.linear(input.float(), weight, bias)


class PlannedOps(LiveOps):
    """Knows from a trace what comes next, and may do that call's work too."""

    def __init__(self, dtype: torch.dtype, winograd: bool, head_weight: Tensor | None) -> None:
        super().__init__(dtype, winograd, head_weight)
        self._unclaimed: dict[int, Tensor] = {}

    def _ahead(self, result: Tensor) -> Tensor:
        self._unclaimed[id(result)] = result
        return result

    def _claim(self, argument: Tensor) -> bool:
        """Whether the present call's work is already in its argument."""
        return self._unclaimed.pop(id(argument), None) is not None

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        TorchFunctionMode.__exit__(self, exc_type, exc_val, exc_tb)
        unclaimed, self._unclaimed = self._unclaimed, {}
        if unclaimed and exc_type is None:
            raise RuntimeError("its layers run in another order from one pass to the next")
