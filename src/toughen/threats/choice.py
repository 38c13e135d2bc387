"""Which threat: the one rule for a norm and a radius that come from several places."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from toughen.threats.everyday import EVERYDAY
from toughen.threats.threat import Threat, norm_name
from toughen.utils.errors import ToughenError
from toughen.utils.settings import format_number, parse_number

DEFAULT_NORM = "linf"


@dataclass(frozen=True)
class ThreatChoice:
    """The part of a threat that a user has chosen. None leaves that part to the model or to a preset."""

    norm: str | None = None
    eps: float | None = None

    @classmethod
    def parse(cls, norm: object = None, eps: object = None) -> ThreatChoice:
        """Read a norm in any usual spelling, and a radius such as 0.3 or "8/255"."""
        radius = parse_number(eps)
        try:
            radius = None if radius is None else float(radius)
        except TypeError, ValueError:
            raise ToughenError(f"The radius {eps!r} is not a number; write it like 0.3 or 8/255.") from None
        return cls(None if norm is None else norm_name(str(norm)), radius)

    @classmethod
    def from_arguments(cls, threat: object = None, norm: object = None, eps: object = None) -> ThreatChoice:
        """Combine the `threat`, `norm` and `eps` of a public function. The last two change the first."""
        if threat is None:
            return cls.parse(norm, eps)
        if not isinstance(threat, Threat):
            raise ToughenError(f"The threat is {threat!r}; write it like toughen.Threat('linf', 8 / 255).")
        return cls.combine([cls(threat.norm, threat.eps), cls.parse(norm, eps)])

    @classmethod
    def combine(cls, layers: Iterable[ThreatChoice]) -> ThreatChoice:
        """Let later layers override earlier ones. A radius never passes to another norm: that is refused."""
        norm = None
        eps = None
        norm_of_eps = DEFAULT_NORM
        for layer in layers:
            norm = layer.norm or norm
            if layer.eps is not None:
                eps = layer.eps
                norm_of_eps = norm or DEFAULT_NORM
        if eps is not None and norm is not None and norm != norm_of_eps:
            raise ToughenError(
                f"The radius {format_number(eps)} was set for {norm_of_eps}; give an eps together with {norm}."
            )
        return cls(norm, eps)

    def require_one_norm(self, trained: Iterable[Threat], what: str) -> None:
        """Refuse a radius without a norm for several models whose own norms differ. `what` names those."""
        if self.eps is not None and self.norm is None and len({threat.norm for threat in trained}) > 1:
            raise ToughenError(f"{what} differ in norm, so a radius needs its own; add norm.")

    def resolve(self, trained: Threat | None, default_radius: Callable[[str], float]) -> Threat:
        """Return the whole threat.

        Args:
            trained: The threat that the model was trained for, if that is known. It fills in what was not chosen.
            default_radius: Gives a norm's radius. It is asked only if nothing else has a radius for that norm.
        """
        norm = self.norm or (trained.norm if trained else DEFAULT_NORM)
        if self.eps is not None:
            return Threat(norm, self.eps)
        if trained and trained.norm == norm:
            return trained
        if norm in EVERYDAY:
            return Threat(norm, EVERYDAY[norm].usual_radius)
        return Threat(norm, default_radius(norm))
