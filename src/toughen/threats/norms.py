"""The geometry of each norm. Images are (n, ...) in [0, 1]; a radius is a float or one value an image."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from toughen.threats.projection_solvers import fill_level, shrink_level

Radius = float | Tensor


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """Shape one value an image so that it broadcasts against `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


def room(x: Tensor, heading: Tensor) -> Tensor:
    """How far each pixel can move along the sign of `heading` before it leaves [0, 1]."""
    return torch.gt(heading, 0, out=torch.empty_like(heading)).sub_(x).abs_()


def _column(radius: Radius, like: Tensor) -> Tensor:
    return radius.reshape(-1, 1) if isinstance(radius, Tensor) else like.new_full((len(like), 1), radius)


class Norm(ABC):
    order: float
    dual_order: float

    def measure(self, delta: Tensor) -> Tensor:
        length: Tensor = torch.linalg.vector_norm(delta.flatten(1), self.order, dim=1)
        return length

    def unit(self, delta: Tensor) -> Tensor:
        """`delta` scaled to length 1. Zero stays zero."""
        tiny = torch.finfo(delta.dtype).tiny
        # Squares of a faint gradient would underflow, so bring its largest entry to 1 first.
        delta = delta / per_image(delta.flatten(1).abs().amax(1).clamp(min=tiny), delta)
        return delta / per_image(self.measure(delta).clamp(min=tiny), delta)

    @abstractmethod
    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A random perturbation inside the unit ball."""

    @abstractmethod
    def direction(self, gradient: Tensor) -> Tensor:
        """Which way to move in order to climb `gradient`."""

    def stride(self, radius: float) -> float:
        """The multiple of `direction` that makes a step of 1."""
        return 1.0

    @abstractmethod
    def project(self, x: Tensor, candidate: Tensor, radius: Radius) -> Tensor:
        """The point nearest to `candidate`, in Euclidean distance, inside the ball around `x` and [0, 1]."""

    def to_plane(self, x: Tensor, normal: Tensor, height: Tensor) -> Tensor:
        """The least move inside [0, 1] with height + <normal, move> = 0, or the one that comes closest."""
        heading = normal.flatten(1).sign().mul_(-height.sign()[:, None])
        sizes = self._spread(normal.flatten(1).abs(), room(x.flatten(1), heading), height.abs()[:, None])
        return sizes.mul_(heading).view(x.shape)

    @abstractmethod
    def _spread(self, weight: Tensor, space: Tensor, needed: Tensor) -> Tensor:
        """The sizes, each within its `space`, of least norm with sum(weight * size) = needed."""

    def _at_random_length(self, delta: Tensor, generator: torch.Generator) -> Tensor:
        length = delta.new_empty(len(delta)).uniform_(generator=generator)
        return self.unit(delta) * per_image(length, delta)


class Linf(Norm):
    order, dual_order = float("inf"), 1

    def measure(self, delta: Tensor) -> Tensor:
        return delta.flatten(1).abs().amax(1)

    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return x.new_empty(x.shape).uniform_(-1, 1, generator=generator)

    def direction(self, gradient: Tensor) -> Tensor:
        return gradient.sign()

    def project(self, x: Tensor, candidate: Tensor, radius: Radius) -> Tensor:
        reach = per_image(radius, x) if isinstance(radius, Tensor) else radius
        return candidate.clamp(x - reach, x + reach).clamp_(0, 1)

    def _spread(self, weight: Tensor, space: Tensor, needed: Tensor) -> Tensor:
        return space.clamp_(max=fill_level(weight, weight * space, needed))


class L2(Norm):
    order, dual_order = 2, 2

    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        return self._at_random_length(x.new_empty(x.shape).normal_(generator=generator), generator)

    def direction(self, gradient: Tensor) -> Tensor:
        return self.unit(gradient)

    def project(self, x: Tensor, candidate: Tensor, radius: Radius) -> Tensor:
        # The answer is clip(x + t * delta) for the largest t <= 1 that fits; its squared length is
        # the sum of min(t^2 * delta^2, room^2).
        delta = (candidate - x).flatten(1)
        level = fill_level(delta.square(), room(x.flatten(1), delta).square_(), _column(radius, x) ** 2)
        fits = self.measure(candidate.clamp(0, 1).sub_(x))[:, None] <= _column(radius, x)
        scale = level.sqrt().clamp(max=1).where(~fits, 1)
        return x.addcmul(per_image(scale, x), delta.view(x.shape)).clamp_(0, 1)

    def _spread(self, weight: Tensor, space: Tensor, needed: Tensor) -> Tensor:
        return space.clamp_(max=weight * fill_level(weight.square(), weight * space, needed))


class L1(Norm):
    order, dual_order = 1, float("inf")

    def noise(self, x: Tensor, generator: torch.Generator) -> Tensor:
        exponential = x.new_empty(2, *x.shape).exponential_(generator=generator)
        return self._at_random_length(exponential[0] - exponential[1], generator)

    def direction(self, gradient: Tensor) -> Tensor:
        # The textbook step moves the one steepest pixel, and stalls once that pixel is saturated.
        # This one follows the whole gradient, and the projection makes it sparse.
        return Linf().unit(gradient)

    def stride(self, radius: float) -> float:
        # The steepest pixel moves by the same share of its range as the step is of the radius.
        return 1 / max(radius, 1)

    def project(self, x: Tensor, candidate: Tensor, radius: Radius) -> Tensor:
        # Soft thresholding, with each pixel capped by its room (Croce and Hein 2021).
        delta = (candidate - x).flatten(1)
        size, cap, budget = delta.abs(), room(x.flatten(1), delta), _column(radius, x)
        kept = (size - shrink_level(size, cap, budget)).clamp_(min=0).clamp_(max=cap)
        total = kept.sum(1, keepdim=True)
        kept *= (budget / total).where(total > budget, 1)  # takes up the threshold's rounding
        return (x + kept.copysign_(delta).view(x.shape)).clamp_(0, 1)

    def _spread(self, weight: Tensor, space: Tensor, needed: Tensor) -> Tensor:
        # Pixels are used up in order of weight. A few usually suffice, so only those are sorted at first.
        for count in (max(1, weight.shape[1] // 16), weight.shape[1]):
            heaviest, order = weight.topk(count)
            offered = heaviest * space.gather(1, order)
            missing = needed - (offered.cumsum(1) - offered)
            if (missing[:, -1] <= offered[:, -1]).all():
                break
        sizes = (missing / heaviest.clamp(min=torch.finfo(weight.dtype).tiny)).clamp_(min=0)
        return torch.zeros_like(weight).scatter_(1, order, sizes).clamp_(max=space)


NORMS: dict[str, Norm] = {"linf": Linf(), "l2": L2(), "l1": L1()}
