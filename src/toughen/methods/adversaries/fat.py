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
    tau: NonNegativeInt = 0  # further misclassified rounds before an image stops
    tau_rises: list[Share] | None = None  # tau grows by 1 at each of these shares of the run
    rho: NonNegative = 0.0  # a round counts as misclassified only past this margin of logits
    noise: NonNegative = 0.001  # the authors' omega

    def completed(self, threat: Threat) -> Self:
        default = [] if "tau" in self.model_fields_set else _PAPER_RISES
        rises = default if self.tau_rises is None else self.tau_rises
        return super().completed(threat).model_copy(update={"tau_rises": rises})


class Fat(Pgd[FatSettings]):
    """Friendly adversarial training: PGD that stops soon after an image is misclassified (Zhang et al. 2020).

    This is their PGD-K-tau. The test comes before the step and always uses the true label.
    """

    settings_type = FatSettings

    def stop(self, batch: Batch, climb: Climb, threat: Threat) -> Stop:
        tau = self.settings.tau + sum(batch.progress >= share for share in self.settings.tau_rises or ())
        batch.log("tau", tau)
        rounds_left = torch.full_like(batch.y, tau)

        def is_finished(rows: Tensor, points: Tensor, answer: Gradient) -> Tensor:
            y, logits, rho = batch.y[rows], answer.logits, self.settings.rho
            wrong = margin(logits, y) > rho if rho else logits.argmax(1) != y
            rounds_left.index_add_(0, rows, wrong.long(), alpha=-1)
            return rounds_left[rows] < 0

        return is_finished

    def adjust(self, moved: Tensor) -> Tensor:
        return self.jitter(moved, self.settings.noise) if self.settings.noise else moved
