"""Accuracy against the attack's radius."""

from toughen.analysis.base import AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.attacks import AttackSpecs, parse_attacks
from toughen.evaluation import Evaluator
from toughen.utils.modules import own_autograd

CURVE_ATTACK = "apgd-ce-20"
CURVE_IMAGES = 500


class RadiusCurve(AnalysisResult):
    """The accuracy at each of several radii."""

    attacks: str
    radii: list[float]  # from 0, in the threat's norm
    accuracies: list[float]


def radius_curve(
    model: ModelUnderTest, attacks: AttackSpecs = CURVE_ATTACK, limit: int | None = CURVE_IMAGES
) -> RadiusCurve:
    """Return the accuracy at eight radii up to twice the threat's."""
    chosen = parse_attacks(attacks, allow_code=True)
    images = model.sample(limit)
    threats = model.threat.curve(images.shape)
    with own_autograd():
        results = Evaluator.of_images(model.engine, images, model.seed).sweep(chosen, threats)
    return RadiusCurve(
        n=len(images),
        threat=model.threat,
        attacks=",".join(attack.name for attack in chosen),
        radii=[0, *(threat.eps for threat in threats)],
        accuracies=[results[0].clean_accuracy, *(result.robust_accuracy for result in results)],
    )


RADIUS_CURVE = AnalysisKind(RadiusCurve, radius_curve, passes_per_image=100, most_images=CURVE_IMAGES)
