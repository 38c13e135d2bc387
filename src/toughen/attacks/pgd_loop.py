"""Projected gradient ascent, written once for every attack and every training adversary."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.engine import Engine, Gradient, Loss
from toughen.threats import Threat, per_image
from toughen.utils.errors import ToughenError
from toughen.utils.settings import format_number

Stop = Callable[[Tensor, Tensor, Gradient], Tensor]
"""Maps the moving images' positions in the batch, their points and the model's answer to a mask of the finished."""


class Ascent(NamedTuple):
    """Each image's last point, and the number of steps that it took."""

    points: Tensor
    steps: Tensor


def step_size(step: float | None, steps: int, threat: Threat) -> float:
    """Return PGD's step size in pixel units.

    Args:
        step: The size that the user gave. If None, it is a quarter of the radius, or more if steps are few.
        steps: The number of steps.
        threat: The ball to search.
    """
    if step is None:
        return threat.eps * min(1, max(0.25, 2.5 / max(steps, 1)))
    if threat.eps > 0 and step > 2 * threat.eps:
        raise ToughenError(
            f"The step {format_number(step)} is longer than the whole ball of radius "
            f"{format_number(threat.eps)}; give it in pixel units, such as 2/255, or leave it out."
        )
    return step


def ascend(
    engine: Engine,
    x: Tensor,
    start: Tensor,
    loss: Loss,
    target: Tensor,
    threat: Threat,
    *,
    steps: int,
    step: float | Tensor,
    stop: Stop | None = None,
    adjust: Callable[[Tensor], Tensor] | None = None,
    custom_gradient: Callable[[Tensor], Tensor] | None = None,
) -> Ascent:
    """Repeat point = project(adjust(point + step * direction(gradient))).

    Args:
        engine: Gives the gradients.
        x: The clean images.
        start: The first points.
        loss: The loss to maximise.
        target: The second argument of `loss`, for each image.
        threat: The ball to search.
        steps: The number of steps.
        step: The step size. It may be one for each image if there is no `stop`.
        stop: Marks the images that take no further step.
        adjust: Changes the points after each step, before they are projected.
        custom_gradient: Maps the points to what is followed in place of their gradient. `stop` is then not called.
    """
    final_points = start.clone()
    steps_taken = torch.zeros(len(x), dtype=torch.long, device=x.device)
    point = start
    rows = torch.arange(len(x), device=x.device)
    moving = torch.ones_like(rows, dtype=torch.bool)
    with engine.pinned():
        for _ in range(steps):
            if custom_gradient is not None:
                gradient = custom_gradient(point)
            else:
                answer = engine.gradient(point, loss, target)
                gradient = answer.gradient
                if stop is not None:
                    moving = moving & ~stop(rows, point, answer)

            # Finished images leave the batch, unless that would change BatchNorm's statistics for the others.
            if stop is not None and not engine.batch_statistics:
                kept = moving.nonzero()[:, 0]  # the one value that the host waits for, to size the batch
                if len(kept) < len(rows):
                    final_points[rows] = point
                    rows = rows[kept]
                    moving = moving[kept]
                    x = x[kept]
                    point = point[kept]
                    target = target[kept]
                    gradient = gradient[kept]
                if len(rows) == 0:
                    break

            moved = threat.step(point, gradient, step)
            if adjust is not None:
                moved = adjust(moved)
            moved = threat.project(x, moved)
            if engine.batch_statistics:
                moved = moved.where(per_image(moving, x), point)
            point = moved
            steps_taken.index_add_(0, rows, moving.long())
    return Ascent(final_points.index_copy_(0, rows, point), steps_taken)
