"""DAT, dynamic adversarial training."""

from typing import Self

import torch
from torch import Tensor

from toughen.attacks import Stop, log_odds
from toughen.engine import Gradient
from toughen.methods.adversaries.pgd import Pgd, PgdSettings, Start
from toughen.methods.base import Climb
from toughen.methods.step import Batch
from toughen.threats import Threat
from toughen.utils.settings import NonNegative, Share


class DatSettings(PgdSettings):
    start: Start = "uniform"
    """As `pgd.start`. Beside the clean image, an attack on a divergence would look converged at once."""
    threshold: NonNegative | None = None
    """The first value of the convergence threshold. By default 0.5, and less at small radii."""
    until: Share = 100 / 120
    """The share of the run over which the threshold falls to 0."""

    def completed(self, threat: Threat) -> Self:
        threshold = self.threshold
        if threshold is None:
            # What an attack can gain shrinks with the radius, so the paper's 0.5 would stop every one at once.
            threshold = 0.5 * min(1, threat.eps / threat.geometry.usual_radius)
        return super().completed(threat).model_copy(update={"threshold": threshold})


class Dat(Pgd[DatSettings]):
    """Dynamic adversarial training: PGD that stops once it has converged well enough (Wang et al. 2019).

    The measure is FOSC, c(x') = eps * dual norm(g) - <x' - x, g>. The first step is always taken.
    """

    settings_type = DatSettings

    def stop(self, batch: Batch, climb: Climb, threat: Threat) -> Stop | None:
        threshold = self._threshold(batch.progress, threat)
        batch.log("fosc_threshold", threshold)
        if threshold == 0:
            return None
        is_first_step = True

        def has_converged(rows: Tensor, points: Tensor, answer: Gradient) -> Tensor:
            nonlocal is_first_step
            if is_first_step:
                is_first_step = False
                return torch.zeros_like(rows, dtype=torch.bool)
            gradient = answer.gradient.flatten(1)
            delta = (points - batch.clean[rows]).flatten(1)
            dual_norm = gradient.norm(threat.geometry.dual_order, dim=1)
            fosc: Tensor = threat.eps * dual_norm - torch.linalg.vecdot(delta, gradient)
            if climb.loss is log_odds:
                # FOSC is defined on the cross-entropy, which is the softplus of the log-odds.
                fosc = fosc * answer.loss.sigmoid()
            return fosc <= threshold

        return has_converged

    def _threshold(self, progress: float, threat: Threat) -> float:
        """Return the FOSC at which an image stops. It falls linearly to 0, and follows the radius warm-up."""
        settings = self.settings
        assert settings.threshold is not None
        if progress >= settings.until:
            return 0.0
        return settings.threshold * self.radius_share(threat) * (1 - progress / settings.until)
