"""The interface of a kind of threat. Images have shape (n, channels, height, width) and lie in [0, 1]."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor


class ThreatKind(ABC):
    """A way to change an image, up to a size: a norm with its radius, or a rotation with its angle.

    Attributes:
        usual_radius: The default size.
        sentence: What an attacker may do, with `{}` in place of the size.
        size_name: What the size is, for a chart's axis.
        mildest: The size that changes an image least.
        uses_gradients: Whether the search for the worst image follows the model's gradient.
    """

    usual_radius: float
    sentence: str
    size_name: str
    mildest: float = 0.0
    uses_gradients: bool = True

    @abstractmethod
    def objection(self, size: float, shape: Sequence[int] | None) -> str | None:
        """Return why `size` is out of range, in words that follow the threat's name, or None if it is in range.

        Args:
            size: A finite number of 0 or more.
            shape: That of one image, or None if it is not known yet.
        """

    @abstractmethod
    def sample(self, x: Tensor, size: float, generator: torch.Generator) -> Tensor:
        """Return a random allowed image for each clean image of `x`."""

    @abstractmethod
    def project(self, x: Tensor, candidate: Tensor, size: float, /) -> Tensor:
        """Return the allowed image that is nearest to `candidate` in Euclidean distance.

        Args:
            x: The clean images.
            candidate: The points to project, which must not be modified.
            size: The threat's size.
        """

    @abstractmethod
    def allows(self, x: Tensor, candidate: Tensor, size: float) -> Tensor:
        """Return whether each candidate is an allowed change of `x`, up to rounding and apart from [0, 1]."""

    def scaled(self, size: float, factor: float) -> float:
        """Return the size that is `factor` times as harsh."""
        return size * factor

    def direction(self, gradient: Tensor) -> Tensor:
        """Return the direction of a step that follows `gradient` uphill."""
        return gradient.sign()

    def step_scale(self, size: float, /) -> float:
        """Return the multiple of `direction` that makes a step of size 1 in a threat of this size."""
        return 1.0

    def long_step(self, x: Tensor, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        """Return the allowed change of `x` that one step as long as the threat is wide reaches from `point`."""
        return self.project(x, point.add(self.direction(gradient), alpha=size * self.step_scale(size)), size)

    def round_to_eight_bits(self, x: Tensor, candidate: Tensor, size: float) -> Tensor:
        """Return the 8-bit image nearest to `candidate`."""
        return (255 * candidate).round().clamp_(0, 255) / 255
