"""Fast adversarial training: FGSM from a random start."""

from pydantic import PositiveInt

from toughen.methods.adversaries.pgd import Pgd, PgdSettings, Start
from toughen.threats import Threat
from toughen.utils.settings import NonNegative


class FastSettings(PgdSettings):
    steps: PositiveInt = 1
    step: NonNegative | None = None
    """The step size in pixel units. By default 1.25 radii."""
    start: Start = "uniform"
    batch_statistics: bool = True

    def default_step(self, threat: Threat) -> float:
        return 1.25 * threat.eps


class Fast(Pgd[FastSettings]):
    """One step of 1.25 radii from a random start (Wong et al. 2020)."""

    settings_type = FastSettings
