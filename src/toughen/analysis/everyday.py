"""Accuracy under each threat that is no norm, at its usual size."""

from pydantic import BaseModel
from torch import Tensor

from toughen.analysis.base import AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.analysis.pictures import png
from toughen.attacks import parse_attack
from toughen.evaluation import Evaluator
from toughen.threats import EVERYDAY, Grid, Threat
from toughen.utils.modules import own_autograd
from toughen.utils.random import generator

_IMAGES = 500


class EverydayFigure(BaseModel):
    """The accuracy under one threat, and a PNG file in base64 of what it does at its largest."""

    threat: Threat
    robust_accuracy: float
    image: str


class Everyday(AnalysisResult):
    """The accuracy of the same images as they are, and under each threat that suits their size and channels."""

    clean_accuracy: float
    image: str
    figures: list[EverydayFigure]


def everyday(model: ModelUnderTest) -> Everyday:
    """Return what `evaluate` gives for a sample under each everyday threat, with its default attack."""
    images = model.sample(_IMAGES)
    threats = [
        Threat(name, kind.usual_radius)
        for name, kind in EVERYDAY.items()
        if kind.objection(kind.usual_radius, images.shape) is None
    ]
    with own_autograd():
        results = Evaluator.of_images(model.engine, images, model.seed).sweep([parse_attack("cascade")], threats)
    x = images[:1].pixels().cpu()
    figures = [
        EverydayFigure(
            threat=result.threat,
            robust_accuracy=result.robust_accuracy,
            image=png(_example(x, result.threat)[0]),
        )
        for result in results
    ]
    return Everyday(
        n=len(images),
        threat=model.threat,
        clean_accuracy=results[0].clean_accuracy,
        image=png(x[0]),
        figures=figures,
    )


def _example(x: Tensor, threat: Threat) -> Tensor:
    if isinstance(threat.kind, Grid):
        return threat.kind.transform(x, threat.kind.settings(threat.eps)[0])
    return threat.sample(x, generator("cpu", "example"))


EVERYDAY_THREATS = AnalysisKind(Everyday, everyday, passes_per_image=400, most_images=_IMAGES)
