"""What the analyses return. Each is small, and goes to JSON and back."""

from statistics import mean
from typing import Self

from pydantic import BaseModel, ConfigDict
from torch import Tensor

from toughen.data import ImageSet
from toughen.evaluation import Result
from toughen.evaluation.result import wilson_interval
from toughen.threats import Threat

Point = tuple[float, float]


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants")

    n: int  # the images behind it
    threat: Threat


def class_name(images: ImageSet, label: int) -> str:
    return images.class_names[label] if images.class_names else str(label)


class ClassScore(BaseModel):
    name: str
    n: int
    clean_accuracy: float
    robust_accuracy: float


class Score(Record):
    """An evaluation, with each class's share in place of each image's verdict."""

    clean_accuracy: float
    robust_accuracy: float
    attacks: dict[str, float]  # each one's own robust accuracy
    classes: list[ClassScore]  # those that have test images
    warnings: list[str]
    seed: int
    seconds: float
    versions: dict[str, str]
    images: str  # their fingerprint

    @classmethod
    def of(cls, result: Result, images: ImageSet) -> Self:
        labels = images.labels.cpu()

        def counts(verdicts: Tensor) -> list[int]:
            return labels[verdicts].bincount(minlength=images.classes).tolist()

        tallies = zip(labels.bincount().tolist(), counts(result.clean), counts(result.robust), strict=False)
        return cls(
            n=result.n,
            threat=result.threat,
            clean_accuracy=result.clean_accuracy,
            robust_accuracy=result.robust_accuracy,
            attacks={name: score.robust_accuracy for name, score in result.attacks.items()},
            classes=[
                ClassScore(
                    name=class_name(images, label), n=n, clean_accuracy=clean / n, robust_accuracy=robust / n
                )
                for label, (n, clean, robust) in enumerate(tallies)
                if n
            ],
            warnings=result.warnings,
            seed=result.seed,
            seconds=result.seconds,
            versions=result.versions,
            images=images.fingerprint(),
        )

    @property
    def interval(self) -> tuple[float, float]:
        return wilson_interval(self.robust_accuracy, self.n)


class RadiusCurve(Record):
    attacks: str
    radii: list[float]  # from 0, in the threat's norm
    accuracies: list[float]


class CenterDistance(Record):
    """FAAT's CCD. It is NaN or infinite where two classes have the same center."""

    layer: str
    adversarial: bool
    classes: list[str]
    values: list[float]

    @property
    def mean(self) -> float:
        return mean(self.values)


class Embedding(Record):
    """Clean and adversarial features in one t-SNE map."""

    layer: str
    classes: list[str]
    labels: list[int]  # positions in `classes`
    clean: list[Point]
    adversarial: list[Point]


class CrossOver(Record):
    """Two classes in a middle layer. The keys are "clean", "friendly" and "pgd"."""

    layer: str
    classes: list[str]
    labels: list[int]  # positions in `classes`
    points: dict[str, list[Point]]  # on the clean features' first two principal components
    mixture: dict[str, float]


class RiskBound(Record):
    """Both sides of FAT's Theorem 1. The loss is the cross-entropy in bits, which is at least the 0/1 loss."""

    risk: float
    clean_loss: float
    adversarial_loss: float
    rho: float

    @property
    def bound(self) -> float:
        return self.clean_loss + self.adversarial_loss


class Answer(BaseModel):
    name: str
    confidence: float
    right: bool


class Example(BaseModel):
    """The pictures are PNG files in base64."""

    label: str
    clean: Answer
    adversarial: Answer
    image: str
    perturbation: str  # stretched to the full range, around mid-grey
    adversarial_image: str


class Examples(Record):
    examples: list[Example]
