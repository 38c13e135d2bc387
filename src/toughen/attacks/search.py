"""The state of an attack on one batch, and the only place where an attack's success is decided."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from toughen.attacks.losses import margin
from toughen.engine import Engine, Loss
from toughen.threats import Threat

# Low-precision logits this close to the boundary, as a share of their range, get an exact look too.
_DOUBT = 0.003


def misclassified(scores: Tensor, y: Tensor) -> Tensor:
    return (scores.argmax(1) != y) | scores.isnan().any(1)


@dataclass
class Search:
    """No attack is trusted. It offers candidates, and the user's own module judges them."""

    engine: Engine
    x: Tensor
    y: Tensor  # the true classes, or the wanted ones if `targeted`
    threat: Threat
    generator: torch.Generator
    targeted: bool = False
    stop_early: bool = True  # false when the images are wanted, not just the verdicts
    found: Tensor = field(init=False)  # a confirmed adversarial image, or else the last attempt
    broken: Tensor = field(init=False)

    def __post_init__(self) -> None:
        self.found, self.broken = self.x.clone(), torch.zeros_like(self.y, dtype=torch.bool)

    def standing(self) -> Tensor:
        """The positions of the images that no attack has broken yet."""
        return (~self.broken).nonzero()[:, 0]

    def aimed(self, loss: Loss) -> Loss:
        """`loss`, which rises away from a class, turned round if that class is the goal."""
        return (lambda logits, y: -loss(logits, y)) if self.targeted else loss

    def judge(self, index: Tensor, candidates: Tensor) -> Tensor:
        """Which candidates are inside the ball, inside [0, 1] and misclassified. They are kept."""
        allowed = self.threat.allows(self.x[index], candidates) & ~self.broken[index]
        if not allowed.any():
            return allowed
        fooled = torch.zeros_like(allowed)
        index, candidates = index[allowed], candidates[allowed]
        self.found[index] = candidates
        self.broken[index] = misclassified(self.engine.scores(candidates), self.y[index]) != self.targeted
        return fooled.masked_scatter_(allowed, self.broken[index])

    def offer(self, index: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
        """Judge only the candidates whose search logits look promising."""
        spread = logits.amax(1) - logits.amin(1)
        promising = ~(self.aimed(margin)(logits, self.y[index]) < -_DOUBT * spread)
        if not promising.any():
            return promising
        return promising.masked_scatter(promising, self.judge(index[promising], candidates[promising]))
