"""AWP, adversarial weight perturbation."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from toughen.methods.base import Addon, PartSettings
from toughen.methods.step import Batch, Needs
from toughen.utils.settings import NonNegative, Share


class AwpSettings(PartSettings):
    gamma: NonNegative = 0.005
    """The size of the weight perturbation, as a share of each weight tensor's norm."""
    warmup: Share = 0.05
    """The share of the run before the perturbation starts."""


class Awp(Addon[AwpSettings]):
    """Adversarial weight perturbation: the gradient is taken at worse weights nearby (Wu et al. 2020).

    Each weight tensor W of two or more dimensions moves by gamma * |W| * G / |G|, up the objective's gradient G.
    """

    settings_type = AwpSettings
    extra_passes = 1

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False)

    @contextmanager
    def around_update(self, batch: Batch, objective_loss: Callable[[], Tensor]) -> Iterator[None]:
        weights: list[Tensor] = [
            weight for weight in self.context.model.parameters() if weight.requires_grad and weight.dim() > 1
        ]
        if batch.progress < self.settings.warmup or not weights:
            yield
            return
        shifts = self._worst_shifts(weights, objective_loss())
        _shift_weights(weights, shifts, sign=1)
        try:
            yield
        finally:
            _shift_weights(weights, shifts, sign=-1)

    def _worst_shifts(self, weights: list[Tensor], loss: Tensor) -> list[Tensor]:
        """Return for each weight tensor the shift of relative size gamma that raises `loss` fastest."""
        gradients = torch.autograd.grad(loss, weights, materialize_grads=True)
        self.context.ranks.average(gradients)
        with torch.no_grad():
            weight_norms = torch.stack(torch._foreach_norm(weights))
            gradient_norms = torch.stack(torch._foreach_norm(gradients))
            scales = self.settings.gamma * weight_norms / (gradient_norms + 1e-20)
            return list(torch._foreach_mul(gradients, scales.unbind()))


@torch.no_grad()
def _shift_weights(weights: list[Tensor], shifts: list[Tensor], sign: int) -> None:
    torch._foreach_add_(weights, shifts, alpha=sign)
