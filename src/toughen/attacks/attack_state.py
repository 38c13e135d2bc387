"""The state of an attack on one batch, and the only place where an attack's success is decided."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from toughen.attacks.losses import margin
from toughen.engine import Engine, Gradient, Loss
from toughen.threats import Threat

# Low-precision logits this close to the boundary, as a share of their range, get an exact look too.
_DOUBT = 0.003


def misclassified(scores: Tensor, y: Tensor) -> Tensor:
    return (scores.argmax(1) != y) | scores.isnan().any(1)


@dataclass
class AttackState:
    """No attack is trusted. It offers candidates, and the user's own module judges them."""

    engine: Engine
    x: Tensor
    y: Tensor  # the true classes, or the wanted ones if `targeted`
    threat: Threat
    generator: torch.Generator
    targeted: bool = False
    stop_early: bool = True  # false when the images are wanted, not just the verdicts
    eight_bit: bool = False  # candidates count only as a PNG would hold them
    stage: str = ""  # gets the credit for what breaks next
    found: Tensor = field(init=False)  # a confirmed adversarial image, or else the closest attempt
    broken: Tensor = field(init=False)
    credits: dict[int, str] = field(init=False, default_factory=dict)
    warnings: list[str] = field(init=False, default_factory=list)

    def __post_init__(self) -> None:
        self.found, self.broken = self.x.clone(), torch.zeros_like(self.y, dtype=torch.bool)
        self._closest = torch.full_like(self.y, -torch.inf, dtype=torch.float64)

    def standing(self) -> Tensor:
        """The positions of the images that no attack has broken yet."""
        return (~self.broken).nonzero()[:, 0]

    def aimed(self, loss: Loss) -> Loss:
        """`loss`, which rises away from a class, turned round if that class is the goal."""
        return (lambda logits, y: -loss(logits, y)) if self.targeted else loss

    def judge(self, index: Tensor, candidates: Tensor) -> Tensor:
        """Keep the candidates that are inside the ball, inside [0, 1] and misclassified.

        An image may occur in `index` several times. Returns whether each one's image is now broken.
        """
        if self.eight_bit:
            candidates = self.threat.round_to_eight_bits(self.x[index], candidates)
        eligible = self.threat.allows(self.x[index], candidates) & ~self.broken[index]
        if eligible.any():
            self._keep(index[eligible], candidates[eligible])
        return self.broken[index]

    def offer(self, index: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
        """Judge only the candidates whose search logits look promising. Those that fail stay in the search."""
        spread = logits.amax(1) - logits.amin(1)
        promising = ~(self.aimed(margin)(logits, self.y[index]) <= -_DOUBT * spread)
        if promising.any():
            self.judge(index[promising], candidates[promising])
        return self.broken[index]

    def offer_rows(self, index: Tensor, rows: Tensor, candidates: Tensor, answer: Gradient) -> Tensor:
        """With `index` bound, this is the `Stop` of an ascent on those images."""
        return self.offer(index[rows], candidates, answer.logits)

    def conclude(self, ask: Callable[[Tensor], Tensor]) -> None:
        """A random model answers each image's best attempt once more, through `ask`, as it would in use."""
        if self.engine.draws > 1 and len(index := self.standing()):
            self._break(index[self._fooled(ask(self.found)[index], index)])

    def has_gradient(self) -> bool:
        return bool(self.engine.gradient(self.x[:8], margin, self.y[:8]).gradient.any())

    def _fooled(self, scores: Tensor, index: Tensor) -> Tensor:
        return misclassified(scores, self.y[index]) != self.targeted

    def _keep(self, index: Tensor, candidates: Tensor) -> None:
        # A lucky draw of a random model proves nothing, so there it must be fooled every time.
        answers = [self.engine.scores(candidates) for _ in range(self.engine.draws)]
        fooled = torch.stack([self._fooled(scores, index) for scores in answers]).all(0)
        closeness = self.aimed(margin)(torch.stack(answers).double().mean(0), self.y[index])
        closeness = closeness.nan_to_num().where(~fooled, torch.inf)
        self._closest.scatter_reduce_(0, index, closeness, "amax")
        best = (closeness == self._closest[index]).nonzero()[:, 0]
        # Of an image's equally good candidates only one may be written, or their pixels could mix.
        chosen = torch.full_like(self.y, -1).scatter_reduce_(0, index[best], best, "amax")
        self.found[chosen >= 0] = candidates[chosen[chosen >= 0]]
        self._break(index[fooled])

    def _break(self, index: Tensor) -> None:
        self.broken[index] = True
        self.credits |= dict.fromkeys(index.tolist(), self.stage)
