"""What happened to each test image."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from pydantic import BaseModel, ConfigDict
from torch import Tensor

from toughen.data import TestImages

CLEAN = "clean"  # in `broken_by`, for an image that is misclassified without any attack


class ClassResult(BaseModel):
    """The figures of one class.

    Attributes:
        n: The number of its test images.
        clean_accuracy: The share of those that are right without an attack.
        robust_accuracy: The share that are right when clean and under every attack.
    """

    model_config = ConfigDict(frozen=True)

    n: int
    clean_accuracy: float
    robust_accuracy: float


class ImageResult(BaseModel):
    """What happened to one test image. Classes are given by name, or by number where they have none.

    Attributes:
        source: Its file within the data, or its row.
        label: Its true class.
        predicted: The model's answer for the clean image.
        attacked_prediction: The answer for the adversarial image that broke it, or else `predicted`.
        robust: Whether it is right when clean and under every attack.
        broken_by: The first attack or stage that broke it, "clean", or None if it is robust.
        position: Its place among the tested images, as in `Result.robust`.
        digest: A hash of its pixels, whatever its file is called.
    """

    model_config = ConfigDict(frozen=True)

    source: str
    label: str
    predicted: str
    attacked_prediction: str
    robust: bool
    broken_by: str | None
    position: int
    digest: str


def image_digests(test: TestImages) -> list[str]:
    """Return what tells each test image from all others."""
    return [f"{identity % 2**64:016x}" for identity in test.images.identities().tolist()]


def output_name(class_names: Sequence[str] | None, output: int) -> str:
    """Return the class that a model's output stands for."""
    return class_names[output] if class_names else str(output)


@dataclass(frozen=True, eq=False)
class ImageVerdicts:
    """One entry for each test image, in the data's order. The tensors are on the CPU."""

    rows: Tensor  # its position in the data
    sources: Sequence[str]
    digests: Sequence[str]
    labels: Tensor
    predicted: Tensor
    attacked_predictions: Tensor
    margins: Tensor  # by how much its own class's score leads all others when clean; below 0 if it trails
    broken_by: list[str | None]
    class_names: tuple[str, ...] | None

    @property
    def clean(self) -> Tensor:
        """Whether each image is right without an attack."""
        return torch.tensor([cause != CLEAN for cause in self.broken_by])

    @property
    def robust(self) -> Tensor:
        """Whether each image is right when clean and under every attack."""
        return torch.tensor([cause is None for cause in self.broken_by])

    def per_class(self) -> dict[str, ClassResult]:
        """Return the figures of each class that has test images."""
        labels, positions, counts = self.labels.unique(return_inverse=True, return_counts=True)
        clean_counts = positions[self.clean].bincount(minlength=len(labels)).tolist()
        robust_counts = positions[self.robust].bincount(minlength=len(labels)).tolist()
        results = {}
        for label, n, clean, robust in zip(
            labels.tolist(), counts.tolist(), clean_counts, robust_counts, strict=True
        ):
            name = output_name(self.class_names, label)
            results[name] = ClassResult(n=n, clean_accuracy=clean / n, robust_accuracy=robust / n)
        return results

    def per_image(self) -> list[ImageResult]:
        """Return each image's result, weakest first: wrong when clean, broken, and robust, each by its margin.

        The margin is the clean one. An attack stops as soon as it succeeds, so its own says nothing of the image.
        """
        by_margin = self.margins.nan_to_num(-torch.inf).argsort(stable=True)
        tests_passed = self.clean.int() + self.robust.int()
        order = by_margin[tests_passed[by_margin].argsort(stable=True)]
        labels, predicted, attacked = (
            [output_name(self.class_names, output) for output in outputs.tolist()]
            for outputs in (self.labels, self.predicted, self.attacked_predictions)
        )
        return [
            ImageResult(
                source=self.sources[position],
                label=labels[position],
                predicted=predicted[position],
                attacked_prediction=attacked[position],
                robust=self.broken_by[position] is None,
                broken_by=self.broken_by[position],
                position=position,
                digest=self.digests[position],
            )
            for position in order.tolist()
        ]
