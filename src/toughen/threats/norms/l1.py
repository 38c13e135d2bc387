"""The l1 norm: the sum of the changes of all pixels."""

import torch
from torch import Tensor

from toughen.threats.attack_rules import ApgdRules, AttackRules, CascadeRules, FabRules, SquareRules
from toughen.threats.norms.base import Norm
from toughen.threats.pixels import headroom, scale_to_unit_peak
from toughen.threats.projection_solvers import solve_soft_threshold
from toughen.threats.square_samplers import MassMovingSampler


class L1(Norm):
    order = 1
    dual_order = float("inf")
    usual_radius = 12.0
    sentence = "change the pixels by {} in all, with pixels from 0 to 1"

    def largest_radius(self, values: float) -> float:
        return values

    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        exponential = x.new_empty(2, *x.shape).exponential_(generator=generator)
        laplace = exponential[0] - exponential[1]
        return self.with_random_length(laplace, generator)

    def direction(self, gradient: Tensor) -> Tensor:
        # The textbook step moves the one steepest pixel, and stalls once that pixel is saturated.
        # This one follows the whole gradient, and the projection makes it sparse.
        return scale_to_unit_peak(gradient)

    def step_scale(self, radius: float) -> float:
        # The steepest pixel moves by the same share of its range as the step is of the radius.
        return 1 / max(radius, 1)

    def project(self, x: Tensor, candidate: Tensor, radius: float) -> Tensor:
        # Soft thresholding, with each pixel capped by its room (Croce and Hein 2021).
        delta = (candidate - x).flatten(1)
        size = delta.abs()
        room = headroom(x.flatten(1), delta)
        radii = x.new_full((len(x), 1), radius)
        kept = (size - solve_soft_threshold(size, room, radii)).clamp_(min=0).clamp_(max=room)
        total = kept.sum(1, keepdim=True).clamp_(min=max(radius, torch.finfo(x.dtype).tiny))
        kept *= radii / total  # takes up the threshold's rounding error
        return (x + kept.copysign_(delta).view(x.shape)).clamp_(0, 1)

    def attack_rules(self) -> list[AttackRules]:
        return [
            ApgdRules(random_start=self._apgd_start, update="sparse", restarts=5, targets=5, warmup_radii=(3, 2)),
            SquareRules(sampler=_SquareSampler),
            FabRules(smallest_move=_smallest_move),
            CascadeRules(always_nonlinear=True, square_often_wins=False),
        ]

    def _apgd_start(self, x: Tensor, radius: float, generator: torch.Generator) -> Tensor:
        gaussian = x.new_empty(x.shape).normal_(generator=generator)
        return self.project(x, x + gaussian, radius)


def _smallest_move(weight: Tensor, room: Tensor, needed: Tensor) -> Tensor:
    """Use up the room of one pixel after another, in order of weight."""
    pixels = weight.shape[1]
    # A few pixels usually suffice, so only the heaviest are sorted at first.
    for count in (max(1, pixels // 16), pixels):
        heaviest, order = weight.topk(count)
        offered = heaviest * room.gather(1, order)
        missing = needed - (offered.cumsum(1) - offered)
        if (missing[:, -1] <= offered[:, -1]).all():
            break
    sizes = (missing / heaviest.clamp(min=torch.finfo(weight.dtype).tiny)).clamp_(min=0)
    return torch.zeros_like(weight).scatter_(1, order, sizes).clamp_(max=room)


class _SquareSampler(MassMovingSampler):
    order = 1
    falloff = 4

    def mass(self, delta: Tensor) -> Tensor:
        return delta.abs().sum((2, 3), keepdim=True)

    def window_length(self, unused: Tensor, freed: Tensor, channels: int) -> Tensor:
        # This overshoots the ball, and the projection then makes the perturbation sparse.
        return unused + channels * freed

    def apply(self, x: Tensor, delta: Tensor) -> Tensor:
        return L1().project(x, x + delta, self.eps)
