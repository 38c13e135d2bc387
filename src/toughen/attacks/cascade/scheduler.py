"""How the cascade spends its budget.

A lead is an image and a wrong class. Its gap is the share of their clean logit difference that no attack
has closed yet: 1 is no progress and 0 is broken. Each round measures how much its attack gains on this
model, and takes on every lead whose gap is within reach of that. So a nearly linear model needs few long
runs, and one with misleading gradients gets many.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.attacks.apgd import apgd, climb
from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import lead, likely_targets, log_odds, margin
from toughen.engine import Loss

HAIR = 0.05  # a gap so small that the best point is kept for polishing
_TARGETS = 9
_SAFETY = 1.5  # reach, as a multiple of the largest gain seen
_WAVE = 512
_AUDITED = 6  # leads beyond reach that run all the same, to catch gains that the close ones do not show


class Round(NamedTuple):
    steps: int
    least_reach: float  # leads this close always take part
    loss: Loss = lead
    float32: bool = False
    audited: int = _AUDITED


class Leads:
    def __init__(self, search: AttackState, index: Tensor, clean: Tensor) -> None:
        """`clean` is each lead's logit difference on the clean image; it is negative."""
        self.search, self.index, self.clean = search, index, clean.clamp(max=-1e-12)
        self.gap = torch.ones_like(clean)
        self._fresh = torch.ones_like(index, dtype=torch.bool)  # took part in the last round

    def round(self, attack: Callable[[Tensor], Tensor], reach: float, audits: int = _AUDITED) -> None:
        """`attack` takes the numbers of some leads and returns the logit differences that it reached."""
        search, before, tried = self.search, self.gap.clone(), torch.zeros_like(self._fresh)
        beyond = (self._fresh & (self.gap > reach) & ~search.broken[self.index]).nonzero()[:, 0]
        shuffle = torch.randperm(len(beyond), generator=search.generator, device=beyond.device)
        audited = tried.index_fill(0, beyond[shuffle[:audits]], True)
        while len(due := (((before <= reach) | audited) & ~tried & ~search.broken[self.index]).nonzero()[:, 0]):
            wave = due[before[due].argsort(stable=True)[: max(_WAVE, len(search.x))]]
            tried[wave] = True
            self.gap[wave] = torch.minimum(
                before[wave], (attack(wave) / self.clean[wave]).nan_to_num(1).clamp(min=0)
            )
            gains = (before - self.gap)[wave] * self._fresh[wave]
            reach = max(reach, _SAFETY * float(gains.max()))
        self._fresh = tried

    def image_gaps(self) -> Tensor:
        """Each image's smallest gap."""
        return self.gap.new_ones(len(self.search.x)).scatter_reduce_(0, self.index, self.gap, "amin")


def _or_any_class(targeted: Loss, untargeted: Loss) -> Loss:
    """The pair (y, y) stands for whichever wrong class comes."""
    return lambda logits, pairs: targeted(logits, pairs).where(
        pairs[:, 0] != pairs[:, 1], untargeted(logits, pairs[:, 0])
    )


_DIFFERENCE = _or_any_class(lead, margin)


class GradientLeads(Leads):
    """For each image, one lead for any wrong class and one for each likely one."""

    def __init__(self, search: AttackState, index: Tensor, logits: Tensor) -> None:
        y = search.y[index]
        classes = torch.cat([y[:, None], likely_targets(logits, y, _TARGETS)], 1)
        self.pairs = torch.stack([y[:, None].expand_as(classes), classes], 2).flatten(0, 1)
        index, logits = (tensor.repeat_interleave(classes.shape[1], 0) for tensor in (index, logits))
        super().__init__(search, index, _DIFFERENCE(logits, self.pairs))

    def run(self, plan: Round) -> None:
        search, loss = self.search, _or_any_class(plan.loss, log_odds)
        engine, search.stage = search.engine.using(float32=plan.float32), f"apgd-t-{plan.steps}"

        def attack(wave: Tensor) -> Tensor:
            index, pairs = self.index[wave], self.pairs[wave]
            if plan.steps < 20:  # too short to recover from a random start
                peak = climb(search, engine, index, search.x[index], loss, pairs, plan.steps, search.threat)
            else:
                peak = apgd(search, engine, index, loss, pairs, plan.steps)
            reached = _DIFFERENCE(peak.logits, pairs)
            close = reached / self.clean[wave] <= HAIR
            search.judge(index[close], peak.points[close])  # keeps the best point, for polishing
            return reached

        self.round(attack, plan.least_reach, plan.audited)
