"""Carlini and Wagner's (2017) attacks, which look for the smallest perturbation. It counts if it fits the ball."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.active_set import ActiveSet
from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import margin
from toughen.threats import per_image
from toughen.utils.settings import NonNegative, Positive

type Penalty = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Maps perturbations and the positions of their images to each one's distance term, and its gradient."""

_LARGEST_LINF_CONSTANT = 20


def carlini_l2(
    state: AttackState,
    *,
    steps: PositiveInt = 1000,
    rounds: PositiveInt = 9,
    lr: Positive = 0.01,
    constant: Positive = 1e-3,
    confidence: NonNegative = 0.0,
) -> None:
    """Attack by minimising the l2 distance. The constant grows tenfold until that succeeds, and is then bisected.

    Args:
        state: The batch under attack.
        steps: The most steps of Adam in each round.
        rounds: The number of values of the constant to try.
        lr: Adam's learning rate.
        constant: The first weight of the misclassification term, the paper's c.
        confidence: The margin by which a wrong class must win, the paper's kappa.
    """
    minimizer = _Minimizer(state, steps, lr, constant, confidence)
    low = torch.zeros_like(minimizer.constant)
    high = torch.full_like(minimizer.constant, torch.inf)
    for _ in range(rounds):
        index = state.standing()
        if len(index) == 0:
            return
        succeeded = minimizer.run_round(index, state.x[index], _squared_length)
        low = low.where(succeeded, minimizer.constant)
        high = minimizer.constant.where(succeeded, high)
        minimizer.constant = ((low + high) / 2).where(high.isfinite(), 10 * minimizer.constant)
    minimizer.judge_closest()


def _squared_length(delta: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    return delta.square().flatten(1).sum(1), 2 * delta


def carlini_linf(
    state: AttackState,
    *,
    steps: PositiveInt = 1000,
    rounds: PositiveInt = 50,
    lr: Positive = 0.005,
    constant: Positive = 1e-5,
    confidence: NonNegative = 0.0,
) -> None:
    """Attack by penalising each change beyond a bound. Success tightens the bound; failure doubles the constant.

    Args:
        state: The batch under attack.
        steps: The most steps of Adam in each round.
        rounds: The most changes of the bound or the constant.
        lr: Adam's learning rate.
        constant: The first weight of the misclassification term, the paper's c.
        confidence: The margin by which a wrong class must win, the paper's kappa.
    """
    minimizer = _Minimizer(state, steps, lr, constant, confidence)
    bound = torch.ones_like(minimizer.distance)

    def excess_over_bound(delta: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        excess = (delta.abs() - per_image(bound[index], delta)).clamp_(min=0)
        return excess.flatten(1).sum(1), excess.sign() * delta.sign()

    for _ in range(rounds):
        index = (~state.broken & (minimizer.constant < _LARGEST_LINF_CONSTANT)).nonzero()[:, 0]
        if len(index) == 0:
            break
        minimizer.run_round(index, minimizer.closest[index], excess_over_bound, good_enough=1e-4)
        within_bound = minimizer.distance <= bound * 1.05
        bound = (0.9 * torch.minimum(bound, minimizer.distance)).where(within_bound, bound)
        minimizer.constant = minimizer.constant.where(within_bound, 2 * minimizer.constant)
    minimizer.judge_closest()


@dataclass
class _Iterates(ActiveSet):
    x: Tensor
    w: Tensor  # the point is (tanh w + 1) / 2
    first_moment: Tensor
    second_moment: Tensor
    checkpoint_objective: Tensor

    def adam_step(self, gradient: Tensor, step: int, lr: float) -> None:
        """Move `w` by one step of Adam. torch's optimiser cannot drop finished rows from its state."""
        self.first_moment.lerp_(gradient, 0.1)
        self.second_moment.lerp_(gradient.square(), 0.001)
        scale = (self.second_moment / (1 - 0.999**step)).sqrt_().add_(1e-8)
        self.w.addcdiv_(self.first_moment, scale, value=-lr / (1 - 0.9**step))


class _Minimizer:
    """Minimises penalty + constant * max(confidence - margin, 0), and remembers each image's closest success."""

    def __init__(self, state: AttackState, steps: int, lr: float, constant: float, confidence: float) -> None:
        self.state = state
        self.steps = steps
        self.lr = lr
        self.confidence = confidence
        self.closest = state.x.clone()
        self.distance = state.x.new_full(state.y.shape, torch.inf)
        self.constant = torch.full_like(self.distance, constant)

    def run_round(self, index: Tensor, start: Tensor, penalty: Penalty, good_enough: float = 0) -> Tensor:
        """Run Adam until each objective stalls, and return a mask of the state's images that were misclassified.

        Args:
            index: The positions in the state of the images to attack.
            start: Their starting points.
            penalty: The distance term.
            good_enough: A misclassified image also stops once its objective is below this times its constant.
        """
        state = self.state
        engine = state.engine.using(float32=True)
        loss = state.aimed(margin)
        succeeded = torch.zeros_like(state.broken)
        check_every = max(self.steps // 10, 10)
        w = torch.atanh(0.999999 * (2 * start - 1))
        active = _Iterates(
            index,
            x=state.x[index],
            w=w,
            first_moment=torch.zeros_like(w),
            second_moment=torch.zeros_like(w),
            checkpoint_objective=w.new_full(index.shape, torch.inf),
        )
        for step in range(1, self.steps + 1):
            tanh_w = active.w.tanh()
            point = (tanh_w + 1) / 2
            constant = self.constant[active.index]
            _, margins, margin_gradient = engine.gradient(point, loss, state.y[active.index])
            distance, distance_gradient = penalty(point - active.x, active.index)
            fooled = margins > self.confidence
            succeeded[active.index] |= fooled
            self._record_successes(active.index[fooled], point[fooled])

            gradient = distance_gradient - per_image(constant * ~fooled, point) * margin_gradient
            gradient *= (1 - tanh_w.square()) / 2
            active.adam_step(gradient, step, self.lr)

            objective = distance + constant * (self.confidence - margins).clamp(min=0)
            finished = state.broken[active.index] | (fooled & (objective < good_enough * constant))
            if step % check_every == 0:
                finished |= objective > 0.9999 * active.checkpoint_objective
                active.checkpoint_objective = objective
            active = active.without(finished)
            if len(active) == 0:
                break
        return succeeded

    def judge_closest(self) -> None:
        """Have each unbroken image's closest success judged, after projecting it into the threat."""
        state = self.state
        index = state.standing()
        state.judge(index, state.threat.project(state.x[index], self.closest[index]))

    def _record_successes(self, index: Tensor, points: Tensor) -> None:
        distance = self.state.threat.measure(points - self.state.x[index])
        closer = distance < self.distance[index]
        self.closest[index[closer]] = points[closer]
        self.distance[index[closer]] = distance[closer]
        if self.state.stop_early:
            self.state.judge(index[closer], points[closer])
