"""Threats with so few forms of an image that all of them can be tried."""

import math
from abc import abstractmethod
from collections.abc import Sequence

import torch
from torch import Tensor

from toughen.threats.kind import ThreatKind
from toughen.threats.pixels import per_image

_HALF_A_LEVEL = 0.5 / 255


class Grid[Setting](ThreatKind):
    """A transform, and a grid of its settings up to the threat's size. The clean image is allowed too."""

    uses_gradients = False

    @abstractmethod
    def settings(self, size: float) -> Sequence[Setting]:
        """Return the grid, with the harshest settings first, as they break most images."""

    @abstractmethod
    def transform(self, x: Tensor, setting: Setting) -> Tensor:
        """Return the images at one setting, in [0, 1]. Each depends only on its own clean image."""

    def sample(self, x: Tensor, size: float, generator: torch.Generator) -> Tensor:
        settings = self.settings(size)
        sampled = x.clone()
        if not settings:
            return sampled
        choices = torch.randint(len(settings), (len(x),), generator=generator, device=x.device)
        for choice in set(choices.tolist()):
            rows = (choices == choice).nonzero()[:, 0]
            sampled[rows] = self.transform(x[rows], settings[choice])
        return sampled

    def project(self, x: Tensor, candidate: Tensor, size: float, /) -> Tensor:
        nearest = x.clone()
        for setting in self.settings(size):
            form = self.transform(x, setting)
            is_nearer = _distance(form, candidate) < _distance(nearest, candidate)
            nearest = form.where(per_image(is_nearer, x), nearest)
        return nearest

    def allows(self, x: Tensor, candidate: Tensor, size: float) -> Tensor:
        allowed = matches(candidate, x)
        for setting in self.settings(size):
            rows = (~allowed).nonzero()[:, 0]
            if len(rows) == 0:
                break
            allowed[rows] = matches(candidate[rows], self.transform(x[rows], setting))
        return allowed


def multiples(step: float, size: float) -> list[float]:
    """Return `size`, and then each smaller positive multiple of `step`, downwards."""
    if size == 0:
        return []
    count = math.ceil(size / step - 1e-9) - 1
    return [size, *(number * step for number in range(count, 0, -1))]


def matches(candidate: Tensor, expected: Tensor) -> Tensor:
    """Return whether each candidate is the expected image, as it is or as an 8-bit file would hold it."""
    rounding = 16 * torch.finfo(torch.float32).eps
    is_eight_bit = _largest_difference(candidate, (255 * candidate).round() / 255) <= rounding
    return _largest_difference(candidate, expected) <= rounding + _HALF_A_LEVEL * is_eight_bit


def _largest_difference(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).flatten(1).abs().amax(1)


def _distance(first: Tensor, second: Tensor) -> Tensor:
    return (first - second).flatten(1).square().sum(1)
