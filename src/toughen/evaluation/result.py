"""The one type of an evaluation's result. `evaluate`, `sweep`, analyses, reports and studies all use it."""

import math
from statistics import NormalDist, fmean
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainSerializer, computed_field, model_validator
from torch import Tensor

from toughen.data import is_uneven
from toughen.evaluation.preprocessing import Preprocessing
from toughen.evaluation.verdicts import ClassResult, ImageResult, ImageVerdicts
from toughen.evaluation.warnings import ResultWarning
from toughen.threats import Threat


def wilson_interval(share: float, n: int) -> tuple[float, float]:
    """Return the 95% score interval of a binomial share (Wilson 1927)."""
    z = NormalDist().inv_cdf(0.975)
    centre = share + z**2 / (2 * n)
    reach = z * math.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    scale = 1 + z**2 / n
    return max(0.0, (centre - reach) / scale), min(1.0, (centre + reach) / scale)


def share_of(verdicts: Tensor) -> float:
    """Return the share of the bools that are true."""
    return int(verdicts.sum()) / len(verdicts)


class AttackResult(BaseModel):
    """The figures of one attack on its own.

    Attributes:
        robust_accuracy: The share of the images that are right when clean and under this attack.
        seconds: The time that it took.
        forward_passes: The model's forward passes of one image, in all.
        backward_passes: Its backward passes of one image, in all.
        outside_threat: The images of your own attack that did not count, as the threat does not allow them.
        robust: A bool for each image.
    """

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    robust_accuracy: float
    seconds: float = 0.0
    forward_passes: int = 0
    backward_passes: int = 0
    outside_threat: int = 0
    robust: Tensor | None = Field(default=None, exclude=True, repr=False)


class GateCheck(BaseModel):
    """One condition of a gate."""

    model_config = ConfigDict(frozen=True)

    passed: bool
    reason: str

    def __str__(self) -> str:
        return f"{'Passed' if self.passed else 'Failed'}: {self.reason}"


class GateResult(BaseModel):
    """The verdict of a gate. It is true if every condition is met, and prints as its reasons.

    Attributes:
        checks: Each condition, with `passed` and its `reason`.
    """

    model_config = ConfigDict(frozen=True)

    checks: list[GateCheck]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def passed(self) -> bool:
        """Whether every condition is met."""
        return not self.failures

    @property
    def failures(self) -> list[str]:
        """The reason for each condition that is not met."""
        return [check.reason for check in self.checks if not check.passed]

    def __bool__(self) -> bool:
        return self.passed

    def __str__(self) -> str:
        heading = "The gate is passed." if self.passed else "The gate has failed."
        return "\n  ".join([heading, *map(str, self.checks)])


