"""The default evaluation: AutoAttack's strength, with the budget spent only where it can change a verdict.

A lead is an image and a wrong class. Its gap is the share of their clean logit difference that no attack
has closed yet: 1 is no progress and 0 is broken. Attacks run in rounds of growing length. Each round
measures how much it gains on this model, and takes on every lead whose gap is within reach of that.
So a nearly linear model needs few long runs, and one with misleading gradients gets them all.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from toughen.attacks.apgd import ApgdOptions, apgd, apgd_ce, climb
from toughen.attacks.autoattack import MASKED
from toughen.attacks.losses import lead, likely_targets, log_odds, margin, targeted_ratio
from toughen.attacks.search import Search
from toughen.attacks.square import wander
from toughen.engine import Loss
from toughen.settings import Settings


class _Round(NamedTuple):
    steps: int
    least_reach: float  # leads this close always take part
    float32: bool = False


_OPENING_STEPS = 6
_TARGETS = 9
_ROUNDS = (_Round(1, 1.0), _Round(5, 0.5), _Round(20, 0.2), _Round(100, 0.06), _Round(100, 0.02, float32=True))
_SAFETY = 1.5  # reach, as a multiple of the largest gain seen
_AUDITED = 8  # leads beyond reach that run all the same, to catch gains that the close ones do not show
_WAVE = 512

_PROBE_QUERIES, _PROBE_IMAGES = 200, 16
_SQUARE_ROUNDS = (range(_PROBE_QUERIES), range(_PROBE_QUERIES, 1200), range(1200, 5000))
_RIVALS_GRADIENTS = 0.8  # the share of the gradients' progress at which a short random search is suspect


class _Leads:
    def __init__(self, search: Search, index: Tensor, clean: Tensor) -> None:
        """`clean` is each lead's logit difference on the clean image; it is negative."""
        self.search, self.index, self.clean = search, index, clean.clamp(max=-1e-12)
        self.gap = torch.ones_like(clean)
        self._fresh = torch.ones_like(index, dtype=torch.bool)  # took part in the last round

    def round(self, attack: Callable[[Tensor], Tensor], reach: float) -> None:
        """`attack` takes the numbers of some leads and returns the logit differences that it reached."""
        search, before, tried = self.search, self.gap.clone(), torch.zeros_like(self._fresh)
        beyond = (self._fresh & (self.gap > reach) & ~search.broken[self.index]).nonzero()[:, 0]
        audited = torch.zeros_like(tried)
        audited[
            beyond[torch.randperm(len(beyond), generator=search.generator, device=beyond.device)[:_AUDITED]]
        ] = True
        while len(due := (((before <= reach) | audited) & ~tried & ~search.broken[self.index]).nonzero()[:, 0]):
            wave = due[before[due].argsort(stable=True)[:_WAVE]]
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


def _follow_gradients(search: Search, index: Tensor, logits: Tensor) -> _Leads:
    y = search.y[index]
    classes = torch.cat([y[:, None], likely_targets(logits, y, _TARGETS)], 1)
    pairs = torch.stack([y[:, None].expand_as(classes), classes], 2).flatten(0, 1)
    each = classes.shape[1]
    leads = _Leads(search, index.repeat_interleave(each), _DIFFERENCE(logits.repeat_interleave(each, 0), pairs))
    for steps, least_reach, float32 in _ROUNDS:
        engine = search.engine.using(float32=float32)
        loss = _or_any_class(targeted_ratio if steps == 100 and not float32 else lead, log_odds)

        def attack(wave: Tensor, steps: int = steps, loss: Loss = loss, engine=engine) -> Tensor:  # type: ignore[no-untyped-def]
            images = leads.index[wave]
            if steps < 20:  # too short to recover from a random start
                peak = climb(search, engine, images, search.x[images], loss, pairs[wave], steps, search.threat)
            else:
                peak = apgd(search, engine, images, loss, pairs[wave], steps)
            return _DIFFERENCE(peak.logits, pairs[wave])

        search.stage = f"apgd-t-{steps}"
        leads.round(attack, least_reach)
    return leads


def _random_search_pays(search: Search, clean: Tensor, gaps: Tensor) -> bool:
    """Whether a short Square does about as well as the gradients did, on the closest images and some others."""
    ranked = (standing := search.standing())[gaps[standing].argsort(stable=True)]
    spread = ranked[_PROBE_IMAGES // 2 :: max(1, 2 * len(ranked) // _PROBE_IMAGES)]
    sample = torch.cat([ranked[: _PROBE_IMAGES // 2], spread])
    progress = 1 - wander(search, sample, _SQUARE_ROUNDS[0])[1] / clean[sample]
    rivals = progress >= _RIVALS_GRADIENTS * (1 - gaps[sample])
    import os

    if os.environ.get("DBG"):
        print("   probe", (progress / (1 - gaps[sample])).sort().values.round(decimals=2).tolist())
    return bool(search.broken[sample].any() or rivals.any())


def _search_at_random(search: Search, clean: Tensor) -> None:
    index = search.standing()
    leads, points = _Leads(search, index, clean[index]), search.x[index]
    for queries, least_reach in zip(_SQUARE_ROUNDS, (1.0, 1.0, 0.3), strict=True):

        def attack(wave: Tensor, queries: range = queries) -> Tensor:
            points[wave], margins = wander(search, index[wave], queries, points[wave] if queries.start else None)
            return margins

        leads.round(attack, least_reach)


def cascade(search: Search, options: Settings) -> None:
    if len(index := search.standing()) == 0:
        return
    if search.engine.draws > 1:  # gaps of a random model are mostly noise
        for search.stage, loss in (("apgd-ce", log_odds), ("apgd-margin", margin)):
            apgd_ce(search, ApgdOptions(steps=50, restarts=1), loss)
        return
    search.stage = "apgd-ce"
    opening = climb(
        search, search.engine, index, search.x[index], log_odds, search.y[index], _OPENING_STEPS, search.threat
    )
    search.judge(index, opening.points)
    if len(index := search.standing()) == 0:
        return
    logits = search.engine.using(float32=True).logits(search.x[index])
    gaps = _follow_gradients(search, index, logits).image_gaps()
    clean = gaps.new_full(gaps.shape, -1).index_copy_(0, index, margin(logits, search.y[index]).clamp(max=-1e-12))
    search.stage = "square"
    if len(search.standing()) and _random_search_pays(search, clean, gaps):
        _search_at_random(search, clean)
    if "square" in search.credits.values():
        search.warnings.append(MASKED)
