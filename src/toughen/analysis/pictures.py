"""Images and the model's answers, in the form in which a result keeps them."""

import base64
import io

import torch
from PIL import Image
from pydantic import BaseModel
from torch import Tensor

from toughen.analysis.base import AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.attacks import misclassified


class Answer(BaseModel):
    """The class that the model gives an image."""

    name: str
    confidence: float
    right: bool


class Thumbnails(AnalysisResult):
    """Some of the clean test images, as PNG files in base64."""

    images: list[str]


def answers(model: ModelUnderTest, x: Tensor, y: Tensor) -> list[Answer]:
    """Return what the user's own module answers to each image."""
    scores = model.engine.scores(x)
    probabilities = scores if model.engine.reader.probabilities else scores.softmax(1)
    confidences, labels = probabilities.max(1)
    rows = zip(labels.tolist(), confidences.tolist(), misclassified(scores, y).tolist(), strict=True)
    return [
        Answer(name=model.class_name(label), confidence=confidence, right=not is_wrong)
        for label, confidence, is_wrong in rows
    ]


def png(image: Tensor, largest_side: int = 128, smooth: bool = False) -> str:
    """Return a PNG file in base64. A larger image loses pixels, unless `smooth`, which would hide an attack."""
    shown = image if len(image) == 3 else image[:1]
    pixels = (255 * shown).round().to("cpu", torch.uint8).permute(1, 2, 0).squeeze(2)
    picture = Image.fromarray(pixels.numpy())
    resampling = Image.Resampling.LANCZOS if smooth else Image.Resampling.NEAREST
    picture.thumbnail((largest_side, largest_side), resampling, None)
    file = io.BytesIO()
    picture.save(file, "PNG")
    return base64.b64encode(file.getvalue()).decode()


def thumbnails(model: ModelUnderTest, *positions: int) -> Thumbnails:
    """Return the images at these positions among those of the model's score."""
    pixels = model.limited_evaluator.images[torch.tensor(positions)].pixels()
    return Thumbnails(n=len(pixels), threat=model.threat, images=[png(image, smooth=True) for image in pixels])


THUMBNAILS = AnalysisKind(Thumbnails, thumbnails, passes_per_image=0)