class Result(BaseModel):
    """Clean and robust accuracy, as fractions, with all that is needed to judge them.

    `model_dump()` gives the figures as plain data, and `model_validate` reads them back. The verdicts on single
    images are not part of that, so a result that a report has kept does not have them.

    Attributes:
        n: The number of test images.
        threat: The threat that they were attacked under.
        clean_accuracy: The share of the images that are right without an attack.
        robust_accuracy: The share that are right when clean and under every attack.
        attacks: The figures of each attack on its own, by its name.
        per_class: The figures of each class, by its name.
        warnings: Why the figures may mislead. Each is a string with a stable `.code`.
        seed: The seed of the attacks' random draws.
        seconds: The time that the evaluation took.
        path: How the engine searched, such as "bfloat16, channels-last".
        versions: Those of toughen and its libraries.
        preprocessing: How the images reached the model. Results that toughen 0.1 kept have none.
        gate: The gate's verdict, if a minimum or a baseline was given.
    """

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)

    n: int
    threat: Threat
    clean_accuracy: float
    robust_accuracy: float
    attacks: dict[str, AttackResult]
    per_class: dict[str, ClassResult] = Field(repr=False)
    warnings: list[Annotated[ResultWarning, PlainSerializer(str)]]
    seed: int
    seconds: float
    path: str
    versions: dict[str, str]
    preprocessing: Preprocessing | None = None
    gate: GateResult | None = None
    verdicts: ImageVerdicts | None = Field(default=None, exclude=True, repr=False)

    @model_validator(mode="before")
    @classmethod
    def _join_warnings_with_their_codes(cls, values: Any) -> Any:
        if not isinstance(values, dict) or "warning_codes" not in values:
            return values
        pairs = zip(values["warnings"], values["warning_codes"], strict=True)
        return values | {"warnings": [ResultWarning(message, code) for message, code in pairs]}

    @computed_field  # type: ignore[prop-decorator]
    @property
    def warning_codes(self) -> list[str]:
        """The stable code of each warning."""
        return [warning.code for warning in self.warnings]

    @computed_field  # type: ignore[prop-decorator]
    @property
    def interval(self) -> tuple[float, float]:
        """The 95% interval of the robust accuracy, for the sampling of the images."""
        return wilson_interval(self.robust_accuracy, self.n)

    @computed_field  # type: ignore[prop-decorator]
    @property
    def balanced_clean_accuracy(self) -> float:
        """The mean of the classes' clean accuracies, in which a rare class counts as much as a common one."""
        return fmean(figures.clean_accuracy for figures in self.per_class.values())

    @computed_field  # type: ignore[prop-decorator]
    @property
    def balanced_robust_accuracy(self) -> float:
        """The mean of the classes' robust accuracies."""
        return fmean(figures.robust_accuracy for figures in self.per_class.values())

    @property
    def has_uneven_classes(self) -> bool:
        """Whether the classes' sizes are so far apart that only the balanced accuracies show the rare ones."""
        return is_uneven([figures.n for figures in self.per_class.values()])

    @property
    def weakest_classes(self) -> list[str]:
        """The keys of `per_class`, from the lowest robust accuracy, and then the lowest clean one."""
        accuracies = {name: (one.robust_accuracy, one.clean_accuracy) for name, one in self.per_class.items()}
        return sorted(accuracies, key=accuracies.__getitem__)

    @property
    def per_image(self) -> list[ImageResult]:
        """Each image's source, label and answers, weakest image first."""
        return self._verdicts.per_image()

    @property
    def margins(self) -> Tensor:
        """By how much each clean image's own class leads all others, in the model's scores."""
        return self._verdicts.margins

    @property
    def clean(self) -> Tensor:
        """Whether each image is right without an attack."""
        return self._verdicts.clean

    @property
    def robust(self) -> Tensor:
        """Whether each image is right when clean and under every attack."""
        return self._verdicts.robust

    @property
    def predicted(self) -> Tensor:
        """The class that the model gives each clean image."""
        return self._verdicts.predicted

    @property
    def broken_by(self) -> list[str | None]:
        """For each image: the attack or stage that broke it first, "clean", or None if it is robust."""
        return self._verdicts.broken_by

    @property
    def rows(self) -> Tensor:
        """Each image's position in the data, of which some may have been left out."""
        return self._verdicts.rows

    @property
    def _verdicts(self) -> ImageVerdicts:
        if self.verdicts is None:
            raise LookupError("A result that was read back has no verdicts on single images.")
        return self.verdicts

    def __str__(self) -> str:
        resized = ""
        if self.preprocessing is not None and self.preprocessing.resized:
            resized = f", resized to {self.preprocessing.size}"
        return (
            f"clean {self.clean_accuracy:.2%}, robust {self.robust_accuracy:.2%} "
            f"({self.threat}, {', '.join(self.attacks)}, n = {self.n}{resized})"
        )

    def to_dict(self) -> dict[str, Any]:
        """Return what `--json` prints: the figures, and what happened to each image."""
        in_order = sorted(self.per_image, key=lambda image: image.position)
        images = [image.model_dump() for image in in_order]
        return self.model_dump() | {"rows": self.rows.tolist(), "broken_by": self.broken_by, "images": images}
