"""Targeted FAB (Croce and Hein 2020): walk along the decision boundary towards the clean image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.attacks.active_set import Rows
from toughen.attacks.apgd import TargetedOptions, target_rounds
from toughen.attacks.attack_state import AttackState, misclassified
from toughen.attacks.losses import lead
from toughen.threats import per_image

_OVERSHOOT, _MOST_BIAS, _PULL_BACK = 1.05, 0.1, 0.9


@dataclass
class _State(Rows):
    x: Tensor
    pairs: Tensor
    point: Tensor


def fab_targeted(search: AttackState, options: TargetedOptions) -> None:
    # Every iterate lies within rounding of the boundary, so low precision would decide its side at random.
    engine, geometry = search.engine.using(float32=True), search.threat.geometry
    for index, pairs in target_rounds(search, options.targets or 9):
        state = _State(index, search.x[index], pairs, search.x[index])
        for _ in range(options.steps):
            if len(state) == 0:
                break
            x, point = state.x, state.point
            _, height, normal = engine.gradient(point, lead, state.pairs)
            height = height.to(x.dtype)
            height_at_x = height + torch.linalg.vecdot(normal.flatten(1), (x - point).flatten(1))
            from_point, from_x = geometry.to_plane(point, normal, height), geometry.to_plane(x, normal, height_at_x)
            near, far = (geometry.measure(move).clamp(min=1e-8) for move in (from_point, from_x))
            bias = per_image((near / (near + far)).clamp(max=_MOST_BIAS), x)
            point = (
                point.add(from_point, alpha=_OVERSHOOT).lerp_(x.add(from_x, alpha=_OVERSHOOT), bias).clamp_(0, 1)
            )
            crossed = misclassified(engine.logits(point), state.pairs[:, 0])
            state.point = x.lerp(point, per_image(1 - (1 - _PULL_BACK) * crossed.to(x.dtype), x))
            if (inside := crossed & (geometry.measure(point - x) <= search.threat.eps)).any():
                search.judge(state.index[inside], point[inside])
                state = state.without(search.broken[state.index])
