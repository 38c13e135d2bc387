"""Muon (Jordan et al. 2024): each weight matrix steps along its momentum with all singular values set to 1."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from toughen.engine import has_bfloat16

_QUINTIC, _ITERATIONS = (3.4445, -4.7750, 2.0315), 5
_ADAMW_SIZE = 0.2  # the root mean square of a usual AdamW step, so one rate suits both (Liu et al. 2025)
_LEAST_RANK = 24  # thinner matrices, such as a head of few classes, are left to AdamW


def orthogonalized(matrices: Tensor) -> Tensor:
    """U V' of each (rows, columns) matrix U S V', roughly, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x: Tensor = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    x = x.bfloat16() if x.dtype == torch.float32 and has_bfloat16(x.device) else x
    a, b, c = _QUINTIC
    for _ in range(_ITERATIONS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """torch's own Muon takes no convolutions. Here they are flattened, and those of one shape go together."""

    def __init__(self, parameters: list[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        by_shape: dict[torch.Size | None, list[nn.Parameter]] = defaultdict(list)
        for it in parameters:
            by_shape[it.shape if it.dim() > 1 and min(it.flatten(1).shape) >= _LEAST_RANK else None].append(it)
        groups = [
            {"params": some, "matrices": shape is not None, "weight_decay": weight_decay if shape else 0.0}
            for shape, some in by_shape.items()
        ]
        super().__init__(groups, lr, (momentum, 0.99), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["matrices"]:
                self._step_matrices(group["params"], group["lr"], group["betas"][0], group["weight_decay"])
        return super().step(closure)

    def _step_matrices(self, weights: list[Tensor], lr: float, momentum: float, decay: float) -> None:
        gradients = torch.stack([torch.zeros_like(it) if it.grad is None else it.grad for it in weights]).flatten(2)
        if not (state := self.state[weights[0]]):  # AdamW expects a `step` in every state
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(gradients))
        ahead = gradients.lerp_(state["momentum"].lerp_(gradients, 1 - momentum), momentum)
        size = lr * _ADAMW_SIZE * math.sqrt(max(ahead.shape[1:]))
        for weight, direction in zip(weights, orthogonalized(ahead), strict=True):
            if weight.grad is not None:
                weight.mul_(1 - lr * decay).sub_(direction.view_as(weight), alpha=size)
                weight.grad = None  # so that AdamW passes it over
