"""Roughly how long a measurement takes: the gradients that it needs, times the measured time of one."""

import math
import time
from dataclasses import dataclass
from typing import Self

from toughen.analysis import ANALYSES
from toughen.attacks import Attack, margin, misclassified, parse_attack, quick_attack
from toughen.data import ImageSet, select_limited
from toughen.engine import Engine
from toughen.evaluation import Evaluator
from toughen.reports.measurement import Measurement
from toughen.threats import Grid, Patch, Threat
from toughen.utils.modules import own_autograd
from toughen.utils.random import generator

TIMED_IMAGES = {"cpu": 16, "cuda": 128, "mps": 128}
_TIMINGS = 3
_TRIAL_STEPS = 3
# Attacks stop at each image that they break, so their cost depends on the model. These are guesses.
_FIRST_STEPS = 4  # that an image costs if it breaks
_STEPS_OF_ENSEMBLES = {"cascade": 250, "autoattack": 4500}
_STEPS_OF_OWN_ATTACKS = 50
_STEPS_OF_PATCH_CASCADE = 1000
_STEPS_WITHOUT_GRADIENTS = 2500


@dataclass(frozen=True)
class Workload:
    """A model with its test images, on a device.

    Attributes:
        gradient_seconds: The time of one image's pass forward and back.
        test_images: How many there are.
        robust_share: The share of them that an attack does not break at once.
        search_steps: What a thorough attack spends on such an image, if the threat or the model decides that.
    """

    gradient_seconds: float
    test_images: int
    robust_share: float = 0.5
    search_steps: float | None = None

    @classmethod
    def of(cls, evaluator: Evaluator, threat: Threat) -> Self:
        """Time a few gradients, and try a short attack on a few images."""
        device = evaluator.engine.device
        few = evaluator.images[select_limited(evaluator.images.labels.cpu(), TIMED_IMAGES[device.type])].to(device)
        x, y = few.pixels(), few.labels
        with own_autograd(), evaluator.attacking(threat) as (attacker, diagnosis):
            seconds = time_a_gradient(attacker.engine, few)
            is_broken = misclassified(attacker.scores(x, y), y)
            if threat.kind.uses_gradients:
                trial = parse_attack(quick_attack(threat, _TRIAL_STEPS))
                is_broken = attacker.run(trial, x, y, generator(device, "trial"), skipped=is_broken).broken
        robust_share = (int((~is_broken).sum()) + 0.5) / (len(few) + 1)
        return cls(seconds, len(evaluator.images), robust_share, _search_steps(threat, diagnosis.has_gradient))

    def seconds(self, measurement: Measurement) -> float:
        """Return roughly how long a measurement takes."""
        images = min(measurement.images or self.test_images, self.test_images)
        if measurement.kind in ANALYSES:
            return ANALYSES[measurement.kind].passes(images) * self.gradient_seconds
        steps = 0.5  # the clean pass
        for attack in measurement.load_attacks():
            most = self._steps(attack) * (attack.eot or 1)
            steps += self.robust_share * most + (1 - self.robust_share) * min(most, _FIRST_STEPS)
        return images * steps * self.gradient_seconds

    def _steps(self, attack: Attack) -> float:
        """Return the gradient steps that an attack spends on an image that withstands it."""
        if attack.own is not None:
            return _STEPS_OF_OWN_ATTACKS
        ensemble = attack.name.partition(":")[0]
        if ensemble in _STEPS_OF_ENSEMBLES:
            return self.search_steps or _STEPS_OF_ENSEMBLES[ensemble]
        options = attack.options.model_dump()
        return math.prod(options.get(repeats) or 1 for repeats in ("steps", "rounds", "restarts", "targets"))


def _search_steps(threat: Threat, has_gradient: bool) -> float | None:
    if isinstance(threat.kind, Grid):
        return len(threat.kind.settings(threat.eps)) / 2  # they only go forward
    if not has_gradient:
        return _STEPS_WITHOUT_GRADIENTS
    return _STEPS_OF_PATCH_CASCADE if isinstance(threat.kind, Patch) else None


def time_a_gradient(engine: Engine, images: ImageSet) -> float:
    """Return the seconds that one of these images' gradients takes."""
    images = images.to(engine.device)
    fastest = math.inf
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        _, _, gradient = engine.gradient(images.pixels(), margin, images.labels)
        gradient.sum().item()  # waits for a GPU to finish
        fastest = min(fastest, time.perf_counter() - started)
    return fastest / len(images)


def in_words(seconds: float) -> str:
    """Return a duration in the largest unit of which it has at least two."""
    for unit, length in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:,.0f} {unit}"
    return f"{max(seconds, 2):.0f} seconds"
