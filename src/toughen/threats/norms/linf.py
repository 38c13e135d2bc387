"""The l-infinity norm: the largest change of any pixel."""

import math

import torch
from torch import Tensor

from toughen.threats.attack_rules import ApgdRules, AttackRules, CascadeRules, FabRules, SquareRules
from toughen.threats.norms.base import Norm
from toughen.threats.projection_solvers import solve_capped_scale
from toughen.threats.square_samplers import SquareSampler


class Linf(Norm):
    order = math.inf
    dual_order = 1
    usual_radius = 8 / 255
    sentence = "change every pixel by up to {} of its range"
    bounds_each_pixel = True

    def largest_radius(self, values: float) -> float:
        return 1.0

    def measure(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return x.new_empty(x.shape).uniform_(-1, 1, generator=generator)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, candidate: Tensor, radius: float) -> Tensor:
        return candidate.clamp(x - radius, x + radius).clamp_(0, 1)

    def attack_rules(self) -> list[AttackRules]:
        return [
            ApgdRules(random_start=self._apgd_start, update="momentum"),
            SquareRules(sampler=_SquareSampler),
            FabRules(smallest_move=_smallest_move),
            CascadeRules(always_nonlinear=False, square_often_wins=True),
        ]

    def _apgd_start(self, x: Tensor, radius: float, generator: torch.Generator) -> Tensor:
        return (x + radius * self.unit(self.noise(x, generator))).clamp_(0, 1)


def _smallest_move(weight: Tensor, room: Tensor, needed: Tensor) -> Tensor:
    """Move every pixel by the same amount, as far as its room allows."""
    return room.clamp_(max=solve_capped_scale(weight, weight * room, needed))


class _SquareSampler(SquareSampler):
    """Starts from vertical stripes, and sets each channel of one square to plus or minus the radius."""

    def start(self, x: Tensor) -> Tensor:
        count, channels, _, width = x.shape
        return (x + self.eps * self.random_signs(x, count, channels, 1, width)).clamp_(0, 1)

    def propose(self, x: Tensor, points: Tensor, side: int) -> Tensor:
        count, channels, height, width = x.shape
        windows = self.random_windows(x, min(max(side, 1), height, width))
        patches = x[windows].add_(self.random_signs(x, count, channels, 1, 1), alpha=self.eps).clamp_(0, 1)
        return points.index_put(windows, patches)
