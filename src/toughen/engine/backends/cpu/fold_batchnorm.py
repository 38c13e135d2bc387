"""Operations for a frozen module in eval mode: weights prepared once, with BatchNorm folded into them."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from toughen.engine.backends.cpu.dense_conv import dense_conv, dense_weight
from toughen.engine.backends.cpu.strided_conv import phase_kernel, strided_conv
from toughen.engine.backends.cpu.winograd import transform_weight, winograd_conv
from toughen.engine.backends.ops import (
    WINOGRAD_MIN_CHANNELS,
    BatchNormArgs,
    ChannelsLastOps,
    ConvArgs,
    cast_bias,
    channels_last,
    direct_conv,
)
from toughen.models import Trace
from toughen.utils.modules import tensor_arguments

_READS_NO_VALUES = {"__get__", "__len__", "dim", "numel", "size"}  # unless the result is a tensor
_ANOTHER_ORDER = "its layers run in another order from one pass to the next"


class FoldedOps(ChannelsLastOps):
    """Caches the weights at its first call after `refresh`, and folds BatchNorm into the convolution before it.

    The tensor between the two is never computed, so the module gets a placeholder for it. On a branch that the
    trace did not take, something else may read that. This raises, and the engine runs the plain module.
    """

    def __init__(
        self, dtype: torch.dtype, winograd: bool, head_weight: Tensor | None, module: nn.Module, trace: Trace
    ) -> None:
        super().__init__(dtype, winograd, head_weight)
        # Only the module's own tensors are cached. Computed weights may change from one pass to the next.
        self._module_tensors = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
        self._folded_norms = self._find_foldable_norms(trace)
        self._weight_cache: dict[Hashable, tuple[Tensor, Any]] = {}
        self._conv_cache: dict[Hashable, Callable[[Tensor], Tensor]] = {}
        self._placeholders: dict[int, Tensor] = {}
        self._normalised: dict[tuple[int, Hashable], Tensor] = {}  # by the placeholder and its BatchNorm

    def refresh(self) -> None:
        self._weight_cache.clear()
        self._conv_cache.clear()

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is functional.batch_norm:
            norm = BatchNormArgs(*args[1:], **kwargs)
            if self._is_constant(norm):
                return self._batch_norm(args[0], norm)
        result = super().run(func, args, kwargs)
        if isinstance(result, Tensor) or getattr(func, "__name__", "") not in _READS_NO_VALUES:
            self._require_computed(args, kwargs)
        return result

    def __exit__(self, exc_type: Any, exc_val: Any, exc_tb: Any) -> None:
        TorchFunctionMode.__exit__(self, exc_type, exc_val, exc_tb)
        never_read = self._normalised
        self._normalised = {}
        self._placeholders = {}
        if never_read and exc_type is None:
            raise RuntimeError(_ANOTHER_ORDER)

    def conv2d(self, conv: ConvArgs) -> Tensor:
        # On small batches, choosing the algorithm would take as long as the convolution.
        geometry = repr((conv.stride, conv.padding, conv.dilation, conv.groups))
        key = (id(conv.weight), id(conv.bias), conv.input.shape[1:], conv.input.requires_grad, geometry)
        if key not in self._conv_cache:
            if not self._belong_to_module(conv.weight, conv.bias):
                return super().conv2d(conv)
            self._conv_cache[key] = self._choose_algorithm(conv)
        y = self._conv_cache[key](channels_last(conv.input, self.dtype))
        if id(conv.weight) in self._folded_norms:
            return self._defer(y, self._folded_norms[id(conv.weight)].key)
        return y

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight is self.head_weight or not self._belong_to_module(weight, bias):
            return super().linear(input, weight, bias)
        key = (id(weight), id(bias))
        if key not in self._weight_cache:
            self._weight_cache[key] = weight.to(self.dtype), cast_bias(bias, self.dtype)
        return functional.linear(input, *self._weight_cache[key])

    def _defer(self, normalised: Tensor, norm: Hashable) -> Tensor:
        """Return a placeholder for a convolution's output, and keep `normalised` for the call of its BatchNorm."""
        placeholder = normalised.new_full((), torch.nan).expand(normalised.shape)
        self._placeholders[id(placeholder)] = placeholder
        self._normalised[id(placeholder), norm] = normalised
        return placeholder

    def _require_computed(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        for tensor in tensor_arguments(args, kwargs):
            if id(tensor) in self._placeholders:
                raise RuntimeError(_ANOTHER_ORDER)

    def _belong_to_module(self, *tensors: Tensor | None) -> bool:
        return all(tensor is None or id(tensor) in self._module_tensors for tensor in tensors)

    def _is_constant(self, norm: BatchNormArgs) -> bool:
        return not norm.training and self._belong_to_module(*norm.tensors)

    def _find_foldable_norms(self, trace: Trace) -> dict[int, BatchNormArgs]:
        """Return each BatchNorm that alone reads a convolution's output, by the id of that convolution's weight."""
        convolutions = [call for call in trace.calls if call.func is torch.conv2d]
        weight_ids = [id(ConvArgs(*call.args, **call.kwargs).weight) for call in convolutions]
        uses = Counter(weight_ids)
        norms = {}
        for weight_id, call in zip(weight_ids, convolutions, strict=True):
            if uses[weight_id] > 1 or len(call.consumers) != 1:
                continue
            (consumer,) = call.consumers
            if consumer.func is functional.batch_norm:
                norm = BatchNormArgs(*consumer.args[1:], **consumer.kwargs)
                if self._is_constant(norm):
                    norms[weight_id] = norm
        return norms

    def _choose_algorithm(self, conv: ConvArgs) -> Callable[[Tensor], Tensor]:
        """Return the fastest function that computes `conv` from its input."""
        taps = conv.dense_taps()
        if taps is not None:  # the taps that see only padding are dropped before any other work on them
            scale, shift = self._scale_and_bias(conv)
            matrix = dense_weight(conv.weight, taps)
            if scale is not None:
                matrix = matrix.mul_(scale[:, None])
            return partial(dense_conv, weight=matrix.to(self.dtype), bias=cast_bias(shift, self.dtype))
        padding = conv.winograd_padding(WINOGRAD_MIN_CHANNELS[self.dtype]) if self.winograd else None
        weight, bias = self._folded_weights(conv, for_winograd=padding is not None)
        if padding is not None:
            return lambda x: winograd_conv(x, weight, bias, padding)
        strided = conv.stride_and_padding(self.dtype) if conv.input.requires_grad else None
        if strided is not None:
            stride, strided_padding = strided
            phases = phase_kernel(weight, stride)
            return lambda x: strided_conv(x, weight, bias, phases, stride, strided_padding)
        without_images = conv._replace(input=weight)  # the closure would keep the images alive
        return lambda x: direct_conv(without_images, x, weight, bias)

    def _folded_weights(self, conv: ConvArgs, for_winograd: bool) -> tuple[Tensor, Tensor | None]:
        """Return the weight and bias of `conv` in their final layout and precision, with its BatchNorm in them."""
        key = (id(conv.weight), id(conv.bias), for_winograd)
        if key not in self._weight_cache:
            scale, bias = self._scale_and_bias(conv)
            weight = conv.weight if scale is None else conv.weight * scale.view(-1, 1, 1, 1)
            with torch.autocast(weight.device.type, enabled=False):
                weight = transform_weight(weight) if for_winograd else channels_last(weight, self.dtype)
            self._weight_cache[key] = weight.to(self.dtype), cast_bias(bias, self.dtype)
        return self._weight_cache[key]

    def _scale_and_bias(self, conv: ConvArgs) -> tuple[Tensor | None, Tensor | None]:
        """Return each output channel's factor and bias once the BatchNorm after `conv` is folded in, if one is."""
        if id(conv.weight) not in self._folded_norms:
            return None, conv.bias
        scale, shift = self._folded_norms[id(conv.weight)].affine()
        return scale, shift if conv.bias is None else shift + conv.bias * scale

    def _batch_norm(self, x: Tensor, norm: BatchNormArgs) -> Tensor:
        folded = self._normalised.pop((id(x), norm.key), None)
        if folded is not None:
            return folded
        self._require_computed([x], {})
        key = (norm.key, x.dtype, x.shape[2:])
        if key not in self._weight_cache:
            scale, shift = norm.affine()
            self._weight_cache[key] = _broadcastable(scale, x), _broadcastable(shift, x)
        scale, shift = self._weight_cache[key]
        return torch.addcmul(shift, x, scale)


def _broadcastable(per_channel: Tensor, x: Tensor) -> Tensor:
    """Return one value for each channel in the dtype of `x`, and in a shape that broadcasts against it."""
    spatial_axes = [1] * (x.dim() - 2)
    values = per_channel.to(x.dtype).view(1, -1, *spatial_axes)
    if x.dim() == 4:  # written out for a whole row, as a few channels are too short to vectorise
        return channels_last(values.repeat(1, 1, 1, x.shape[3]), x.dtype)
    return values
