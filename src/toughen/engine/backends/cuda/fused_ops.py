"""Operations for a GPU: BatchNorm joined with its activation, and convolutions shaped for tensor cores."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.engine.backends.ops import Convolution, Normalization, PlannedOps, channels_last
from toughen.models import Trace

_ACTIVATIONS = {"relu": "relu", "relu_": "relu", "silu": "silu"}
_ALIGNED_CHANNELS = 8


class FusedOps(PlannedOps):
    """With `frozen`, convolutions use copies of its weights, at addresses that a CUDA graph can rely on."""

    def __init__(
        self, dtype: torch.dtype, head_weight: Tensor | None, frozen: nn.Module | None, trace: Trace
    ) -> None:
        super().__init__(dtype, False, head_weight)
        from toughen.engine.backends.cuda.triton_batchnorm import (
            NormAndActivation,  # Triton comes only with torch's CUDA builds
        )

        self._fuse = NormAndActivation.apply
        self._stored = {id(weight): weight for weight in frozen.parameters()} if frozen else {}
        self._copies: dict[tuple[int, torch.dtype], Tensor] = {}
        calls = [call for call in trace.calls if call.func is functional.batch_norm]
        weights = [id(Normalization(*call.args[1:], **call.kwargs).weight) for call in calls]
        uses = Counter(weights)
        self._activations = {
            weight: _ACTIVATIONS.get(call.readers[0].name, "")
            for weight, call in zip(weights, calls, strict=True)
            if uses[weight] == 1 and len(call.readers) == 1
        }

    @torch.no_grad()
    def refresh(self) -> None:
        for (weight, _), copy in self._copies.items():
            copy[:, : self._stored[weight].shape[1]].copy_(self._stored[weight])

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is functional.batch_norm and args[0].dim() == 4:
            norm = Normalization(*args[1:], **(kwargs or {}))
            if norm.weight is not None and norm.bias is not None and args[0].numel() > args[0].shape[1]:
                return self._batch_norm(args[0].contiguous(memory_format=torch.channels_last), norm)
        elif getattr(func, "__name__", "") in _ACTIVATIONS and args and self._claim(args[0]):
            return args[0]
        return super().__torch_function__(func, types, args, kwargs)

    def _batch_norm(self, x: Tensor, norm: Normalization) -> Tensor:
        mean, variance = norm.running_mean, norm.running_var
        if norm.training:
            mean, variance = torch.batch_norm_update_stats(x.detach(), mean, variance, norm.momentum)
        activation = self._activations.get(id(norm.weight), "")
        y: Tensor = self._fuse(x, mean, variance, norm.weight, norm.bias, norm.eps, activation, norm.training)
        return self._ahead(y) if activation else y

    def conv2d(self, conv: Convolution) -> Tensor:
        # cuDNN has no fast kernels for the 1 or 3 channels of an image.
        missing = -conv.weight.shape[1] % _ALIGNED_CHANNELS if conv.groups == 1 else 0

        def shaped(tensor: Tensor) -> Tensor:
            return channels_last(
                functional.pad(tensor, (0, 0, 0, 0, 0, missing)) if missing else tensor, self.dtype
            )

        if (weight := self._copies.get(key := (id(conv.weight), self.dtype))) is None:
            weight = shaped(conv.weight)
            if id(conv.weight) in self._stored:
                weight = self._copies[key] = weight.detach().clone()
        bias = None if conv.bias is None else conv.bias.to(self.dtype)
        return torch.conv2d(shaped(conv.input), weight, bias, *conv[3:])
