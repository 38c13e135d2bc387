"""Operations for a GPU: BatchNorm joined with its activation, and convolutions shaped for tensor cores."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.engine.backends.ops import BatchNormArgs, ConvArgs, LookaheadOps, cast_bias, channels_last
from toughen.models import Trace

_ACTIVATIONS = {"relu": "relu", "relu_": "relu", "silu": "silu"}
_CHANNEL_MULTIPLE = 8


class FusedOps(LookaheadOps):
    """Runs each BatchNorm and the activation after it as one kernel.

    Given a `frozen_module`, convolutions use copies of its weights, at addresses that a CUDA graph can rely on.
    """

    def __init__(
        self, dtype: torch.dtype, head_weight: Tensor | None, frozen_module: nn.Module | None, trace: Trace
    ) -> None:
        super().__init__(dtype, winograd=False, head_weight=head_weight)
        # Triton comes only with torch's CUDA builds.
        from toughen.engine.backends.cuda.triton_batchnorm import NormAndActivation

        self._norm_and_activation = NormAndActivation.apply
        self._activations = _find_activations(trace)
        self._frozen_weights: dict[int, Tensor] = {}
        if frozen_module is not None:
            self._frozen_weights = {id(weight): weight for weight in frozen_module.parameters()}
        self._copies: dict[tuple[int, torch.dtype], Tensor] = {}

    @torch.no_grad()
    def refresh(self) -> None:
        for (weight_id, _), copy in self._copies.items():
            weight = self._frozen_weights[weight_id]
            copy[:, : weight.shape[1]].copy_(weight)

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is functional.batch_norm and args[0].dim() == 4:
            x = args[0]
            norm = BatchNormArgs(*args[1:], **kwargs)
            is_affine = norm.weight is not None and norm.bias is not None
            if is_affine and x.numel() > x.shape[1]:
                self._require_computed([x], {})
                return self._batch_norm(x.contiguous(memory_format=torch.channels_last), norm)
        elif getattr(func, "__name__", "") in _ACTIVATIONS and args:
            activated = self._take_deferred(args[0], _ACTIVATIONS[func.__name__])
            if activated is not None:
                return activated
        return super().run(func, args, kwargs)

    def conv2d(self, conv: ConvArgs) -> Tensor:
        # cuDNN has no fast kernels for the 1 or 3 channels of an image.
        extra_channels = -conv.weight.shape[1] % _CHANNEL_MULTIPLE if conv.groups == 1 else 0
        key = (id(conv.weight), self.dtype)
        weight = self._copies.get(key)
        if weight is None:
            weight = self._pad_channels(conv.weight, extra_channels)
            if id(conv.weight) in self._frozen_weights:
                weight = weight.detach().clone()
                self._copies[key] = weight
        bias = cast_bias(conv.bias, self.dtype)
        return conv.run(self._pad_channels(conv.input, extra_channels), weight, bias)

    def _pad_channels(self, tensor: Tensor, extra_channels: int) -> Tensor:
        if extra_channels:
            tensor = functional.pad(tensor, (0, 0, 0, 0, 0, extra_channels))
        return channels_last(tensor, self.dtype)

    def _batch_norm(self, x: Tensor, norm: BatchNormArgs) -> Tensor:
        mean = norm.running_mean
        variance = norm.running_var
        if norm.training:
            mean, variance = torch.batch_norm_update_stats(x.detach(), mean, variance, norm.momentum)
        activation = self._activations.get(id(norm.weight), "")
        y: Tensor = self._norm_and_activation(
            x, mean, variance, norm.weight, norm.bias, norm.eps, activation, norm.training
        )
        return self._defer(y, activation) if activation else y


def _find_activations(trace: Trace) -> dict[int, str]:
    """Return each activation that alone reads a BatchNorm's output, by the id of that BatchNorm's weight."""
    norms = [call for call in trace.calls if call.func is functional.batch_norm]
    weight_ids = [id(BatchNormArgs(*call.args[1:], **call.kwargs).weight) for call in norms]
    uses = Counter(weight_ids)
    activations = {}
    for weight_id, call in zip(weight_ids, norms, strict=True):
        if uses[weight_id] == 1 and len(call.consumers) == 1 and call.consumers[0].name in _ACTIVATIONS:
            activations[weight_id] = _ACTIVATIONS[call.consumers[0].name]
    return activations
