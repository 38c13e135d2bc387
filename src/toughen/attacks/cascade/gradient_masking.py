"""The cascade's tests of each image's gradient, and its answer to gradient masking.

Each test compares a real change of the logits with the one that the gradient at the clean image predicts.
Where that fails, the gradients along the way tell a model that is only curved from one whose gradient is false.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from toughen.attacks.apgd import run_apgd
from toughen.attacks.attack_state import AttackState
from toughen.attacks.cascade.scheduler import WITHIN_REACH
from toughen.attacks.losses import log_odds, logit_difference, margin, remaining_share
from toughen.attacks.square import square_search
from toughen.engine import Engine
from toughen.threats import CascadeRules, scale_to_unit_peak

# On half of the images, some MNIST models at 0.3 miss the linear prediction by this much. CIFAR-10 ones rarely do.
_LINEARITY_TOLERANCE = 0.35
# The cosine between the gradients before and after that step is 0.1 to 0.5 on those, and over 0.9 on CIFAR-10.
_LEAST_COSINE = 0.7
_MOSTLY_LINEAR = 0.75  # of the images

_TEST_QUERIES = range(100)
# Square's unpredicted gain, as a share of APGD's gain. Under l-inf its median is about 0.2 on MNIST at 0.3,
# and under 0.05 on CIFAR-10. Under l1 it is 0.1 even there, since each changed pixel changes a lot.
_LARGE_ERROR = 0.3
_SMALL_ERROR = 0.1
# The same error, of the mean gradient along the way to Square's point. It is under 0.07 on MNIST at 0.3.
_PATH_POINTS = 8
_PATH_ERROR = 0.1

SQUARE_ROUNDS = (range(150), range(150, 1000), range(1000, 2500), range(2500, 5000))  # the queries of each
_SQUARE_THRESHOLDS = (1.0, 1.0, 0.5, 0.3)  # an image gets a round if Square has left at most this margin
_STEPS_AFTER_SQUARE = 30


class Misleading(NamedTuple):
    """Two masks of the images whose gradient has failed its test."""

    curved: Tensor  # the gradient is true, but only near its point
    useless: Tensor  # it is false, or a short search without it gets further


def find_nonlinear(state: AttackState) -> Tensor:
    """Return a mask of the unbroken images on which one full step misses its prediction, or turns the gradient."""
    threat = state.threat
    engine = state.engine.using(float32=True)
    index = state.standing()
    x = state.x[index]
    y = state.y[index]
    _, clean_loss, gradient = engine.gradient(x, log_odds, y)
    moved = threat.project(x, threat.step(x, gradient, threat.eps))
    _, moved_loss, moved_gradient = engine.gradient(moved, log_odds, y)
    gain = moved_loss - clean_loss
    is_linear = (gain / _predicted_gain(gradient, moved - x) - 1).abs() < _LINEARITY_TOLERANCE
    before, after = (scale_to_unit_peak(each).flatten(1) for each in (gradient, moved_gradient))
    is_linear &= torch.cosine_similarity(before, after) > _LEAST_COSINE
    if is_linear.float().mean() < _MOSTLY_LINEAR:  # then the others may have passed by luck
        return ~state.broken
    return _as_mask(state, index[~is_linear])


def find_misleading(state: AttackState, clean_margins: Tensor, remaining: Tensor) -> Misleading:
    """Run Square briefly on every unbroken image, and return those where it finds what gradients hide.

    So short a search seldom gets as far as APGD, even where a long one would win. But it already picks up
    the changes that matter to the model, and a sound gradient predicts what those gain.

    Args:
        state: The batch under attack.
        clean_margins: The margin of each of its images when clean.
        remaining: The share of that margin that APGD has left.
    """
    index = state.standing()
    if len(index) == 0:
        return Misleading(curved=~state.broken, useless=~state.broken)
    state.stage = "square"
    points, margins = square_search(state, index, _TEST_QUERIES)

    engine = state.engine.using(float32=True)
    x = state.x[index]
    y = state.y[index]
    logits = engine.logits(points)
    closest_class = logits.scatter(1, y[:, None], -torch.inf).argmax(1)
    pairs = torch.stack([y, closest_class], 1)
    _, clean_difference, gradient = engine.gradient(x, logit_difference, pairs)
    square_gain = logit_difference(logits, pairs) - clean_difference
    unpredicted_gain = square_gain - _predicted_gain(gradient, points - x)
    apgd_gain = (1 - remaining[index]) * -clean_margins[index]
    error = (unpredicted_gain / apgd_gain).nan_to_num(torch.inf)  # NaN if neither attack gained anything

    misleads = error.abs() > _LARGE_ERROR
    if state.threat.rules(CascadeRules).square_often_wins:
        misleads |= (error > _SMALL_ERROR) & (remaining[index] < WITHIN_REACH)  # a small error may hide that much
        misleads |= error.abs().median() > _SMALL_ERROR  # then an image may have passed by luck
    failed = _as_mask(state, index[misleads])
    if not (state.threat.geometry.bounds_each_pixel and misleads.any()):  # only annealed PGD copes with curves
        return Misleading(curved=torch.zeros_like(failed), useless=failed)

    path_gain = _gain_along_path(engine, x[misleads], points[misleads], pairs[misleads])
    is_true = (square_gain[misleads] - path_gain).abs() < _PATH_ERROR * apgd_gain[misleads]
    is_true &= is_true.float().mean() >= 0.5  # else they may have passed by luck
    is_ahead_of_square = (margins - clean_margins[index] < apgd_gain)[misleads]
    curved = _as_mask(state, index[misleads][is_true & is_ahead_of_square])
    return Misleading(curved, useless=failed & ~curved)


def run_square_rounds(state: AttackState, images: Tensor, clean_margins: Tensor, remaining: Tensor) -> Tensor:
    """Attack with Square at length, and with APGD from where each round of Square ends.

    Args:
        state: The batch under attack.
        images: A mask of the images to attack.
        clean_margins: The margin of each image of the batch when clean.
        remaining: The share of that margin that APGD has left.

    Returns:
        The share that is left after all attacks.
    """
    points = state.x.clone()
    after_square = torch.ones_like(remaining)
    after_all = remaining.clone()
    for queries, threshold in zip(SQUARE_ROUNDS, _SQUARE_THRESHOLDS, strict=True):
        # Where Square has caught up with APGD, the margin says nothing about how far Square can get.
        is_promising = (after_square <= threshold) | (after_square <= remaining)
        index = (images & is_promising & ~state.broken).nonzero()[:, 0]
        if len(index) == 0:
            break
        state.stage = "square"
        start = points[index] if queries.start > 0 else None
        points[index], margins = square_search(state, index, queries, start)
        after_square[index] = remaining_share(margins, clean_margins[index])

        # Gradients that mislead near the clean image often work from where the random search has got to.
        state.stage = "square+apgd"
        y = state.y[index]
        best = run_apgd(state, state.engine, index, points[index], margin, y, _STEPS_AFTER_SQUARE)
        state.judge(index, best.points)  # stores the point, for refining
        reached = remaining_share(margin(best.float32_logits(state.engine), y), clean_margins[index])
        after_all[index] = torch.minimum(after_all[index], reached)
    return after_all


def _gain_along_path(engine: Engine, x: Tensor, points: Tensor, pairs: Tensor) -> Tensor:
    """Return the integral of the logit difference's gradient from `x` to `points`, by the midpoint rule."""
    gain = x.new_zeros(len(x))
    for number in range(_PATH_POINTS):
        gradient = engine.gradient(x.lerp(points, (number + 0.5) / _PATH_POINTS), logit_difference, pairs).gradient
        gain += _predicted_gain(gradient, points - x) / _PATH_POINTS
    return gain


def _predicted_gain(gradient: Tensor, change: Tensor) -> Tensor:
    return (gradient * change).flatten(1).sum(1)


def _as_mask(state: AttackState, index: Tensor) -> Tensor:
    return torch.zeros_like(state.broken).index_fill(0, index, True)
