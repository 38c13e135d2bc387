"""N-FGSM: FGSM from strong noise."""

from typing import Any

from pydantic import PositiveInt
from torch import Tensor

from toughen.methods.adversaries.ascent import AscentSettings, GradientAscent
from toughen.methods.base import Objective
from toughen.methods.step import Batch
from toughen.threats import Threat
from toughen.utils.settings import NonNegative


class NfgsmSettings(AscentSettings):
    steps: PositiveInt = 1
    noise: NonNegative = 2.0
    """The size of the starting noise, in radii."""
    batch_statistics: bool = True


class Nfgsm(GradientAscent[NfgsmSettings]):
    """One step from noise of twice the radius, with no projection back to the image (de Jorge et al. 2022)."""

    settings_type = NfgsmSettings
    radius_warmup = 0.5

    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        noise = threat.geometry.noise(batch.clean, self.context.generator)
        return batch.clean.add(noise, alpha=self.settings.noise * threat.eps).clamp_(0, 1)

    def centre(self, batch: Batch, start: Tensor) -> Tensor:
        return start
