"""The interface of a norm. Images have shape (n, ...) and lie in [0, 1]."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from toughen.threats.attack_rules import AttackRules
from toughen.threats.kind import ThreatKind
from toughen.threats.pixels import per_image, scale_to_unit_peak

# In 8-bit levels. The first rounds towards the clean image, and the last to the nearest level.
_ROUNDING_BIASES = (0.499, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0)


class Norm(ThreatKind):
    """Everything that depends on how a perturbation is measured.

    The abstract methods suffice for training, FGSM, PGD and the transfer attacks. APGD, Square, FAB and the
    cascade refuse a norm that does not list their rules in `attack_rules`.

    Attributes:
        order: The p of the lp norm.
        dual_order: The q with 1/p + 1/q = 1.
        usual_radius: The radius that the literature uses on CIFAR-10.
        bounds_each_pixel: Whether each pixel has the whole radius to itself, rather than a share of it.
    """

    order: float
    dual_order: float
    size_name = "radius"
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

    def attack_rules(self) -> list[AttackRules]:
        """Return this norm's rules for each attack that needs some."""
        return []

    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        if size < self.largest_radius(math.inf if shape is None else math.prod(shape)):
            return None
        return f"lets an attacker replace the whole image, because pixels lie in [0, 1]; did you mean {size:g}/255?"

    def sample(self, x: Tensor, size: float, generator: torch.Generator) -> Tensor:
        return (x + size * self.noise(x, generator)).clamp_(0, 1)

    def allows(self, x: Tensor, candidate: Tensor, size: float) -> Tensor:
        rounding = torch.finfo(candidate.dtype).eps
        delta = candidate - x
        return self.measure(delta) <= size * (1 + 16 * rounding) + rounding * self.measure(delta.sign())

    def round_to_eight_bits(self, x: Tensor, candidate: Tensor, size: float) -> Tensor:
        """Return the 8-bit image nearest to `candidate`, rounded further towards `x` if it leaves the ball."""
        outward = (candidate - x).sign()
        levels = 255 * candidate

        def round_inward(bias: float) -> Tensor:
            return (levels - bias * outward).round().clamp_(0, 255) / 255

        rounded = round_inward(_ROUNDING_BIASES[0])
        for bias in _ROUNDING_BIASES[1:]:  # the least bias that fits wins
            attempt = round_inward(bias)
            rounded = attempt.where(per_image(self.allows(x, attempt, size), x), rounded)
        return rounded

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
