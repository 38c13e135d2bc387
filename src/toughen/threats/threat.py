import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.threats.norms import NORMS, Norm, per_image
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import format_number, parse_number

PHOTO_RADII = {"linf": 8 / 255, "l2": 0.5, "l1": 12.0}  # those that the literature uses on CIFAR-10


def norm_name(spelling: str) -> str:
    """ "linf", "l2" or "l1", from any usual spelling such as "L-inf" or "2"."""
    name = "l" + str(spelling).lower().replace("-", "").replace("_", "").removeprefix("l")
    if name not in NORMS:
        raise unknown("norm", spelling, NORMS)
    return name


def _diameter(norm: str, shape: Sequence[int]) -> float:
    return math.pow(math.prod(shape), 1 / NORMS[norm].order)


def _too_large(norm: str, radius: float) -> ToughenError:
    return ToughenError(
        f"An {norm} radius of {radius:g} lets an attacker replace the whole image, because pixels "
        f"lie in [0, 1]; did you mean {radius:g}/255?"
    )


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
            raise _too_large(norm, radius)
        object.__setattr__(self, "norm", norm)
        object.__setattr__(self, "eps", radius)

    def __str__(self) -> str:
        return f"{self.norm} {format_number(self.eps)}"

    @property
    def geometry(self) -> Norm:
        return NORMS[self.norm]

    def scaled(self, factor: float) -> Threat:
        return Threat(self.norm, self.eps * factor)

    def require_smaller_than(self, shape: Sequence[int]) -> None:
        if self.eps >= _diameter(self.norm, shape):
            raise _too_large(self.norm, self.eps)

    def curve(self, shape: Sequence[int]) -> list[Threat]:
        """Up to twice this radius, in eight even steps."""
        radii = [self.eps * quarters / 4 for quarters in range(1, 9)]
        return [Threat(self.norm, eps) for eps in radii if eps < _diameter(self.norm, shape)]

    def measure(self, delta: Tensor) -> Tensor:
        """The length of each image's perturbation."""
        return self.geometry.measure(delta)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """A random allowed image near each of `x`."""
        return (x + self.eps * self.geometry.noise(x, generator)).clamp_(0, 1)

    def step(self, point: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """`point` moved up `gradient` by a step of `size`. It is not projected."""
        direction, stride = self.geometry.direction(gradient), self.geometry.stride(self.eps)
        if isinstance(size, Tensor):
            return point.addcmul(direction, per_image(size, point), value=stride)
        return point.add(direction, alpha=size * stride)

    def shrink(self, delta: Tensor) -> Tensor:
        """The nearest perturbation inside the ball, whatever the image."""
        # At half scale around mid-grey, [0, 1] holds every change that any image allows.
        grey = torch.full_like(delta, 0.5)
        return 2 * (self.geometry.project(grey, grey + delta / 2, self.eps / 2) - grey)

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """The allowed image that is nearest to `candidate`: exact, for ball and box together."""
        return self.geometry.project(x, candidate, self.eps)

    def round_to_eight_bits(self, x: Tensor, candidate: Tensor) -> Tensor:
        """The nearest 8-bit image, or where that leaves the ball, one rounded further towards `x`."""
        outward, levels = (candidate - x).sign(), 255 * candidate
        rounded = candidate
        for bias in (0.499, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0):  # the least that fits wins
            attempt = (levels - bias * outward).round().clamp_(0, 255) / 255
            rounded = (
                attempt if rounded is candidate else attempt.where(per_image(self.allows(x, attempt), x), rounded)
            )
        return rounded

    def allows(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Whether each candidate is inside the ball and [0, 1], up to rounding. NaN is not."""
        rounding = torch.finfo(candidate.dtype).eps
        delta = candidate - x
        limit = self.eps * (1 + 16 * rounding) + rounding * self.measure(delta.sign())
        pixels = candidate.flatten(1)
        return (self.measure(delta) <= limit) & (pixels.amin(1) >= 0) & (pixels.amax(1) <= 1)


def parse_threats(text: str) -> list[Threat]:
    """From a list such as "linf:4/255,16/255,l2:0.5". A norm holds until the next one is named."""
    threats, norm = [], ""
    for item in text.split(","):
        named, _, eps = item.strip().rpartition(":")
        if not (norm := named or norm):
            raise ToughenError(f"The threats {text!r} do not start with a norm; write them like linf:4/255,l2:0.5.")
        threats.append(Threat(norm, eps))
    return threats
