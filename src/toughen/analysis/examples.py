"""Images, their perturbations and the model's answers, for people to look at."""

from functools import partial

from pydantic import BaseModel

from toughen.analysis.base import AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.analysis.pictures import Answer, answers, png

_CANDIDATES = 64  # never more than a block


class Example(BaseModel):
    """An image before and after the attack. The pictures are PNG files in base64."""

    label: str
    clean: Answer
    adversarial: Answer
    image: str
    perturbation: str  # stretched to the full range, around mid-grey
    adversarial_image: str


class Examples(AnalysisResult):
    """A few images before and after the attack."""

    examples: list[Example]


def examples(model: ModelUnderTest, count: int) -> Examples:
    """Return `count` images: half that PGD breaks and half that it does not, as far as there are such images."""
    x, y, x_adv = next(model.variants(model.sample(_CANDIDATES), "pgd"))
    clean = answers(model, x, y)
    adversarial = answers(model, x_adv, y)
    chosen = []
    for row in _choose_rows(clean, adversarial, count):
        delta = x_adv[row] - x[row]
        stretched = 0.5 + delta / (2 * delta.abs().max()).clamp(min=1e-12)
        example = Example(
            label=model.class_name(int(y[row])),
            clean=clean[row],
            adversarial=adversarial[row],
            image=png(x[row]),
            perturbation=png(stretched),
            adversarial_image=png(x_adv[row]),
        )
        chosen.append(example)
    return Examples(n=len(chosen), threat=model.threat, examples=chosen)


def _choose_rows(clean: list[Answer], adversarial: list[Answer], count: int) -> list[int]:
    """Return broken images, then robust ones. Those that are wrong when clean only fill up the count."""
    broken = []
    robust = []
    wrong = []
    for row, (before, after) in enumerate(zip(clean, adversarial, strict=True)):
        if not before.right:
            wrong.append(row)
        elif after.right:
            robust.append(row)
        else:
            broken.append(row)
    broken_count = max(count // 2, count - len(robust))
    return [*broken[:broken_count], *robust, *wrong][:count]


GALLERY = AnalysisKind(Examples, partial(examples, count=4), passes_per_image=22, most_images=_CANDIDATES)
