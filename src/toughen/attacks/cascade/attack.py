"""The default evaluation: AutoAttack's strength, with the budget spent only where it can change a verdict."""

from functools import partial

from torch import Tensor

from toughen.attacks.apgd import ApgdOptions, apgd_ce, climb
from toughen.attacks.attack_state import AttackState
from toughen.attacks.autoattack import MASKED
from toughen.attacks.cascade.gradient_masking import is_curved, random_search_pays, search_at_random
from toughen.attacks.cascade.scheduler import HAIR, GradientLeads, Round
from toughen.attacks.losses import lead, log_odds, margin, targeted_ratio
from toughen.attacks.pgd_loop import ascend
from toughen.attacks.square import SquareOptions, square
from toughen.utils.settings import Settings

_OPENING_STEPS = 6
_ROUNDS = (
    Round(1, 1.0),
    Round(5, 0.7),
    Round(20, 0.35),
    Round(100, 0.12, targeted_ratio),
    Round(100, 0.04, float32=True),
)
# Where the loss is far from linear over the ball, as it always is under l1, a short attack from the clean
# image says little about a lead, and there are many local optima.
_CURVED_ROUNDS = (
    Round(20, 1.0),
    Round(100, 0.45, targeted_ratio),
    Round(100, 0.15),
    Round(100, 0.06, targeted_ratio),
    Round(100, 0.06, float32=True),
)
_RESTARTS = (Round(100, 0.025, targeted_ratio, True, audited=0), Round(100, 0.025, lead, True, audited=0)) * 2
_EXHAUSTIVE = Round(100, 1.0, targeted_ratio)
_POLISH_STEPS = (1, 1 / 4, 1 / 16, 1 / 64)  # radii


def _polish(search: AttackState, gaps: Tensor) -> None:
    """Small exact steps from the best point so far, for images that stand by a hair."""
    engine, search.stage = search.engine.using(float32=True), "polish"
    for share in _POLISH_STEPS:
        if len(index := ((gaps <= HAIR) & ~search.broken).nonzero()[:, 0]):
            step, stop = share * search.threat.eps, partial(search.offer_rows, index)
            x, y = search.x[index], search.y[index]
            search.judge(
                index,
                ascend(
                    engine, x, search.found[index], margin, y, search.threat, steps=15, step=step, stop=stop
                ).points,
            )


def cascade(search: AttackState, options: Settings) -> None:
    if len(index := search.standing()) == 0:
        return
    engine, search.stage = search.engine, "apgd-ce"
    if engine.draws > 1:  # the gaps of a random model are mostly noise
        if not search.has_gradient():
            search.stage = "square"
            square(search, SquareOptions(steps=1000))
            return
        for loss in (log_odds, margin):
            apgd_ce(search, ApgdOptions(steps=50, restarts=1), loss)
        return
    opening = climb(
        search, engine, index, search.x[index], log_odds, search.y[index], _OPENING_STEPS, search.threat
    )
    search.judge(index, opening.points)
    left = ~search.broken[index]
    if len(index := index[left]) == 0:
        return
    logits = engine.using(float32=True).logits(search.x[index])
    leads = GradientLeads(search, index, logits)
    clean = leads.clean.new_zeros(len(search.x)).index_copy_(0, index, leads.clean.view(len(index), -1)[:, 0])
    leads.gap.view(len(index), -1)[:, 0] = (margin(opening.logits[left], search.y[index]) / clean[index]).clamp(
        0, 1
    )
    curved = search.threat.norm == "l1" or is_curved(search, index)
    for plan in (*(_CURVED_ROUNDS if curved else _ROUNDS), *_RESTARTS):
        leads.run(plan)
    _polish(search, leads.image_gaps())
    if len(search.standing()) and random_search_pays(search, clean, leads.image_gaps(), curved):
        search.warnings.append(MASKED)
        search_at_random(search, clean)
        leads.run(_EXHAUSTIVE)  # the gaps that spared most leads a long run cannot be trusted either
