"""Find what would make attacks fail for the wrong reason, and change how the engine answers so that they do not."""

from typing import NamedTuple

import torch
from torch import Tensor

from toughen.attacks import log_odds
from toughen.engine import Bypass, Engine
from toughen.threats import Threat
from toughen.utils.random import generator

PROBE_IMAGES = 8
_DRAWS = 20
_HUGE_SPREAD = 200  # between logits; exp(-104) is already zero in float32
_CLEARLY_BETTER = 1.25


class Diagnosis(NamedTuple):
    engine: Engine
    warnings: list[str]


def _useful_bypass(engine: Engine, x: Tensor, y: Tensor, threat: Threat) -> tuple[Bypass | None, bool]:
    """The bypass whose gradient raises the loss clearly more than the model's own, and whether any is not zero."""
    start, plain = threat.sample(x, generator(x.device, "diagnose")), engine.using(plain=True)
    gradients: dict[Bypass | None, Tensor] = {}
    bypasses: list[Bypass | None] = [None, "steps", "preprocessing"]
    for bypass in bypasses[engine.reader.squashed :]:  # only a bypass undoes the saturation
        try:
            gradient = plain.using(bypass=bypass).gradient(start, log_odds, y).gradient
        except RuntimeError, IndexError:  # such as a call to NumPy, which refuses a tensor that needs a gradient
            if bypass == "preprocessing" and not gradients:
                raise
            continue
        if gradient.any() and not any(torch.equal(gradient.sign(), seen.sign()) for seen in gradients.values()):
            gradients[bypass] = gradient
    if len(gradients) < 2:
        return next(iter(gradients), "steps"), bool(gradients)
    gains, losses = {}, log_odds(plain.logits(start), y)
    for bypass, gradient in gradients.items():
        moved = threat.project(x, threat.step(start, gradient, threat.eps))
        gain = float((log_odds(plain.logits(moved), y) - losses).sum())
        gains[bypass] = gain + (bypass == next(iter(gradients))) * (_CLEARLY_BETTER - 1) * abs(gain)
    return max(gains, key=lambda bypass: gains[bypass]), True


def diagnose(engine: Engine, x: Tensor, y: Tensor, threat: Threat) -> Diagnosis:
    warnings, first, second = [], engine.scores(x), engine.scores(x)
    if not first.isfinite().all():
        warnings.append("The model's outputs hold NaN or infinity; an image with NaN counts as misclassified.")
    if engine.reader.probabilities:
        warnings.append("The model returns probabilities, which flatten gradients, so the attacks undid that.")
    elif engine.reader.squashed:
        warnings.append("The model's outputs can saturate, which flattens gradients, so the attacks undid that.")
    elif float((first.amax(1) - first.amin(1)).median()) > _HUGE_SPREAD:
        warnings.append(
            "The model's logits are huge, which can zero the gradient, so a loss without that flaw was used."
        )
    if (first - second).norm() > 1e-5 * first.norm():
        engine = engine.using(draws=_DRAWS)
        warnings.append(
            f"The model is random, so attacks averaged {_DRAWS} passes, and each image's best attempt was "
            "judged on one pass."
        )
    bypass, has_gradient = _useful_bypass(engine, x, y, threat)
    if not has_gradient:
        warnings.append(
            "The model's gradients are zero, so only the random search of cascade, autoattack and square can "
            "break it, and the figure may be too high; evaluate the network without what hides them."
        )
    elif bypass and not (engine.reader.squashed and bypass == "steps"):
        warnings.append(
            "The model's gradients are zero or masked, as by rounding, so attacks went straight through that step."
        )
    return Diagnosis(engine.using(bypass=bypass), warnings)


def accuracy_warnings(predicted: Tensor, labels: Tensor) -> list[str]:
    """What the clean answers alone give away."""
    classes = len(labels.unique())
    if len(predicted.unique()) == 1 < classes:
        return ["The model is constant: it gives every image one class, so its accuracy is no sign of robustness."]
    if classes > 1 and len(labels) >= 20 and (predicted == labels).float().mean() < 1 / classes + 0.05:
        return ["Clean accuracy is near chance; check the weights, the class order and the normalisation."]
    return []
