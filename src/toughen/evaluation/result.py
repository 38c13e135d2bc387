import math
from dataclasses import asdict, dataclass, field
from statistics import NormalDist
from typing import Any

from torch import Tensor

from toughen.threats import Threat


def wilson_interval(share: float, n: int) -> tuple[float, float]:
    """The 95% score interval of a binomial share (Wilson 1927)."""
    z = NormalDist().inv_cdf(0.975)
    centre, reach = share + z**2 / (2 * n), z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    return max(0.0, (centre - reach) / (1 + z**2 / n)), min(1.0, (centre + reach) / (1 + z**2 / n))


@dataclass
class AttackScore:
    """One attack on its own. Passes are totals over the images."""

    robust_accuracy: float = 0.0
    seconds: float = 0.0
    forward_passes: int = 0
    backward_passes: int = 0


@dataclass
class Result:
    threat: Threat
    attacks: dict[str, AttackScore]
    clean: Tensor = field(repr=False)  # one bool an image, in input order
    robust: Tensor = field(repr=False)  # right when clean and under every attack
    seed: int
    seconds: float
    path: str  # how the engine searched
    versions: dict[str, str]
    warnings: list[str]

    @property
    def n(self) -> int:
        return len(self.robust)

    @property
    def clean_accuracy(self) -> float:
        return int(self.clean.sum()) / self.n

    @property
    def robust_accuracy(self) -> float:
        return int(self.robust.sum()) / self.n

    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the robust accuracy, for the sampling of the images."""
        return wilson_interval(self.robust_accuracy, self.n)

    def __str__(self) -> str:
        return (
            f"clean {self.clean_accuracy:.2%}, robust {self.robust_accuracy:.2%} "
            f"({self.threat}, {', '.join(self.attacks)}, n = {self.n})"
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain data, ready for JSON."""
        return {
            "n": self.n,
            "clean_accuracy": self.clean_accuracy,
            "robust_accuracy": self.robust_accuracy,
            "interval": self.interval,
            "threat": asdict(self.threat),
            "attacks": {name: asdict(score) for name, score in self.attacks.items()},
            "warnings": self.warnings,
            "seed": self.seed,
            "seconds": self.seconds,
            "path": self.path,
            "versions": self.versions,
        }
