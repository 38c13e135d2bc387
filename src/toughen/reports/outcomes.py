"""What is kept of a score's single images, for the opening of a report."""

from typing import Self

from pydantic import BaseModel

from toughen.evaluation import ImageResult, Result

_WEAKEST_IMAGES = 8


class Outcomes(BaseModel):
    """Each image's class and clean verdict, and the weakest images."""

    test_images: int  # more than the score's, if that is of a sample
    labels: list[int]  # positions in the score's `per_class`
    clean: list[bool]
    wrong: list[ImageResult]  # without any attack, weakest first
    broken: list[ImageResult]

    @classmethod
    def of(cls, result: Result, test_images: int) -> Self:
        """Keep as many wrong images as broken ones, as far as there are such images."""
        clean = result.clean.tolist()
        images = result.per_image
        wrong = [image for image in images if not clean[image.position]]
        broken = [image for image in images if clean[image.position] and not image.robust]
        wrong = wrong[: max(_WEAKEST_IMAGES // 2, _WEAKEST_IMAGES - len(broken))]
        numbers = {name: number for number, name in enumerate(result.per_class)}
        return cls(
            test_images=test_images,
            labels=[numbers[image.label] for image in sorted(images, key=lambda image: image.position)],
            clean=clean,
            wrong=wrong,
            broken=broken[: _WEAKEST_IMAGES - len(wrong)],
        )

    @property
    def weakest(self) -> list[ImageResult]:
        """The wrong images, and then the broken ones."""
        return self.wrong + self.broken
