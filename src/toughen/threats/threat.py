"""A threat model: the set of images that an attacker may put in place of a clean one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.threats.attack_rules import AttackRules
from toughen.threats.norms import NORMS, Norm
from toughen.threats.pixels import per_image
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import format_number, parse_number

# In 8-bit levels. The first rounds towards the clean image, and the last to the nearest level.
_ROUNDING_BIASES = (0.499, 0.4, 0.3, 0.2, 0.1, 0.05, 0.02, 0)


def norm_name(spelling: str) -> str:
    """Return a norm's name in the registry, from any usual spelling such as "L-inf" or "2"."""
    plain = str(spelling).lower().replace("-", "").replace("_", "")
    for name in (str(spelling), plain, f"l{plain}"):
        if name in NORMS:
            return name
    raise unknown("norm", spelling, NORMS)


@dataclass(frozen=True, init=False)
class Threat:
    """The attacker may move an image by `eps` in `norm`, and must stay in [0, 1].

    Args:
        norm: "linf", "l2" or "l1", in any usual spelling.
        eps: The radius in pixel units, as a number or as text such as "8/255".
    """

    norm: str
    eps: float

    def __init__(self, norm: str, eps: float | str) -> None:
        object.__setattr__(self, "norm", norm_name(norm))
        object.__setattr__(self, "eps", float(parse_number(eps)))
        if not (math.isfinite(self.eps) and self.eps >= 0):
            raise ToughenError(f"The radius must be a finite number of 0 or more, not {self.eps:g}.")
        self._require_radius_fits(math.inf)

    def __str__(self) -> str:
        return f"{self.norm} {format_number(self.eps)}"

    @property
    def geometry(self) -> Norm:
        """The norm itself, of which `norm` is the name."""
        return NORMS[self.norm]

    def describe(self) -> str:
        """Return what the attacker may do, in words that complete "An attacker may ..."."""
        return self.geometry.sentence.format(format_number(self.eps))

    def rules[Rules: AttackRules](self, kind: type[Rules]) -> Rules:
        """Return the norm's rules for one attack, such as its `ApgdRules`.

        Raises:
            ToughenError: If the norm states none, so that the attack cannot run.
        """
        for rules in self.geometry.attack_rules():
            if isinstance(rules, kind):
                return rules
        raise ToughenError(
            f"The norm {self.norm} has no rules for {kind.attack_name}; use an attack that needs none, such as "
            f"pgd-100, or add {kind.__name__} to the norm's attack_rules."
        )

    def scaled(self, factor: float) -> Threat:
        """Return the threat with the same norm and `factor` times the radius."""
        return Threat(self.norm, self.eps * factor)

    def require_smaller_than(self, shape: Sequence[int]) -> None:
        """Raise a `ToughenError` if the radius lets any image of `shape` become any other."""
        self._require_radius_fits(math.prod(shape))

    def curve(self, shape: Sequence[int]) -> list[Threat]:
        """Return threats up to twice this radius in eight even steps, without those too large for `shape`."""
        limit = self.geometry.largest_radius(math.prod(shape))
        radii = [self.eps * quarters / 4 for quarters in range(1, 9)]
        return [Threat(self.norm, eps) for eps in radii if eps < limit]

    def measure(self, delta: Tensor) -> Tensor:
        """Return the length of each image's perturbation."""
        return self.geometry.measure(delta)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return a random allowed image near each clean image of `x`."""
        return (x + self.eps * self.geometry.noise(x, generator)).clamp_(0, 1)

    def step(self, point: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """Return `point` moved uphill by one step, without projecting it.

        Args:
            point: The present images.
            gradient: The gradient of the loss at `point`.
            size: The step size in pixel units, for all images or for each.
        """
        direction = self.geometry.direction(gradient)
        scale = self.geometry.step_scale(self.eps)
        if isinstance(size, Tensor):
            return point.addcmul(direction, per_image(size, point), value=scale)
        return point.add(direction, alpha=size * scale)

    def shrink(self, delta: Tensor) -> Tensor:
        """Return the perturbation inside the ball that is nearest to `delta`, whatever the image."""
        # At half scale around mid-grey, [0, 1] holds every change that any image allows.
        grey = torch.full_like(delta, 0.5)
        return 2 * (self.geometry.project(grey, grey + delta / 2, self.eps / 2) - grey)

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return the image nearest to `candidate` that is inside both the ball around `x` and [0, 1]."""
        return self.geometry.project(x, candidate, self.eps)

    def round_to_eight_bits(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return the 8-bit image nearest to `candidate`, rounded further towards `x` if it leaves the ball."""
        outward = (candidate - x).sign()
        levels = 255 * candidate

        def round_inward(bias: float) -> Tensor:
            return (levels - bias * outward).round().clamp_(0, 255) / 255

        rounded = round_inward(_ROUNDING_BIASES[0])
        for bias in _ROUNDING_BIASES[1:]:  # the least bias that fits wins
            attempt = round_inward(bias)
            rounded = attempt.where(per_image(self.allows(x, attempt), x), rounded)
        return rounded

    def allows(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return whether each candidate is inside the ball around `x` and [0, 1], up to rounding. NaN is not."""
        rounding = torch.finfo(candidate.dtype).eps
        delta = candidate - x
        limit = self.eps * (1 + 16 * rounding) + rounding * self.measure(delta.sign())
        pixels = candidate.flatten(1)
        return (self.measure(delta) <= limit) & (pixels.amin(1) >= 0) & (pixels.amax(1) <= 1)

    def _require_radius_fits(self, values: float) -> None:
        if self.eps >= self.geometry.largest_radius(values):
            raise ToughenError(
                f"An {self.norm} radius of {self.eps:g} lets an attacker replace the whole image, because pixels "
                f"lie in [0, 1]; did you mean {self.eps:g}/255?"
            )


def parse_threats(text: str) -> list[Threat]:
    """Return the threats of a list such as "linf:4/255,16/255,l2:0.5". A norm holds until the next is named."""
    threats = []
    norm = ""
    for item in text.split(","):
        named_norm, _, eps = item.strip().rpartition(":")
        norm = named_norm or norm
        if not norm:
            raise ToughenError(f"The threats {text!r} do not start with a norm; write them like linf:4/255,l2:0.5.")
        threats.append(Threat(norm, eps))
    return threats
