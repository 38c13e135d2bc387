"""The cascade's tests for gradient masking, and its answer to it."""

from functools import partial

import torch
from torch import Tensor

from toughen.attacks.apgd import run_apgd, run_apgd_from_random_start
from toughen.attacks.attack_state import AttackState
from toughen.attacks.cascade.scheduler import Scheduler
from toughen.attacks.losses import log_odds, margin
from toughen.attacks.square import square_search

SQUARE_ROUNDS = (range(150), range(150, 1000), range(1000, 5000))  # the queries of each
_SQUARE_THRESHOLDS = (1.0, 1.0, 0.5)

# On half of the images, MNIST models at 0.3 miss the linear prediction by this much. CIFAR-10 ones rarely do.
_LINEARITY_TOLERANCE = 0.35
_MIN_LINEAR_SHARE = 0.75

# Square's progress, as a multiple of APGD's.
_WORTH_A_LONGER_TEST = 0.85
_BEATS_GRADIENTS = 1.02


def is_nonlinear(state: AttackState, index: Tensor) -> bool:
    """Return whether, on many of the images, one full step gains much more or less than its gradient predicts."""
    threat = state.threat
    sample = _evenly_spaced(index, 32)
    x = state.x[sample]
    y = state.y[sample]
    _, clean_loss, gradient = state.engine.gradient(x, log_odds, y)
    moved = threat.project(x, threat.step(x, gradient, threat.eps))
    gain = log_odds(state.engine.logits(moved), y) - clean_loss
    predicted_gain = ((moved - x) * gradient).flatten(1).sum(1)
    is_linear = (gain / predicted_gain - 1).abs() < _LINEARITY_TOLERANCE
    return float(is_linear.float().mean()) < _MIN_LINEAR_SHARE


def square_beats_gradients(state: AttackState, clean_margins: Tensor, remaining: Tensor, suspected: bool) -> bool:
    """Return whether Square gets further than APGD on any image of a sample of the unbroken ones.

    Args:
        state: The batch under attack.
        clean_margins: The margin of each of its images when clean.
        remaining: The share of that margin that APGD has left.
        suspected: Whether Square is likely to win. That skips a short first test, and allows a larger sample.
    """
    unbroken = state.standing()
    if len(unbroken) == 0:
        return False
    closest_first = unbroken[remaining[unbroken].argsort(stable=True)]

    def square_reaches(sample: Tensor, queries: int, wanted_progress: Tensor) -> bool:
        state.stage = "square"
        _, margins = square_search(state, sample, range(queries))
        progress = 1 - margins / clean_margins[sample]
        return bool((state.broken[sample] | (progress >= wanted_progress)).any())

    if not suspected:
        sample = _evenly_spaced(closest_first, 12)
        if not square_reaches(sample, SQUARE_ROUNDS[0].stop, _WORTH_A_LONGER_TEST * (1 - remaining[sample])):
            return False
        if state.broken[sample].any():  # the longer test could not show this again, as it skips broken images
            return True

    # Square may win on only a few images in a hundred, so where it is likely to, the sample grows with the batch.
    largest_sample = 256 if suspected else 32
    sample = _evenly_spaced(closest_first, min(largest_sample, 6 + len(closest_first) // 8))
    # Images far from the boundary have had only short attacks, so APGD gets a long one before the comparison.
    state.stage = "apgd-ce"
    best = run_apgd_from_random_start(state, state.engine, sample, log_odds, state.y[sample], 100)
    after_apgd = torch.minimum(remaining[sample], margin(best.logits, state.y[sample]) / clean_margins[sample])
    survived = ~state.broken[sample]
    if not survived.any():
        return False
    return square_reaches(sample[survived], SQUARE_ROUNDS[1].stop, _BEATS_GRADIENTS * (1 - after_apgd[survived]))


def run_square_rounds(state: AttackState, clean_margins: Tensor) -> None:
    """Attack every unbroken image with Square at length, and with APGD from where each round of Square ends.

    Args:
        state: The batch under attack.
        clean_margins: The margin of each of its images when clean.
    """
    unbroken = state.standing()
    scheduler = Scheduler(state, unbroken, clean_margins[unbroken])
    points = state.x[unbroken]

    def attack(queries: range, tasks: Tensor) -> Tensor:
        index = unbroken[tasks]
        y = state.y[index]
        state.stage = "square"
        start = points[tasks] if queries.start > 0 else None
        points[tasks], margins = square_search(state, index, queries, start)
        # Gradients that mislead near the clean image often work from where the random search has got to.
        state.stage = "square+apgd"
        best = run_apgd(state, state.engine, index, points[tasks], margin, y, 30)
        return torch.maximum(margins, margin(best.logits, y))

    for queries, threshold in zip(SQUARE_ROUNDS, _SQUARE_THRESHOLDS, strict=True):
        scheduler.run_round(partial(attack, queries), threshold)


def _evenly_spaced(values: Tensor, count: int) -> Tensor:
    """Return at most `count` of the values, evenly spaced, with both ends."""
    positions = torch.linspace(0, len(values) - 1, min(count, len(values)), device=values.device)
    return values[positions.round().long()]
