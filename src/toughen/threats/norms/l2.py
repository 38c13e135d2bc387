"""The l2 norm: the Euclidean distance between two images."""

import math

import torch
from torch import Tensor

from toughen.threats.attack_rules import ApgdRules, AttackRules, CascadeRules, FabRules, SquareRules
from toughen.threats.norms.base import Norm
from toughen.threats.pixels import headroom, per_image
from toughen.threats.projection_solvers import solve_capped_scale
from toughen.threats.square_samplers import TINY, MassMovingSampler


class L2(Norm):
    order = 2
    dual_order = 2
    usual_radius = 0.5
    sentence = "move the image by a Euclidean distance of {}, with pixels from 0 to 1"

    def largest_radius(self, values: float) -> float:
        return math.sqrt(values)

    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        gaussian = x.new_empty(x.shape).normal_(generator=generator)
        return self.with_random_length(gaussian, generator)

    def direction(self, gradient: Tensor) -> Tensor:
        return self.unit(gradient)

    def project(self, x: Tensor, candidate: Tensor, radius: float) -> Tensor:
        # The answer is clip(x + t * delta) for the largest t <= 1 that fits the ball.
        # Its squared length is the sum of min(t^2 * delta^2, room^2).
        delta = (candidate - x).flatten(1)
        radii = x.new_full((len(x), 1), radius)
        squared_room = headroom(x.flatten(1), delta).square_()
        squared_scale = solve_capped_scale(delta.square(), squared_room, radii**2)
        already_fits = self.measure(candidate.clamp(0, 1).sub_(x))[:, None] <= radii
        scale = squared_scale.sqrt().clamp(max=1).where(~already_fits, 1)
        return x.addcmul(per_image(scale, x), delta.view(x.shape)).clamp_(0, 1)

    def attack_rules(self) -> list[AttackRules]:
        return [
            ApgdRules(random_start=self._apgd_start, update="momentum"),
            SquareRules(sampler=_SquareSampler),
            FabRules(smallest_move=_smallest_move),
            CascadeRules(always_nonlinear=False, square_often_wins=False),
        ]

    def _apgd_start(self, x: Tensor, radius: float, generator: torch.Generator) -> Tensor:
        gaussian = x.new_empty(x.shape).normal_(generator=generator)
        return (x + radius * self.unit(gaussian)).clamp_(0, 1)


def _smallest_move(weight: Tensor, room: Tensor, needed: Tensor) -> Tensor:
    """Move each pixel in proportion to its weight, as far as its room allows."""
    return room.clamp_(max=weight * solve_capped_scale(weight.square(), weight * room, needed))


class _SquareSampler(MassMovingSampler):
    order = 2
    falloff = 2

    def mass(self, delta: Tensor) -> Tensor:
        lengths: Tensor = torch.linalg.vector_norm(delta, dim=(2, 3), keepdim=True)
        return lengths.square_()

    def window_length(self, unused: Tensor, freed: Tensor, channels: int) -> Tensor:
        return (unused / channels + freed).sqrt()

    def apply(self, x: Tensor, delta: Tensor) -> Tensor:
        length = self.mass(delta).sum(1, keepdim=True).sqrt()
        return x.addcmul(delta, self.eps / (length + TINY)).clamp_(0, 1)
