import math
from dataclasses import asdict, dataclass, field
from functools import cached_property
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor

from toughen.threats import Threat

CLEAN = "clean"  # broke an image that was misclassified from the start


def wilson_interval(share: float, n: int) -> tuple[float, float]:
    """The 95% score interval of a binomial share (Wilson 1927)."""
    z = NormalDist().inv_cdf(0.975)
    centre, reach = share + z**2 / (2 * n), z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    return max(0.0, (centre - reach) / (1 + z**2 / n)), min(1.0, (centre + reach) / (1 + z**2 / n))


@dataclass
class AttackScore:
    """One attack on its own. Passes are totals over the images."""

    robust: Tensor = field(repr=False)
    seconds: float = 0.0
    forward_passes: int = 0
    backward_passes: int = 0

    @property
    def robust_accuracy(self) -> float:
        return int(self.robust.sum()) / len(self.robust)

    def add(self, seconds: float, forward: float, backward: float) -> None:
        self.seconds += seconds
        self.forward_passes += int(forward)
        self.backward_passes += int(backward)

    def to_dict(self) -> dict[str, float]:
        names = ("robust_accuracy", "seconds", "forward_passes", "backward_passes")
        return {name: getattr(self, name) for name in names}


@dataclass
class Result:
    threat: Threat
    attacks: dict[str, AttackScore]
    clean: Tensor = field(repr=False)  # one bool an image, in input order
    predicted: Tensor = field(repr=False)  # the class of each clean image
    broken_by: list[str | None] = field(repr=False)  # the first attack or stage that broke it, `CLEAN`, or None
    seed: int
    seconds: float
    path: str  # how the engine searched
    versions: dict[str, str]
    warnings: list[str]

    @cached_property
    def robust(self) -> Tensor:
        """One bool an image: right when clean and under every attack."""
        return torch.tensor([name is None for name in self.broken_by])

    @property
    def n(self) -> int:
        return len(self.clean)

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
            "attacks": {name: score.to_dict() for name, score in self.attacks.items()},
            "warnings": self.warnings,
            "seed": self.seed,
            "seconds": self.seconds,
            "path": self.path,
            "versions": self.versions,
            "broken_by": self.broken_by,
        }
