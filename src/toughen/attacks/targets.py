"""The choice of wrong classes for attacks that try several in turn."""

from collections.abc import Iterator

import torch
from torch import Tensor

from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import logit_difference
from toughen.utils.mps import widened, widest_float
from toughen.utils.random import generator

_NEAREST_TARGETS = 3
_SHORTLIST = 20  # classes that get a gradient of their own, however many the model has
_RANDOM_DIRECTIONS = 12
_LONG_STEP = 100  # in radii; its projection is the best point of a linear loss, in every norm


def likely_targets(logits: Tensor, y: Tensor, count: int) -> Tensor:
    """Return each image's highest-scoring wrong classes, best first, with shape (n, at most `count`)."""
    wrong_logits = logits.scatter(1, y[:, None], -torch.inf)
    return wrong_logits.topk(min(count, logits.shape[1] - 1)).indices


def likely_and_near_targets(state: AttackState, index: Tensor, logits: Tensor, count: int) -> Tensor:
    """Return each image's `count` likeliest wrong classes, followed by the nearest few of the others.

    A class with a low score is still near if that score is steep. So the others are ranked by their margin over
    what their gradient promises: the radius times its dual norm, less what [0, 1] forbids.

    Args:
        state: The batch under attack.
        index: The positions in `state` of the images.
        logits: Their clean logits.
        count: How many classes are taken for their score alone.
    """
    y = state.y[index]
    ranked = likely_targets(logits, y, logits.shape[1])
    likeliest = ranked[:, :count]
    others = ranked[:, count:]
    margins = logits.gather(1, y[:, None]) - logits
    if others.shape[1] > _SHORTLIST:
        others = _nearest(others, margins, _estimated_slopes(state, index, logits).gather(1, others), _SHORTLIST)
    if others.shape[1] > _NEAREST_TARGETS:
        gains = torch.stack([_linear_gain(state, index, target) for target in others.T], 1)
        others = _nearest(others, margins, gains, _NEAREST_TARGETS)
    return torch.cat([likeliest, others], 1)


def target_batches(state: AttackState, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the positions of the unbroken images and their (true, target) pairs, for `count` targets in turn."""
    logits = state.engine.using(float32=True).logits(state.x)
    yield from _batches(state, likely_targets(logits, state.y, count))


def near_target_batches(state: AttackState, tried: int) -> Iterator[tuple[Tensor, Tensor]]:
    """Do as `target_batches` does, for the nearest classes outside the `tried` likeliest."""
    index = state.standing()
    if len(index) == 0 or state.engine.classes - 1 <= tried:
        return
    logits = state.engine.using(float32=True).logits(state.x[index])
    near = likely_and_near_targets(state, index, logits, tried)[:, tried:]
    yield from _batches(state, near.new_zeros(len(state.x), near.shape[1]).index_copy_(0, index, near))


def _batches(state: AttackState, targets: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """Go through the columns of `targets`. Once few images are left, several share a batch, to fill the device."""
    remaining = targets.T
    while len(remaining) > 0:
        index = state.standing()
        if len(index) == 0:
            return
        together = max(1, state.engine.chunk // len(index))
        columns = remaining[:together, index]
        remaining = remaining[together:]
        index = index.repeat(len(columns))
        yield index, torch.stack([state.y[index], columns.flatten()], 1)


def _nearest(classes: Tensor, margins: Tensor, slopes: Tensor, count: int) -> Tensor:
    """Return the `count` of each row's `classes` that have the least margin for their slope."""
    distances = (margins.gather(1, classes) / slopes.clamp(min=0)).nan_to_num(torch.inf)
    return classes.gather(1, distances.argsort(dim=1, stable=True)[:, :count])


def _estimated_slopes(state: AttackState, index: Tensor, logits: Tensor) -> Tensor:
    """Return how much each class's margin changes along a few random directions.

    That is in proportion to the length of its gradient, and one forward pass measures it for every class.
    """
    engine = state.engine.using(float32=True)
    x = state.x[index]
    y = state.y[index]
    draws = generator(x.device, "targets")
    step = state.threat.eps / float(state.threat.measure(torch.ones_like(x[:1])))
    squares = torch.zeros_like(logits, dtype=widest_float(logits.device))
    for _ in range(_RANDOM_DIRECTIONS):
        signs = torch.empty_like(x).uniform_(-1, 1, generator=draws).sign_()
        change = engine.logits(x.add(signs, alpha=step).clamp_(0, 1)) - logits
        squares += widened(change - change.gather(1, y[:, None])).square()
    return squares.sqrt()


def _linear_gain(state: AttackState, index: Tensor, target: Tensor) -> Tensor:
    """Return how far the threat would let each image's `target` catch up, if the model were linear."""
    threat = state.threat
    x = state.x[index]
    gradient = state.engine.gradient(x, logit_difference, torch.stack([state.y[index], target], 1)).gradient
    best = threat.project(x, threat.step(x, gradient, _LONG_STEP * threat.eps))
    return ((best - x) * gradient).flatten(1).sum(1)
