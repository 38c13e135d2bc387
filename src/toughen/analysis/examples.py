"""Images, their perturbations and the model's answers, for people to look at."""

import base64
import io
from functools import partial

import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

from toughen.analysis.base import AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.attacks import misclassified

_CANDIDATES = 64  # never more than a block
_LARGEST_SIDE = 128


class Answer(BaseModel):
    """The class that the model gives an image."""

    name: str
    confidence: float
    right: bool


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
    clean = _answers(model, x, y)
    adversarial = _answers(model, x_adv, y)
    chosen = []
    for row in _choose_rows(clean, adversarial, count):
        delta = x_adv[row] - x[row]
        stretched = 0.5 + delta / (2 * delta.abs().max()).clamp(min=1e-12)
        example = Example(
            label=model.class_name(int(y[row])),
            clean=clean[row],
            adversarial=adversarial[row],
            image=_png(x[row]),
            perturbation=_png(stretched),
            adversarial_image=_png(x_adv[row]),
        )
        chosen.append(example)
    return Examples(n=len(chosen), threat=model.threat, examples=chosen)


def _answers(model: ModelUnderTest, x: Tensor, y: Tensor) -> list[Answer]:
    scores = model.engine.scores(x)
    probabilities = scores if model.engine.reader.probabilities else scores.softmax(1)
    confidences, labels = probabilities.max(1)
    rows = zip(labels.tolist(), confidences.tolist(), misclassified(scores, y).tolist(), strict=True)
    return [
        Answer(name=model.class_name(label), confidence=confidence, right=not is_wrong)
        for label, confidence, is_wrong in rows
    ]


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


def _png(image: Tensor) -> str:
    shown = image if len(image) == 3 else image[:1]
    pixels = (255 * shown).round().to("cpu", torch.uint8).permute(1, 2, 0).squeeze(2)
    picture = Image.fromarray(pixels.numpy())
    picture.thumbnail((_LARGEST_SIDE, _LARGEST_SIDE), Image.Resampling.NEAREST, None)  # smoothing hides the noise
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


GALLERY = AnalysisKind(Examples, partial(examples, count=4), passes_per_image=22, most_images=_CANDIDATES)
