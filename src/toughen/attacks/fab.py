"""Targeted FAB (Croce and Hein 2020): walk along the decision boundary towards the clean image."""

from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.active_set import ActiveSet
from toughen.attacks.attack_state import AttackState, misclassified
from toughen.attacks.losses import logit_difference
from toughen.attacks.targets import target_batches
from toughen.engine import Engine
from toughen.threats import FabRules, Threat, headroom, per_image

_OVERSHOOT = 1.05  # the paper's eta
_MAX_BIAS = 0.1  # its alpha_max
_BACKWARD_STEP = 0.9  # its beta
_NEAR_MISS = 1.3  # in radii; a boundary that low precision finds this near is searched again in float32


@dataclass
class _Iterates(ActiveSet):
    row: Tensor  # the position in the run's first batch
    x: Tensor
    pairs: Tensor  # the true class and the target
    point: Tensor


def fab_targeted(state: AttackState, *, steps: PositiveInt = 100, targets: PositiveInt | None = None) -> None:
    """Attack by looking for the nearest boundary with each likely wrong class in turn.

    Args:
        state: The batch under attack.
        steps: The steps for each class.
        targets: The number of classes, by default 9.
    """
    for index, pairs in target_batches(state, targets or 9):
        distances = _run_fab(state, state.engine, index, pairs, steps)
        if state.engine.is_low_precision:
            # Every iterate lies within rounding of the boundary, so low precision finds that only roughly.
            near = (distances <= _NEAR_MISS * state.threat.eps) & ~state.broken[index]
            _run_fab(state, state.engine.using(float32=True), index[near], pairs[near], steps)


def _run_fab(state: AttackState, engine: Engine, index: Tensor, pairs: Tensor, steps: int) -> Tensor:
    """Run FAB once on each row, and return the least distance at which it met the boundary."""
    threat = state.threat
    rows = torch.arange(len(index), device=index.device)
    active = _Iterates(index, rows, x=state.x[index], pairs=pairs, point=state.x[index])
    least_distances = state.x.new_full((len(index),), torch.inf)
    for steps_left in reversed(range(steps)):
        if len(active) == 0:
            break
        x = active.x
        point = _step_across_boundary(engine, threat, active)
        crossed = misclassified(engine.logits(point), active.pairs[:, 0])
        kept_share = 1 - (1 - _BACKWARD_STEP) * crossed.to(x.dtype)
        active.point = x.lerp(point, per_image(kept_share, x))

        distances = threat.measure(point - x)
        # In case rounding lets no point cross, the last one counts too, and so does one that has not moved.
        if steps_left > 0:
            distances = distances.where(crossed | (distances == 0), torch.inf)
        least_distances.scatter_reduce_(0, active.row, distances, "amin")
        adversarial = distances <= threat.eps
        if adversarial.any():
            state.judge(active.index[adversarial], point[adversarial])
            active = active.without(state.broken[active.index])
        if steps_left == steps - 1:
            active = active.without(state.cannot_move(active.point - active.x))
    return least_distances


def _step_across_boundary(engine: Engine, threat: Threat, active: _Iterates) -> Tensor:
    """Return points just past the linearised boundary, biased towards the clean images."""
    x = active.x
    point = active.point
    rules = threat.rules(FabRules)
    _, difference, normal = engine.gradient(point, logit_difference, active.pairs)
    difference = difference.to(x.dtype)
    difference_at_x = difference + torch.linalg.vecdot(normal.flatten(1), (x - point).flatten(1))

    move_from_point = _move_to_plane(rules, point, normal, difference)
    move_from_x = _move_to_plane(rules, x, normal, difference_at_x)
    distance_from_point = threat.measure(move_from_point).clamp(min=1e-8)
    distance_from_x = threat.measure(move_from_x).clamp(min=1e-8)
    bias = (distance_from_point / (distance_from_point + distance_from_x)).clamp(max=_MAX_BIAS)

    past_from_point = point.add(move_from_point, alpha=_OVERSHOOT)
    past_from_x = x.add(move_from_x, alpha=_OVERSHOOT)
    return past_from_point.lerp_(past_from_x, per_image(bias, x)).clamp_(0, 1)


def _move_to_plane(rules: FabRules, x: Tensor, normal: Tensor, offset: Tensor) -> Tensor:
    """Return the least move inside [0, 1] with offset + <normal, move> = 0, or the one that comes closest."""
    normal = normal.flatten(1)
    signs = normal.sign().mul_(-offset.sign()[:, None])
    sizes = rules.smallest_move(normal.abs(), headroom(x.flatten(1), signs), offset.abs()[:, None])
    return sizes.mul_(signs).view(x.shape)
