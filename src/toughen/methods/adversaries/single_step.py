"""One gradient step from a random start."""

from typing import Any, Literal

from pydantic import PositiveInt
from torch import Tensor

from toughen.methods.adversaries.pgd import Ascending, AscentSettings, Pgd, PgdSettings
from toughen.methods.base import Objective
from toughen.methods.step import Batch
from toughen.threats import Threat
from toughen.utils.settings import NonNegative


class FastSettings(PgdSettings):
    steps: PositiveInt = 1
    start: Literal["auto", "uniform", "gaussian", "clean"] = "uniform"
    batch_statistics: bool = True

    def default_step(self, threat: Threat) -> float:
        return 1.25 * threat.eps


class Fast(Pgd[FastSettings]):
    """One step of 1.25 radii from a random start (Wong et al. 2020)."""

    settings_type = FastSettings


class NfgsmSettings(AscentSettings):
    steps: PositiveInt = 1
    noise: NonNegative = 2.0  # radii
    batch_statistics: bool = True


class Nfgsm(Ascending[NfgsmSettings]):
    """One step from noise of twice the radius, with no projection back to the image (de Jorge et al. 2022)."""

    settings_type = NfgsmSettings

    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        noise = threat.geometry.noise(batch.clean, self.context.generator)
        return batch.clean.add(noise, alpha=self.settings.noise * threat.eps).clamp_(0, 1)

    def centre(self, batch: Batch, start: Tensor) -> Tensor:
        return start
