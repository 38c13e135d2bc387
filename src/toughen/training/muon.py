"""Muon (Jordan et al. 2024): each weight matrix steps along its momentum with all singular values set to 1."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from toughen.engine import RecordedFunction, has_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
_NEWTON_SCHULZ_ITERATIONS = 5
# The root mean square of a usual AdamW step, so that one learning rate suits both (Liu et al. 2025).
_ADAMW_STEP_SIZE = 0.2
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
        self._orthogonalize = RecordedFunction(_all_orthogonalized)  # each shape takes 20 small launches

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        groups = [group for group in self.param_groups if group["matrices"]]
        if groups:
            for group, directions in zip(groups, self._orthogonalize(self._nesterov(groups)), strict=True):
                _step_matrices(group, directions)
        return super().step(closure)

    def _nesterov(self, groups: list[dict[str, Any]]) -> list[Tensor]:
        """Update each group's momentum, and return its Nesterov direction, of shape (weights, rows, columns)."""
        gradients = []
        momenta = []
        for group in groups:
            weights = group["params"]
            each_gradient = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
            gradients.append(torch.stack(each_gradient).flatten(2))
            state = self.state[weights[0]]
            if not state:
                state["step"] = torch.zeros(())  # AdamW expects it in every state
                state["momentum"] = torch.zeros_like(gradients[-1])
            momenta.append(state["momentum"])
        momentum = groups[0]["betas"][0]
        torch._foreach_lerp_(momenta, gradients, 1 - momentum)
        torch._foreach_lerp_(gradients, momenta, momentum)
        return gradients


def _all_orthogonalized(stacks: list[Tensor]) -> list[Tensor]:
    return [orthogonalized(stack).to(stack.dtype, memory_format=torch.contiguous_format) for stack in stacks]


def _step_matrices(group: dict[str, Any], directions: Tensor) -> None:
    """Move the group's weights that have a gradient, and clear that, so that AdamW passes them over."""
    weights = []
    steps = []
    for weight, direction in zip(group["params"], directions, strict=True):
        if weight.grad is not None:
            weights.append(weight)
            steps.append(direction.view_as(weight))
            weight.grad = None
    if weights:
        step_size = group["lr"] * _ADAMW_STEP_SIZE * math.sqrt(max(directions.shape[1:]))
        torch._foreach_mul_(weights, 1 - group["lr"] * group["weight_decay"])
        torch._foreach_add_(weights, steps, alpha=-step_size)
