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
"""Gets the positions in the batch, present points and answers of the moving images; marks the finished."""


class Ascent(NamedTuple):
    points: Tensor
    steps: Tensor  # taken by each image


def step_size(step: float | None, steps: int, threat: Threat) -> float:
    """A step in pixel units: as given, or a quarter of the radius and more if steps are few."""
    if step is None:
        return threat.eps * min(1, max(0.25, 2.5 / max(steps, 1)))
    if step > 2 * threat.eps > 0:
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
    steer: Callable[[Tensor], Tensor] | None = None,
) -> Ascent:
    """Repeat x' = project(adjust(x' + step * direction(gradient))). Finished images leave the batch.

    `steer` gives what to follow in place of the gradient; no image stops then, nor with a `step` for each image.
    """
    points, taken = start.clone(), torch.zeros(len(x), dtype=torch.long, device=x.device)
    rows, point = torch.arange(len(x), device=x.device), start
    going = torch.ones_like(rows, dtype=torch.bool)
    with engine.pinned():
        for _ in range(steps):
            if steer is not None:
                gradient = steer(point)
            else:
                gradient = (answer := engine.gradient(point, loss, target)).gradient
                going = going if stop is None else going & ~stop(rows, point, answer)
            if stop is not None and not engine.batch_statistics:
                kept = going.nonzero()[:, 0]  # the one value that the host waits for, to size the batch
                if len(kept) < len(rows):
                    points[rows] = point
                    rows, going, x, point, target, gradient = (
                        tensor[kept] for tensor in (rows, going, x, point, target, gradient)
                    )
                if len(rows) == 0:
                    break
            moved = threat.step(point, gradient, step)
            moved = threat.project(x, adjust(moved) if adjust else moved)
            point = moved.where(per_image(going, x), point) if engine.batch_statistics else moved
            taken.index_add_(0, rows, going.long())
    return Ascent(points.index_copy_(0, rows, point), taken)
