from typing import Literal, Self

import torch
from torch import Tensor

from toughen.attacks import Stop, log_odds
from toughen.engine import Gradient
from toughen.methods.adversaries.pgd import Pgd, PgdSettings
from toughen.methods.base import Climb
from toughen.methods.step import Batch
from toughen.threats import PHOTO_RADII, Threat
from toughen.utils.settings import NonNegative, Share


class DatSettings(PgdSettings):
    start: Literal["auto", "uniform", "gaussian", "clean"] = "uniform"  # a divergence looks converged beside x
    threshold: NonNegative | None = None
    until: Share = 100 / 120  # the share of the run over which the threshold falls to 0

    def completed(self, threat: Threat) -> Self:
        # What an attack can gain shrinks with the radius, so the paper's 0.5 would stop every one at once.
        default = 0.5 * min(1, threat.eps / PHOTO_RADII[threat.norm])
        threshold = default if self.threshold is None else self.threshold
        return super().completed(threat).model_copy(update={"threshold": threshold})


class Dat(Pgd[DatSettings]):
    """Dynamic adversarial training: PGD that stops once it has converged well enough (Wang et al. 2019).

    The measure is FOSC, c(x') = eps * dual norm(g) - <x' - x, g>. The first step is always taken.
    """

    settings_type = DatSettings

    def stop(self, batch: Batch, climb: Climb, threat: Threat) -> Stop | None:
        left = 1 - batch.progress / self.settings.until if batch.progress < self.settings.until else 0.0
        threshold, first = (self.settings.threshold or 0) * self.warmed(threat) * left, True
        batch.log("fosc_threshold", threshold)

        def has_converged(rows: Tensor, points: Tensor, answer: Gradient) -> Tensor:
            nonlocal first
            gradient, delta = answer.gradient.flatten(1), (points - batch.clean[rows]).flatten(1)
            fosc: Tensor = threat.eps * gradient.norm(threat.geometry.dual_order, dim=1) - torch.linalg.vecdot(
                delta, gradient
            )
            if climb.loss is log_odds:  # the cross-entropy is its softplus
                fosc = fosc * answer.loss.sigmoid()
            converged, first = (fosc <= threshold) & (not first), False
            return converged

        return has_converged if threshold else None
