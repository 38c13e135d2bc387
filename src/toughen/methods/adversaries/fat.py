"""FAT, friendly adversarial training."""

from typing import Self

import torch
from pydantic import NonNegativeInt
from torch import Tensor

from toughen.attacks import Stop, margin
from toughen.engine import Gradient
from toughen.methods.adversaries.pgd import Pgd, PgdSettings
from toughen.methods.base import Climb
from toughen.methods.step import Batch
from toughen.threats import Threat
from toughen.utils.settings import NonNegative, Share

_PAPER_RISES = [50 / 120, 90 / 120]


class FatSettings(PgdSettings):
    tau: NonNegativeInt = 0
    """The further steps that an image takes once it is misclassified."""
    tau_rises: list[Share] | None = None
    """The shares of the run at which tau grows by 1. By default 50/120 and 90/120, or none if you set `tau`."""
    rho: NonNegative = 0.0
    """The margin of logits by which an image must be wrong to count as misclassified."""
    noise: NonNegative = 0.001
    """The standard deviation of the noise in each step, which the authors call omega. With TRADES they use 0."""

    def completed(self, threat: Threat) -> Self:
        rises = self.tau_rises
        if rises is None:
            # A tau that the user gave stays fixed.
            rises = [] if "tau" in self.model_fields_set else _PAPER_RISES
        return super().completed(threat).model_copy(update={"tau_rises": rises})


class Fat(Pgd[FatSettings]):
    """Friendly adversarial training: PGD that stops soon after an image is misclassified (Zhang et al. 2020).

    This is their PGD-K-tau. The test comes before the step and always uses the true label.
    """

    settings_type = FatSettings

    def stop(self, batch: Batch, climb: Climb, threat: Threat) -> Stop:
        assert self.settings.tau_rises is not None
        rises_passed = sum(batch.progress >= share for share in self.settings.tau_rises)
        tau = self.settings.tau + rises_passed
        batch.log("tau", tau)
        rounds_left = torch.full_like(batch.y, tau)

        def is_finished(rows: Tensor, points: Tensor, answer: Gradient) -> Tensor:
            misclassified = self._is_misclassified(answer.logits, batch.y[rows])
            rounds_left.index_add_(0, rows, misclassified.long(), alpha=-1)
            return rounds_left[rows] < 0

        return is_finished

    def _is_misclassified(self, logits: Tensor, y: Tensor) -> Tensor:
        if self.settings.rho > 0:
            return margin(logits, y) > self.settings.rho
        return logits.argmax(1) != y

    def adjust(self, moved: Tensor) -> Tensor:
        if self.settings.noise == 0:
            return moved
        return self.add_noise(moved, self.settings.noise)
