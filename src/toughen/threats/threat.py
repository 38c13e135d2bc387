import math
from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.errors import ToughenError, unknown
from toughen.settings import format_number, parse_number
from toughen.threats.norms import NORMS, Norm


def norm_name(spelling: str) -> str:
    """ "linf", "l2" or "l1", from any usual spelling such as "L-inf" or "2"."""
    name = "l" + str(spelling).lower().replace("-", "").replace("_", "").removeprefix("l")
    if name not in NORMS:
        raise unknown("norm", spelling, NORMS)
    return name


@dataclass(frozen=True, init=False)
class Threat:
    """The attacker may move an image by `eps` in `norm`, in pixel units, and must stay in [0, 1]."""

    norm: str
    eps: float

    def __init__(self, norm: str, eps: float | str) -> None:
        norm, radius = norm_name(norm), float(parse_number(eps))
        if not (math.isfinite(radius) and radius >= 0):
            raise ToughenError(f"The radius must be a finite number of 0 or more, not {radius:g}.")
        if norm == "linf" and radius >= 1:
            raise ToughenError(
                f"An l-inf radius of {radius:g} lets an attacker replace the whole image, because pixels "
                f"lie in [0, 1]; did you mean {radius:g}/255?"
            )
        object.__setattr__(self, "norm", norm)
        object.__setattr__(self, "eps", radius)

    def __str__(self) -> str:
        return f"{self.norm} {format_number(self.eps)}"

    @property
    def geometry(self) -> Norm:
        return NORMS[self.norm]

    def scaled(self, factor: float) -> "Threat":
        return Threat(self.norm, self.eps * factor)

    def measure(self, delta: Tensor) -> Tensor:
        """The length of each image's perturbation."""
        return self.geometry.measure(delta)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A random allowed image near each of `x`."""
        return (x + self.eps * self.geometry.noise(x, generator)).clamp_(0, 1)

    def step(self, point: Tensor, gradient: Tensor, size: float) -> Tensor:
        """`point` moved up `gradient` by a step of `size`. It is not projected."""
        return point.add(self.geometry.direction(gradient), alpha=self.geometry.stride(size, self.eps))

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """The allowed image that is nearest to `candidate`: exact, for ball and box together."""
        return self.geometry.project(x, candidate, self.eps)

    def allows(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Whether each candidate is inside the ball and [0, 1], up to rounding. NaN is not."""
        rounding = torch.finfo(candidate.dtype).eps
        delta = candidate - x
        limit = self.eps * (1 + 16 * rounding) + rounding * self.measure(delta.sign())
        pixels = candidate.flatten(1)
        return (self.measure(delta) <= limit) & (pixels.amin(1) >= 0) & (pixels.amax(1) <= 1)
