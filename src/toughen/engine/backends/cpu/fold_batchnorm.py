"""Operations for a frozen module in eval mode: weights prepared once, with BatchNorm folded into them."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.engine.backends.cpu.strided_conv import phase_kernel, strided_conv
from toughen.engine.backends.cpu.winograd import transform_weight, winograd_conv
from toughen.engine.backends.ops import Convolution, Normalization, PlannedOps, channels_last, direct_conv
from toughen.models import Call, Trace


class FoldedOps(PlannedOps):
    """Serves the weights as they were at its first call after `refresh`."""

    def __init__(
        self, dtype: torch.dtype, winograd: bool, head_weight: Tensor | None, module: nn.Module, trace: Trace
    ) -> None:
        super().__init__(dtype, winograd, head_weight)
        # Only stored tensors are prepared. Computed weights may change from one pass to the next.
        self._stored = {id(tensor): tensor for tensor in chain(module.parameters(), module.buffers())}
        convolutions = [call for call in trace.calls if call.func is torch.conv2d]
        weights = [id(Convolution(*call.args, **call.kwargs).weight) for call in convolutions]
        uses = Counter(weights)
        self._folds = {
            weight: norm
            for weight, call in zip(weights, convolutions, strict=True)
            if uses[weight] == 1 and (norm := self._only_reader(call))
        }
        self._prepared: dict[object, tuple[Tensor, Any]] = {}
        self._methods: dict[object, Callable[[Tensor], Tensor]] = {}

    def refresh(self) -> None:
        self._prepared.clear()
        self._methods.clear()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.batch_norm and (norm := self._constant_norm(args, kwargs or {})):
            return self._batch_norm(args[0], norm)
        return super().__torch_function__(func, types, args, kwargs)

    def _are_stored(self, *tensors: Tensor | None) -> bool:
        return all(tensor is None or id(tensor) in self._stored for tensor in tensors)

    def _constant_norm(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Normalization | None:
        norm = Normalization(*args[1:], **kwargs)
        return norm if not norm.training and self._are_stored(*norm[:4]) else None

    def _only_reader(self, conv: Call) -> Normalization | None:
        if len(conv.readers) != 1 or conv.readers[0].func is not functional.batch_norm:
            return None
        return self._constant_norm(conv.readers[0].args, conv.readers[0].kwargs)

    def conv2d(self, conv: Convolution) -> Tensor:
        # On small batches, choosing the method would take as long as the convolution.
        call = (
            id(conv.weight),
            id(conv.bias),
            conv.input.shape[1:],
            conv.input.requires_grad,
            *map(repr, conv[3:]),
        )
        if (run := self._methods.get(call)) is None:
            if not self._are_stored(conv.weight, conv.bias):
                return super().conv2d(conv)
            run = self._methods[call] = self._method(conv)
        y = run(channels_last(conv.input, self.dtype))
        return self._ahead(y) if id(conv.weight) in self._folds else y

    def _method(self, conv: Convolution) -> Callable[[Tensor], Tensor]:
        padding = conv.winograd_padding(self.dtype) if self.winograd else None
        key = (id(conv.weight), id(conv.bias), padding is None)
        if key not in self._prepared:
            weight, bias = conv.weight, conv.bias
            if norm := self._folds.get(id(conv.weight)):
                scale, shift = norm.affine()
                weight = weight * scale.view(-1, 1, 1, 1)
                bias = shift if bias is None else shift + bias * scale
            with torch.autocast(weight.device.type, enabled=False):
                weight = channels_last(weight, self.dtype) if padding is None else transform_weight(weight)
            self._prepared[key] = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        weight, bias = self._prepared[key]
        if padding is not None:
            return lambda x: winograd_conv(x, weight, bias, padding)
        if conv.input.requires_grad and (narrow := conv.narrow_stride(self.dtype)):
            phases = phase_kernel(weight, narrow[0])
            return lambda x: strided_conv(x, weight, bias, phases, *narrow)
        settings = conv._replace(input=weight)  # not the images, which would be kept alive
        return lambda x: direct_conv(settings, x, weight, bias)

    def _batch_norm(self, x: Tensor, norm: Normalization) -> Tensor:
        if self._claim(x):
            return x
        key = (*map(id, norm[:4]), x.dtype, x.shape[2:])
        if key not in self._prepared:
            scale, shift = (t.to(x.dtype).view(1, -1, *[1] * (x.dim() - 2)) for t in norm.affine())
            if x.dim() == 4:  # written out for a whole row, as a few channels are too short to vectorise
                scale, shift = (channels_last(t.repeat(1, 1, 1, x.shape[3]), x.dtype) for t in (scale, shift))
            self._prepared[key] = scale, shift
        scale, shift = self._prepared[key]
        return torch.addcmul(shift, x, scale)

    def linear(self, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if weight is self.head_weight or not self._are_stored(weight, bias):
            return super().linear(input, weight, bias)
        key = (id(weight), id(bias))
        if key not in self._prepared:
            self._prepared[key] = weight.to(self.dtype), None if bias is None else bias.to(self.dtype)
        return functional.linear(input, *self._prepared[key])
