"""Annealed PGD: an l-inf attack for models whose gradient is true, but holds only very near its point.

A model that has learnt to threshold its pixels, as on MNIST, shows no gradient for a pixel on the flat side of
its threshold. So each gradient is taken with some pixels mirrored to the other end of their range, and momentum
keeps what those pixels revealed. Ever fewer are mirrored, and at the last step none.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.attacks.active_set import ActiveSet
from toughen.attacks.apgd import BestPoints
from toughen.attacks.attack_state import AttackState
from toughen.attacks.host_waits import copy_marked_rows
from toughen.engine import Engine, Loss
from toughen.threats import per_image

_FIRST_MIRRORED_SHARE = 0.15  # of the pixels
_MOMENTUM = 0.5
_STEP = 0.25  # of a pixel's range
_LEAST_TRAVEL = 5  # in ranges; a short run takes longer steps
_STEPS_BETWEEN_VERDICTS = 10


@dataclass
class _Iterates(ActiveSet):
    row: Tensor  # the position in the run's first batch
    target: Tensor
    low: Tensor  # the least value that each pixel may take
    high: Tensor
    position: Tensor  # of each pixel, from 0 at `low` to 1 at `high`
    velocity: Tensor
    best_loss: Tensor


def run_annealed_pgd(
    state: AttackState, engine: Engine, index: Tensor, loss: Loss, target: Tensor, steps: int
) -> BestPoints:
    """Run annealed PGD once, and return each row's best point. The arguments are those of `run_apgd`."""
    x = state.x[index]
    best = BestPoints(x.clone(), x.new_zeros(len(x), engine.classes))
    active = _Iterates(
        index=index,
        row=torch.arange(len(x), device=x.device),
        target=target,
        low=state.threat.project(x, torch.zeros_like(x)),
        high=state.threat.project(x, torch.ones_like(x)),
        position=torch.empty_like(x).bernoulli_(0.5, generator=state.generator),
        velocity=torch.zeros_like(x),
        best_loss=x.new_full((len(x),), -torch.inf),
    )
    step = max(_STEP, _LEAST_TRAVEL / steps)
    for steps_left in reversed(range(steps)):
        point = _with_mirrored_pixels(active, _FIRST_MIRRORED_SHARE * steps_left / steps, state.generator)
        logits, losses, gradient = engine.gradient(point, loss, active.target)
        improved = ~(losses <= active.best_loss)  # written as a negation so that NaN is judged too
        active.best_loss = losses.where(improved, active.best_loss)
        copy_marked_rows(best.points, active.row, point, improved)
        copy_marked_rows(best.logits, active.row, logits.to(x.dtype), improved)

        size = gradient.flatten(1).abs().sum(1).clamp_(min=torch.finfo(gradient.dtype).tiny)
        active.velocity.mul_(_MOMENTUM).addcdiv_(gradient, per_image(size, gradient))
        active.position.add_(active.velocity.sign(), alpha=step).clamp_(0, 1)
        if steps_left % _STEPS_BETWEEN_VERDICTS == 0:
            active = active.without(state.offer(active.index, best.points[active.row], best.logits[active.row]))
            if len(active) == 0:
                break
    return best


def _with_mirrored_pixels(active: _Iterates, share: float, generator: torch.Generator) -> Tensor:
    """Return the present points, with a random `share` of their pixels mirrored within their range."""
    is_mirrored = torch.empty_like(active.position).uniform_(generator=generator).lt_(share)
    return active.low.lerp(active.high, is_mirrored.sub_(active.position).abs_())
