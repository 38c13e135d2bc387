"""Free adversarial training, which reuses the update's backward pass."""

from typing import Any

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.engine import Engine
from toughen.methods.adversaries.ascent import NEAR_CLEAN_STD
from toughen.methods.base import Adversary, Context, Objective, PartSettings
from toughen.methods.step import Batch, Step
from toughen.threats import Threat


class FreeSettings(PartSettings):
    replays: PositiveInt = 8
    """The updates that each batch serves. An epoch is still one pass, so divide a paper's epochs by this."""


class Free(Adversary[FreeSettings]):
    """Each batch is replayed, and one backward pass moves both weights and perturbation (Shafahi et al. 2019).

    The perturbation carries over to the next batch's images, so it is kept in the ball but not in [0, 1].
    """

    settings_type = FreeSettings
    counts_steps = True
    stored = ("delta",)
    per_rank = True

    @property
    def replays(self) -> int:
        return self.settings.replays

    def setup(self, context: Context) -> None:
        self.delta = context.example[:0].clone()  # it grows to the largest batch

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        x = batch.clean
        self._threat = threat  # `after_update` takes the step
        if len(x) > len(self.delta):
            new_rows = torch.zeros_like(x[len(self.delta) :])
            if objective.near_clean:  # a divergence has no gradient at the clean image
                new_rows.normal_(0, NEAR_CLEAN_STD, generator=self.context.generator)
            self.delta = torch.cat([self.delta, threat.shrink(new_rows)])
        batch.log("backward_passes", self.replays)
        return (x + self.delta[: len(x)]).clamp_(0, 1).requires_grad_()

    def after_update(self, step: Step) -> None:
        gradient = step.adversarial_images.grad
        if gradient is None:
            return
        threat = self._threat
        delta = self.delta[: len(gradient)]
        moved = threat.step(delta, gradient.nan_to_num(), threat.eps)
        delta.copy_(threat.shrink(moved))
