"""The interface of a norm. Images have shape (n, ...) and lie in [0, 1]."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from toughen.threats.attack_rules import AttackRules
from toughen.threats.pixels import per_image, scale_to_unit_peak


class Norm(ABC):
    """Everything that depends on how a perturbation is measured.

    The abstract methods suffice for training, FGSM, PGD and the transfer attacks. APGD, Square, FAB and the
    cascade refuse a norm that does not list their rules in `attack_rules`.

    Attributes:
        order: The p of the lp norm.
        dual_order: The q with 1/p + 1/q = 1.
        usual_radius: The radius that the literature uses on CIFAR-10.
        sentence: What an attacker may do, with `{}` in place of the radius.
        bounds_each_pixel: Whether each pixel has the whole radius to itself, rather than a share of it.
    """

    order: float
    dual_order: float
    usual_radius: float
    sentence: str
    bounds_each_pixel: bool = False

    @abstractmethod
    def largest_radius(self, values: float) -> float:
        """Return the radius at which any image can become any other. An allowed radius is smaller.

        Args:
            values: The number of values in an image, or infinity if that is not known yet.
        """

    @abstractmethod
    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return a random perturbation inside the unit ball, with the shape of `x`."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """Return the direction of a step that follows `gradient` uphill."""

    @abstractmethod
    def project(self, x: Tensor, candidate: Tensor, radius: float) -> Tensor:
        """Return the point inside the ball and [0, 1] that is nearest to `candidate` in Euclidean distance.

        Args:
            x: The clean images, which are the centres of the balls.
            candidate: The points to project, which must not be modified.
            radius: The radius of each ball.
        """

    def attack_rules(self) -> list[AttackRules]:
        """Return this norm's rules for each attack that needs some."""
        return []

    def step_scale(self, radius: float) -> float:
        """Return the multiple of `direction` that makes a step of size 1 in a ball of `radius`."""
        return 1.0

    def measure(self, delta: Tensor) -> Tensor:
        """Return the length of each image's perturbation."""
        length: Tensor = torch.linalg.vector_norm(delta.flatten(1), self.order, dim=1)
        return length

    def unit(self, delta: Tensor) -> Tensor:
        """Scale each image's perturbation to length 1. Zero stays zero."""
        delta = scale_to_unit_peak(delta)  # or the squares of a faint gradient would underflow
        length = self.measure(delta).clamp(min=torch.finfo(delta.dtype).tiny)
        return delta / per_image(length, delta)

    def with_random_length(self, delta: Tensor, generator: torch.Generator) -> Tensor:
        """Scale each image's perturbation to a length that is uniform between 0 and 1."""
        length = delta.new_empty(len(delta)).uniform_(generator=generator)
        return self.unit(delta) * per_image(length, delta)
