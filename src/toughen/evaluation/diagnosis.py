"""Find what would make attacks fail for the wrong reason, and change how the engine answers so that they do not."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from toughen.attacks import RANDOM_DRAWS, log_odds, margin
from toughen.data import ImageSet
from toughen.engine import Bypass, Engine
from toughen.evaluation.batch_dependence import among_clean_images, depends_on_batch, with_fixed_statistics
from toughen.evaluation.randomness import Randomness, find_randomness
from toughen.threats import Threat
from toughen.utils.random import all_seeded, generator

_PROBE_IMAGES = 8
_HUGE_SPREAD = 200  # between logits; exp(-104) is already zero in float32
_CLEAR_LEAD = 0.25  # a bypass must raise the loss by this share more than the model's own gradient does
_MOST_ROUNDING = 0.05  # of the margin in bfloat16, as a share of what one step of an attack gains
_REACHABLE_TIE = 4  # times the largest logit seen


@dataclass(frozen=True)
class Diagnosis:
    """What is odd about a model, and an engine that attacks it all the same.

    The fields with defaults are about gradients, and keep those under a threat whose search uses none.
    """

    engine: Engine
    has_non_finite_outputs: bool
    is_random: bool  # the engine then averages over draws (EOT)
    depends_on_batch: bool  # the engine then runs each image as if among the same clean ones
    returns_probabilities: bool = False
    can_saturate: bool = False
    has_huge_logits: bool = False
    has_gradient: bool = True
    has_masked_gradients: bool = False  # the engine then goes straight through what masks them (BPDA)
    tie_ranges: tuple[tuple[float, float], ...] = ()  # past the finite end of each, the model gives equal scores


def diagnose(engine: Engine, images: ImageSet, threat: Threat, known_random: bool = False) -> Diagnosis:
    """Probe the model with a few of the images. `known_random` says that it has already changed an answer."""
    probe = images[:: math.ceil(len(images) / _PROBE_IMAGES)].to(engine.device)
    x = probe.pixels()
    randomness = Randomness(is_random=True, is_repeatable=False) if known_random else find_randomness(engine, x)
    independent = _independent_of_batch(engine, images, x, randomness.is_random)
    engine = independent or engine
    reader = engine.reader
    scores = engine.scores(x)
    if randomness.is_random:
        engine = engine.using(draws=RANDOM_DRAWS)
    diagnosis = Diagnosis(
        engine=engine,
        has_non_finite_outputs=not scores.isfinite().all(),
        is_random=randomness.is_random,
        depends_on_batch=independent is not None,
    )
    if not threat.kind.uses_gradients:
        return replace(diagnosis, engine=engine.using(plain=True))

    engine = engine.using(unsaturated=True, int8=False).precise_enough_for(threat).past_flat_edges()
    start = threat.sample(x, generator(x.device, "diagnose"))
    gradients = _distinct_gradients(engine, start, probe.labels)
    if None in gradients and not randomness.is_repeatable:  # other draws, and not the bypasses, made the others
        gradients = {None: gradients[None]}
    bypass = _best_bypass(engine, gradients, x, start, probe.labels, threat)
    if bypass is not None:  # a clamp may show only now
        engine = engine.using(bypass=bypass).past_flat_edges()
    if engine.is_low_precision and not randomness.is_random:
        moved = threat.long_step(x, x, gradients[None])
        engine = engine.using(float32=_rounding_hides_progress(engine, x, moved, probe.labels))

    only_undoes_saturation = bool(reader.squashes) and bypass == "steps"
    return replace(
        diagnosis,
        engine=engine,
        returns_probabilities=reader.probabilities,
        can_saturate=reader.can_saturate,
        has_huge_logits=float((scores.amax(1) - scores.amin(1)).median()) > _HUGE_SPREAD,
        has_gradient=bool(gradients),
        has_masked_gradients=bool(gradients) and bypass is not None and not only_undoes_saturation,
        tie_ranges=_tie_ranges(engine, x),
    )


def _independent_of_batch(engine: Engine, images: ImageSet, x: Tensor, is_random: bool) -> Engine | None:
    """Return an engine whose answers do not depend on the rest of the batch, or None if this one's do not."""
    if is_random:  # its answers cannot be compared, but BatchNorm can still be seen
        return with_fixed_statistics(engine, images)
    if not depends_on_batch(engine, x):
        return None
    fixed = with_fixed_statistics(engine, images)
    if fixed is not None and not depends_on_batch(fixed, x):
        return fixed
    return among_clean_images(engine, images)


def _rounding_hides_progress(engine: Engine, x: Tensor, moved: Tensor, y: Tensor) -> bool:
    """Return whether low precision blurs the change of the margin from `x` to `moved`, as on faint images."""
    both = torch.cat([x, moved])

    def gains(engine: Engine) -> Tensor:
        before, after = margin(engine.logits(both), y.repeat(2)).chunk(2)
        return after - before

    exact = gains(engine.using(plain=True))
    return bool((gains(engine) - exact).norm(2) > _MOST_ROUNDING * exact.norm(2))


def _tie_ranges(engine: Engine, x: Tensor) -> tuple[tuple[float, float], ...]:
    """Return a range for each end at which the final activation goes flat, if the logits come near it.

    There a tie, which goes to the first class, can fool the model before any logit overtakes the true one.
    """
    early = engine.reader.early_logits
    if early is None:
        return ()
    reach = _REACHABLE_TIE * float(engine.logits(x).abs().max())
    ranges = []
    if early.ceiling <= reach:
        ranges.append((-math.inf, early.ceiling))
    if early.floor >= -reach:
        ranges.append((early.floor, math.inf))
    return tuple(ranges)


def _distinct_gradients(engine: Engine, x: Tensor, y: Tensor) -> dict[Bypass | None, Tensor]:
    """Return the model's own gradient and that of each bypass, as far as they differ and are not zero."""
    bypasses: list[Bypass | None] = [None, "steps", "preprocessing"]
    if engine.reader.squashes:  # only a bypass undoes the saturation
        bypasses.remove(None)
    gradients: dict[Bypass | None, Tensor] = {}
    for bypass in bypasses:
        try:
            with all_seeded(x.device, "diagnose"):  # a random model makes the same draws for each
                checked = engine.using(plain=True, bypass=bypass, check_gradients=True)
                gradient = checked.gradient(x, log_odds, y).gradient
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
    plain = engine.using(plain=True, bypass="steps" if engine.reader.squashes else None)

    def loss_at(points: Tensor) -> Tensor:
        with all_seeded(x.device, "diagnose", "loss"):
            return log_odds(plain.logits(points), y)

    loss_at_start = loss_at(start)
    gains = {}
    for bypass, gradient in gradients.items():
        moved = threat.long_step(x, start, gradient)
        gains[bypass] = float((loss_at(moved) - loss_at_start).sum())
    gains[first] += _CLEAR_LEAD * abs(gains[first])
    return max(gains, key=lambda bypass: gains[bypass])
