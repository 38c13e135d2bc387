from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

from toughen.methods.base import Addon, PartSettings
from toughen.methods.step import Batch, Needs
from toughen.utils.settings import NonNegative, Share


class AwpSettings(PartSettings):
    gamma: NonNegative = 0.005
    warmup: Share = 0.05  # the share of the run before it starts


class Awp(Addon[AwpSettings]):
    """Adversarial weight perturbation: the gradient is taken at worse weights nearby (Wu et al. 2020).

    Each weight tensor W of two or more dimensions moves by gamma * |W| * G / |G|, up the objective's gradient G.
    """

    settings_type = AwpSettings

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False)

    @contextmanager
    def around_update(self, batch: Batch, objective_loss: Callable[[], Tensor]) -> Iterator[None]:
        weights = [it for it in self.context.model.parameters() if it.requires_grad and it.dim() > 1]
        if batch.progress < self.settings.warmup or not weights:
            yield
            return
        gradients = torch.autograd.grad(objective_loss(), weights, materialize_grads=True)
        self.context.ranks.average(gradients)
        with torch.no_grad():
            shifts = [
                gradient * (self.settings.gamma * weight.norm() / (gradient.norm() + 1e-20))
                for weight, gradient in zip(weights, gradients, strict=True)
            ]
        del gradients
        _add(weights, shifts, 1)
        try:
            yield
        finally:
            _add(weights, shifts, -1)


@torch.no_grad()
def _add(weights: Sequence[Tensor], shifts: Sequence[Tensor], sign: int) -> None:
    for weight, shift in zip(weights, shifts, strict=True):
        weight.add_(shift, alpha=sign)
