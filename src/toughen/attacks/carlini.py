"""Carlini and Wagner's (2017) attacks, which look for the smallest perturbation. It counts if it fits the ball."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.active_set import Rows
from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import margin
from toughen.threats import per_image
from toughen.utils.settings import NonNegative, Positive, Settings

Penalty = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From perturbations and the positions of their images to each one's distance term, and its gradient."""


class L2Options(Settings):
    steps: PositiveInt = 1000
    rounds: PositiveInt = 9  # of the search for the constant
    lr: Positive = 0.01
    constant: Positive = 1e-3
    confidence: NonNegative = 0.0  # kappa


class LinfOptions(L2Options):
    rounds: PositiveInt = 50
    lr: Positive = 0.005
    constant: Positive = 1e-5


@dataclass
class _State(Rows):
    x: Tensor
    w: Tensor
    mean: Tensor  # Adam's two moments
    square: Tensor
    at_check: Tensor  # the objective


class _Minimizer:
    """Adam on penalty + constant * max(z_y - max z_k + kappa, 0), over x' = (tanh w + 1) / 2."""

    def __init__(self, search: AttackState, options: L2Options) -> None:
        self.search, self.options = search, options
        self.closest, self.distance = search.x.clone(), search.x.new_full(search.y.shape, torch.inf)
        self.constant = torch.full_like(self.distance, options.constant)

    def round(self, index: Tensor, start: Tensor, penalty: Penalty, good_enough: float = 0) -> Tensor:
        """Returns which of the search's images it got misclassified. One leaves once its objective stalls."""
        search, options = self.search, self.options
        engine, closeness = search.engine.using(float32=True), search.aimed(margin)
        w, succeeded = torch.atanh(0.999999 * (2 * start - 1)), torch.zeros_like(search.broken)
        state = _State(index, search.x[index], w, w * 0, w * 0, w.new_full(index.shape, torch.inf))
        for step in range(1, options.steps + 1):
            squashed = state.w.tanh()
            point, constant = (squashed + 1) / 2, self.constant[state.index]
            _, ahead, gradient = engine.gradient(point, closeness, search.y[state.index])
            distance, distance_gradient = penalty(point - state.x, state.index)
            shortfall, fooled = (options.confidence - ahead).clamp(min=0), ahead > options.confidence
            succeeded[state.index] |= fooled
            self._record(state.index[fooled], point[fooled])

            pull = distance_gradient - per_image(constant * ~fooled, point) * gradient
            pull *= (1 - squashed.square()) / 2
            state.mean.lerp_(pull, 0.1)
            state.square.lerp_(pull.square(), 0.001)
            scale = (state.square / (1 - 0.999**step)).sqrt_().add_(1e-8)
            state.w.addcdiv_(state.mean, scale, value=-options.lr / (1 - 0.9**step))

            objective = distance + constant * shortfall
            finished = search.broken[state.index] | (fooled & (objective < good_enough * constant))
            if step % max(options.steps // 10, 10) == 0:
                finished |= objective > 0.9999 * state.at_check
                state.at_check = objective
            if len(state := state.without(finished)) == 0:
                break
        return succeeded

    def _record(self, index: Tensor, points: Tensor) -> None:
        distance = self.search.threat.measure(points - self.search.x[index])
        closer = distance < self.distance[index]
        self.closest[index[closer]], self.distance[index[closer]] = points[closer], distance[closer]
        if self.search.stop_early:
            self.search.judge(index[closer], points[closer])

    def finish(self) -> None:
        search, index = self.search, self.search.standing()
        search.judge(index, search.threat.project(search.x[index], self.closest[index]))


def carlini_l2(search: AttackState, options: L2Options) -> None:
    """The constant grows tenfold until the attack succeeds, and is then bisected."""
    minimizer = _Minimizer(search, options)
    low, high = torch.zeros_like(minimizer.constant), torch.full_like(minimizer.constant, torch.inf)
    for _ in range(options.rounds):
        if len(index := search.standing()) == 0:
            return
        succeeded = minimizer.round(
            index, search.x[index], lambda delta, _: (delta.square().flatten(1).sum(1), 2 * delta)
        )
        low, high = low.where(succeeded, minimizer.constant), minimizer.constant.where(succeeded, high)
        minimizer.constant = ((low + high) / 2).where(high.isfinite(), 10 * minimizer.constant)
    minimizer.finish()


def carlini_linf(search: AttackState, options: LinfOptions) -> None:
    """Only what exceeds a bound is penalised. Success tightens the bound; failure doubles the constant."""
    minimizer = _Minimizer(search, options)
    bound = torch.ones_like(minimizer.distance)

    def excess(delta: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
        over = (delta.abs() - per_image(bound[index], delta)).clamp_(min=0)
        return over.flatten(1).sum(1), over.sign() * delta.sign()

    for _ in range(options.rounds):
        if len(index := (~search.broken & (minimizer.constant < 20)).nonzero()[:, 0]) == 0:
            break
        minimizer.round(index, minimizer.closest[index], excess, good_enough=1e-4)
        met = minimizer.distance <= bound * 1.05
        bound = (0.9 * torch.minimum(bound, minimizer.distance)).where(met, bound)
        minimizer.constant = minimizer.constant.where(met, 2 * minimizer.constant)
    minimizer.finish()
