"""Accuracy against the attack's radius."""

from toughen.analysis.base import AnalysisKind, AnalysisResult
from toughen.analysis.model_under_test import ModelUnderTest
from toughen.attacks import AttackSpecs, parse_attacks
from toughen.evaluation import Evaluator
from toughen.threats import Threat
from toughen.utils.modules import own_autograd

CURVE_IMAGES = 500


class RadiusCurve(AnalysisResult):
    """The accuracy at each of several radii."""

    attacks: str
    radii: list[float]  # the sizes of the threat's kind, from the clean image's
    accuracies: list[float]


def radius_curve(
    model: ModelUnderTest, attacks: AttackSpecs | None = None, limit: int | None = CURVE_IMAGES
) -> RadiusCurve:
    """Return the accuracy at eight radii up to twice the threat's."""
    chosen = parse_attacks(_usual_attack(model.threat) if attacks is None else attacks, allow_code=True)
    images = model.sample(limit)
    threats = model.threat.curve(images.shape)
    with own_autograd():
        results = Evaluator.of_images(model.engine, images, model.seed).sweep(chosen, threats)
    return RadiusCurve(
        n=len(images),
        threat=model.threat,
        attacks=",".join(attack.name for attack in chosen),
        radii=[model.threat.kind.mildest, *(threat.eps for threat in threats)],
        accuracies=[results[0].clean_accuracy, *(result.robust_accuracy for result in results)],
    )


def _usual_attack(threat: Threat) -> str:
    if threat.is_norm:
        return "apgd-ce-20"
    return "pgd-20:restarts=5" if threat.kind.uses_gradients else "cascade"


RADIUS_CURVE = AnalysisKind(RadiusCurve, radius_curve, passes_per_image=100, most_images=CURVE_IMAGES)
