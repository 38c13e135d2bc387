"""The state of an attack on one batch, and the only place where an attack's success is decided."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from toughen.attacks.losses import margin
from toughen.engine import Engine, Gradient, Loss
from toughen.threats import Threat, per_image
from toughen.utils.mps import widened, widest_float

# A search's logits that are this close to the boundary, as a share of their range, are also checked exactly.
_LOW_PRECISION_TOLERANCE = 0.003
_FLOAT32_TOLERANCE = 0.0001
_GRADIENT_PROBE_IMAGES = 8

RANDOM_DRAWS = 20  # the passes that an attack averages on a random model (EOT), unless `eot` says otherwise


def misclassified(scores: Tensor, y: Tensor) -> Tensor:
    """Return whether each row of `scores` predicts a class other than `y`. A row with NaN does."""
    return (scores.argmax(1) != y) | scores.isnan().any(1)


@dataclass
class AttackState:
    """A batch under attack. No attack is trusted: it offers candidates, and the user's own module judges them.

    Attributes:
        engine: Gives the model's logits and gradients.
        x: The clean images.
        y: The true classes, or the wanted ones if `targeted`.
        threat: What the attacker may do.
        generator: The source of all of the attack's randomness.
        targeted: Whether success means reaching `y`, rather than leaving it.
        stop_early: Whether to leave an image once it is broken. It is false when the images themselves are wanted.
        eight_bit: Whether candidates count only as a PNG file would hold them.
        stage: The name that is credited with the images that break next.
        found: For each image, a confirmed adversarial example, or else the closest attempt.
        broken: Whether each image has a confirmed adversarial example.
        credits: The stage that broke each broken image, by the image's position.
        gradients_misled: Whether a search without gradients got further than those with them, on some image.
        outside_threat: How many of the images that a user's own attack returned the threat does not allow.
    """

    engine: Engine
    x: Tensor
    y: Tensor
    threat: Threat
    generator: torch.Generator
    targeted: bool = False
    stop_early: bool = True
    eight_bit: bool = False
    stage: str = ""
    found: Tensor = field(init=False)
    broken: Tensor = field(init=False)
    credits: dict[int, str] = field(init=False, default_factory=dict)
    gradients_misled: bool = field(init=False, default=False)
    outside_threat: int = field(init=False, default=0)

    def __post_init__(self) -> None:
        self.engine = self.engine.using(check_gradients=True)
        self._verdict_draws = self.engine.draws  # an attack's `eot` changes its search, and never the verdict
        self.found = self.x.clone()
        self.broken = torch.zeros_like(self.y, dtype=torch.bool)
        self._best_margin = torch.full_like(self.y, -torch.inf, dtype=widest_float(self.y.device))

    @property
    def is_random(self) -> bool:
        """Whether the model's answers vary from pass to pass."""
        return self._verdict_draws > 1

    def standing(self) -> Tensor:
        """Return the positions of the images that no attack has broken yet."""
        return (~self.broken).nonzero()[:, 0]

    def aimed(self, loss: Loss) -> Loss:
        """Return the loss to maximise: `loss`, which rises away from a class, or its negative if targeted."""
        if not self.targeted:
            return loss
        return lambda logits, y: -loss(logits, y)

    def judge(self, index: Tensor, candidates: Tensor) -> Tensor:
        """Keep the candidates that the threat allows and that fool the model.

        Args:
            index: The position of each candidate's clean image. An image may occur several times.
            candidates: The attack's images.

        Returns:
            Whether each candidate's image is now broken.
        """
        if self.eight_bit:
            candidates = self.threat.round_to_eight_bits(self.x[index], candidates)
        eligible = (self.threat.allows(self.x[index], candidates) & ~self.broken[index]).nonzero()[:, 0]
        if len(eligible) > 0:
            self._keep_best(index[eligible], candidates[eligible])
        return self.broken[index]

    def offer(self, index: Tensor, candidates: Tensor, logits: Tensor) -> Tensor:
        """Do as `judge` does, but only for the candidates whose `logits` are near or past the boundary."""
        logit_range = logits.amax(1) - logits.amin(1)
        tolerance = _LOW_PRECISION_TOLERANCE if self.engine.is_low_precision else _FLOAT32_TOLERANCE
        clearly_failing = self.aimed(margin)(logits, self.y[index]) <= -tolerance * logit_range
        promising = (~clearly_failing).nonzero()[:, 0]  # written as a negation so that NaN is judged too
        if len(promising) > 0:
            self.judge(index[promising], candidates[promising])
        return self.broken[index]

    def offer_rows(self, index: Tensor, rows: Tensor, candidates: Tensor, answer: Gradient) -> Tensor:
        """Offer the candidates for the images `index[rows]`. With `index` bound, this is a `Stop` for `ascend`."""
        return self.offer(index[rows], candidates, answer.logits)

    def conclude(self, ask: Callable[[Tensor], Tensor]) -> None:
        """Let a random model answer each unbroken image's best attempt once, as it would in use.

        Args:
            ask: Maps the whole batch of images to one draw of the model's scores.
        """
        if not self.is_random:
            return
        index = self.standing()
        if len(index) > 0:
            scores = ask(self.found)[index]
            self._mark_broken(index, self._fooled(scores, index))

    def has_gradient(self) -> bool:
        """Return whether the model's gradient is anything but zero on the first few images."""
        x = self.x[:_GRADIENT_PROBE_IMAGES]
        y = self.y[:_GRADIENT_PROBE_IMAGES]
        return bool(self.engine.gradient(x, margin, y).gradient.any())

    def cannot_move(self, first_move: Tensor) -> Tensor:
        """Return a mask of the rows whose first move or gradient is zero, so that each step would be the same."""
        return ~first_move.flatten(1).any(1) & (not self.is_random)

    def _fooled(self, scores: Tensor, index: Tensor) -> Tensor:
        wrong = misclassified(scores, self.y[index])
        return ~wrong if self.targeted else wrong

    def _keep_best(self, index: Tensor, candidates: Tensor) -> None:
        """Score the candidates on the user's module, and store each image's best if it beats the earlier ones."""
        # A lucky draw of a random model proves nothing, so such a model must be fooled every time.
        draws = [self.engine.scores(candidates) for _ in range(self._verdict_draws)]
        fooled = torch.stack([self._fooled(scores, index) for scores in draws]).all(0)
        margins = self.aimed(margin)(widened(torch.stack(draws)).mean(0), self.y[index])
        margins = margins.nan_to_num().where(~fooled, torch.inf)
        self._best_margin.scatter_reduce_(0, index, margins, "amax")
        best = torch.arange(len(index), device=index.device).where(margins == self._best_margin[index], -1)
        # Of an image's equally good candidates only one may be written, or their pixels could mix.
        chosen = torch.full_like(self.y, -1).scatter_reduce_(0, index, best, "amax")[index]
        self.found[index] = candidates[chosen].where(per_image(chosen >= 0, candidates), self.found[index])
        self._mark_broken(index, fooled)

    def _mark_broken(self, index: Tensor, fooled: Tensor) -> None:
        self.broken |= torch.zeros_like(self.y).index_add_(0, index, fooled.to(self.y.dtype)) > 0
        positions = index.where(fooled, -1).tolist()
        self.credits |= {position: self.stage for position in positions if position >= 0}
