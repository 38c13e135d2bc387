"""Muon (Jordan et al. 2024): each weight matrix steps along its momentum with all singular values set to 1."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from toughen.engine import has_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
_ADAMW_STEP_SIZE = (
    0.2  # the root mean square of a usual AdamW step, so one learning rate suits both (Liu et al. 2025)
)
_LEAST_RANK = 24  # thinner matrices, such as a head of few classes, are left to AdamW


def orthogonalized(matrices: Tensor) -> Tensor:
    """Return U V' of each (rows, columns) matrix U S V', roughly, by Newton-Schulz iteration."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    x: Tensor = matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-20)
    if x.dtype == torch.float32 and has_bfloat16(x.device):
        x = x.bfloat16()
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x


class Muon(torch.optim.AdamW):
    """Muon for matrices and convolutions, and AdamW for the rest.

    torch's own Muon takes no convolutions. Here they are flattened, and those of one shape step together.
    """

    def __init__(self, parameters: list[nn.Parameter], lr: float, momentum: float, weight_decay: float) -> None:
        by_shape: dict[torch.Size | None, list[nn.Parameter]] = defaultdict(list)
        for parameter in parameters:
            is_matrix = parameter.dim() > 1 and min(parameter.flatten(1).shape) >= _LEAST_RANK
            by_shape[parameter.shape if is_matrix else None].append(parameter)
        groups = [
            {"params": group, "matrices": shape is not None, "weight_decay": weight_decay if shape else 0.0}
            for shape, group in by_shape.items()
        ]
        super().__init__(groups, lr, (momentum, 0.99), fused=True)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            if group["matrices"]:
                self._step_matrices(group["params"], group["lr"], group["betas"][0], group["weight_decay"])
        return super().step(closure)

    def _step_matrices(self, weights: list[Tensor], lr: float, momentum: float, decay: float) -> None:
        each_gradient = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
        gradients = torch.stack(each_gradient).flatten(2)
        state = self.state[weights[0]]
        if not state:
            state["step"] = torch.zeros(())  # AdamW expects it in every state
            state["momentum"] = torch.zeros_like(gradients)
        state["momentum"].lerp_(gradients, 1 - momentum)
        nesterov = gradients.lerp_(state["momentum"], momentum)
        step_size = lr * _ADAMW_STEP_SIZE * math.sqrt(max(nesterov.shape[1:]))
        for weight, direction in zip(weights, orthogonalized(nesterov), strict=True):
            if weight.grad is not None:
                weight.mul_(1 - lr * decay).sub_(direction.view_as(weight), alpha=step_size)
                weight.grad = None  # so that AdamW passes it over
