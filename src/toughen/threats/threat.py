"""A threat model: the set of images that an attacker may put in place of a clean one."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.threats.attack_rules import AttackRules
from toughen.threats.everyday import EVERYDAY
from toughen.threats.kind import ThreatKind
from toughen.threats.norms import NORMS, Norm
from toughen.threats.pixels import per_image
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import format_number, parse_number


def norm_name(spelling: str) -> str:
    """Return the name of a norm or another kind of threat, from any usual spelling such as "L-inf" or "2"."""
    plain = str(spelling).lower().replace("-", "").replace("_", "")
    for name in (str(spelling), plain, f"l{plain}"):
        if name in NORMS or name in EVERYDAY:
            return name
    raise unknown("norm", spelling, [*NORMS, *EVERYDAY])


@dataclass(frozen=True, init=False)
class Threat:
    """The attacker may change an image in one way, up to the size `eps`, and must stay in [0, 1].

    Args:
        norm: "linf", "l2" or "l1", in any usual spelling. Or a threat that is no norm: "patch", "rotation", "blur",
            "noise", "jpeg" or "brightness".
        eps: A number, or text such as "8/255". It is a norm's radius in pixel units, a patch's share of the area,
            an angle in degrees, a blur's sigma in pixels, a deviation, the lowest JPEG quality, or a shift.
    """

    norm: str
    eps: float

    def __init__(self, norm: str, eps: float | str) -> None:
        object.__setattr__(self, "norm", norm_name(norm))
        object.__setattr__(self, "eps", float(parse_number(eps)))
        if not (math.isfinite(self.eps) and self.eps >= 0):
            size = "radius" if self.is_norm else f"size of {self.norm}"
            raise ToughenError(f"The {size} must be a finite number of 0 or more, not {self.eps:g}.")
        self._require_in_range(None)

    def __str__(self) -> str:
        return f"{self.norm} {format_number(self.eps)}"

    @property
    def kind(self) -> ThreatKind:
        """The norm or other kind of threat, of which `norm` is the name."""
        return NORMS[self.norm] if self.is_norm else EVERYDAY[self.norm]

    @property
    def is_norm(self) -> bool:
        """Whether the threat is a ball in a norm."""
        return self.norm in NORMS

    @property
    def geometry(self) -> Norm:
        """The norm itself, for what works only in a ball."""
        self.require_norm("Measuring a perturbation")
        return NORMS[self.norm]

    @property
    def harshness(self) -> float:
        """Sorts the threats of one kind, so that each allows more than those before it."""
        return abs(self.eps - self.kind.mildest)

    def require_norm(self, what: str, instead: str = "use linf, l2 or l1") -> None:
        """Raise a `ToughenError` unless the threat is a norm. `what` needs one, and `instead` is the way out."""
        if not self.is_norm:
            raise ToughenError(f"{what} needs a norm, but the threat is {self}; {instead}.")

    def describe(self) -> str:
        """Return what the attacker may do, in words that complete "An attacker may ..."."""
        return self.kind.sentence.format(format_number(self.eps))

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
        """Return the threat of the same kind that is `factor` times as harsh."""
        return Threat(self.norm, self.kind.scaled(self.eps, factor))

    def require_smaller_than(self, shape: Sequence[int]) -> None:
        """Raise a `ToughenError` if the threat does not suit images of `shape`, as when it lets any become any."""
        self._require_in_range(shape)

    def curve(self, shape: Sequence[int]) -> list[Threat]:
        """Return threats up to twice as harsh in eight even steps, without those out of range for `shape`."""
        sizes = dict.fromkeys(self.kind.scaled(self.eps, quarters / 4) for quarters in range(1, 9))
        return [Threat(self.norm, size) for size in sizes if self.kind.objection(size, shape) is None]

    def measure(self, delta: Tensor) -> Tensor:
        """Return the length of each image's perturbation."""
        return self.geometry.measure(delta)

    def sample(self, x: Tensor, generator: torch.Generator) -> Tensor:
        """Return a random allowed image near each clean image of `x`."""
        return self.kind.sample(x, self.eps, generator)

    def step(self, point: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """Return `point` moved uphill by one step, without projecting it.

        Args:
            point: The present images.
            gradient: The gradient of the loss at `point`.
            size: The step size in pixel units, for all images or for each.
        """
        direction = self.kind.direction(gradient)
        scale = self.kind.step_scale(self.eps)
        if isinstance(size, Tensor):
            return point.addcmul(direction, per_image(size, point), value=scale)
        return point.add(direction, alpha=size * scale)

    def long_step(self, x: Tensor, point: Tensor, gradient: Tensor) -> Tensor:
        """Return the allowed change of `x` that one step as long as the threat is wide reaches from `point`."""
        return self.kind.long_step(x, point, gradient, self.eps)

    def shrink(self, delta: Tensor) -> Tensor:
        """Return the perturbation inside the ball that is nearest to `delta`, whatever the image."""
        # At half scale around mid-grey, [0, 1] holds every change that any image allows.
        grey = torch.full_like(delta, 0.5)
        return 2 * (self.geometry.project(grey, grey + delta / 2, self.eps / 2) - grey)

    def project(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return the allowed change of `x` that is nearest to `candidate`. It has no gradient."""
        with torch.no_grad():  # the solvers work in place, and a user's attack passes images that require one
            return self.kind.project(x, candidate, self.eps)

    def round_to_eight_bits(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return an 8-bit image near `candidate` that the threat allows, if there is one."""
        return self.kind.round_to_eight_bits(x, candidate, self.eps)

    def allows(self, x: Tensor, candidate: Tensor) -> Tensor:
        """Return whether each candidate is an allowed change of `x` in [0, 1], up to rounding. NaN is not."""
        pixels = candidate.flatten(1)
        return self.kind.allows(x, candidate, self.eps) & (pixels.amin(1) >= 0) & (pixels.amax(1) <= 1)

    def _require_in_range(self, shape: Sequence[int] | None) -> None:
        objection = self.kind.objection(self.eps, shape)
        if objection is not None:
            subject = f"An {self.norm} radius of {self.eps:g}" if self.is_norm else f"The threat {self}"
            raise ToughenError(f"{subject} {objection}")


def parse_threats(text: str) -> list[Threat]:
    """Return the threats of a list such as "linf:4/255,16/255,patch:0.03,blur".

    A kind holds until the next is named. One that is no norm may stand alone, for its default size.
    """
    threats = []
    norm = ""
    for item in text.split(","):
        named_norm, _, eps = item.strip().rpartition(":")
        if not named_norm and eps.lower() in EVERYDAY:
            named_norm = eps.lower()
            eps = str(EVERYDAY[named_norm].usual_radius)
        norm = named_norm or norm
        if not norm:
            raise ToughenError(f"The threats {text!r} do not start with a norm; write them like linf:4/255,l2:0.5.")
        threats.append(Threat(norm, eps))
    return threats
