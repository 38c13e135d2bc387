"""Find what would make attacks fail for the wrong reason, and change how the engine answers so that they do not."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.attacks import log_odds
from toughen.data import ImageSet
from toughen.engine import Bypass, Engine
from toughen.threats import Threat
from toughen.utils.random import generator

RANDOM_DRAWS = 20
_PROBE_IMAGES = 8
_HUGE_SPREAD = 200  # between logits; exp(-104) is already zero in float32
_CLEAR_LEAD = 0.25  # a bypass must raise the loss by this share more than the model's own gradient does


@dataclass(frozen=True)
class Diagnosis:
    """What is odd about a model, and an engine that attacks it all the same."""

    engine: Engine
    has_non_finite_outputs: bool
    returns_probabilities: bool
    can_saturate: bool
    has_huge_logits: bool
    is_random: bool  # the engine then averages over draws (EOT)
    has_gradient: bool
    has_masked_gradients: bool  # the engine then goes straight through what masks them (BPDA)


def diagnose(engine: Engine, images: ImageSet, threat: Threat) -> Diagnosis:
    """Probe the model with a few of the images."""
    probe = images[:: math.ceil(len(images) / _PROBE_IMAGES)].to(engine.device)
    x = probe.pixels()
    scores = engine.scores(x)
    is_random = bool((scores - engine.scores(x)).norm() > 1e-5 * scores.norm())
    if is_random:
        engine = engine.using(draws=RANDOM_DRAWS)

    start = threat.sample(x, generator(x.device, "diagnose"))
    gradients = _distinct_gradients(engine, start, probe.labels)
    bypass = _best_bypass(engine, gradients, x, start, probe.labels, threat)
    only_undoes_saturation = engine.reader.squashed and bypass == "steps"
    return Diagnosis(
        engine=engine.using(bypass=bypass),
        has_non_finite_outputs=not scores.isfinite().all(),
        returns_probabilities=engine.reader.probabilities,
        can_saturate=engine.reader.squashed,
        has_huge_logits=float((scores.amax(1) - scores.amin(1)).median()) > _HUGE_SPREAD,
        is_random=is_random,
        has_gradient=bool(gradients),
        has_masked_gradients=bool(gradients) and bypass is not None and not only_undoes_saturation,
    )


def _distinct_gradients(engine: Engine, x: Tensor, y: Tensor) -> dict[Bypass | None, Tensor]:
    """Return the model's own gradient and that of each bypass, as far as they differ and are not zero."""
    bypasses: list[Bypass | None] = [None, "steps", "preprocessing"]
    if engine.reader.squashed:  # only a bypass undoes the saturation
        bypasses.remove(None)
    gradients: dict[Bypass | None, Tensor] = {}
    for bypass in bypasses:
        try:
            gradient = engine.using(plain=True, bypass=bypass).gradient(x, log_odds, y).gradient
        except RuntimeError, IndexError:  # such as a call to NumPy, which refuses a tensor that needs a gradient
            if bypass == bypasses[-1] and not gradients:
                raise
            continue
        is_new = not any(torch.equal(gradient.sign(), seen.sign()) for seen in gradients.values())
        if gradient.any() and is_new:
            gradients[bypass] = gradient
    return gradients


def _best_bypass(
    engine: Engine, gradients: dict[Bypass | None, Tensor], x: Tensor, start: Tensor, y: Tensor, threat: Threat
) -> Bypass | None:
    """Return the bypass whose gradient raises the loss most. The first wins if none is clearly better."""
    first: Bypass | None = next(iter(gradients), "steps")
    if len(gradients) < 2:
        return first
    plain = engine.using(plain=True)
    loss_at_start = log_odds(plain.logits(start), y)
    gains = {}
    for bypass, gradient in gradients.items():
        moved = threat.project(x, threat.step(start, gradient, threat.eps))
        gains[bypass] = float((log_odds(plain.logits(moved), y) - loss_at_start).sum())
    gains[first] += _CLEAR_LEAD * abs(gains[first])
    return max(gains, key=lambda bypass: gains[bypass])
