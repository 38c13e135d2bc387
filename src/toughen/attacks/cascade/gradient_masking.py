"""The cascade's tests for gradients that mislead, and its answer to them."""

from functools import partial

import torch
from torch import Tensor

from toughen.attacks.apgd import apgd, climb
from toughen.attacks.attack_state import AttackState
from toughen.attacks.cascade.scheduler import Leads
from toughen.attacks.losses import log_odds, margin
from toughen.attacks.square import wander

_SQUARE_ROUNDS = (range(150), range(150, 1000), range(1000, 5000))
_SQUARE_LEAST_REACH = (1.0, 1.0, 0.5)
_CURVED = 0.35  # MNIST models at 0.3 miss their promise by this much on half of the images; CIFAR-10 ones rarely
# Shares of the gradients' progress: a short random search that gets this close is repeated at length.
_CLOSE_RIVAL, _BETTER = 0.85, 1.02


def _spread(values: Tensor, count: int) -> Tensor:
    """At most `count` of the values, evenly spaced, with both ends."""
    return values[torch.linspace(0, len(values) - 1, min(count, len(values)), device=values.device).round().long()]


def is_curved(search: AttackState, index: Tensor) -> bool:
    """Whether, on many images, one full step gains much more or less than its gradient promises."""
    index = _spread(index, 32)
    engine, threat, x, y = search.engine, search.threat, search.x[index], search.y[index]
    _, before, gradient = engine.gradient(x, log_odds, y)
    moved = threat.project(x, threat.step(x, gradient, threat.eps))
    kept = (log_odds(engine.logits(moved), y) - before) / ((moved - x) * gradient).flatten(1).sum(1)
    return float(((kept - 1).abs() < _CURVED).float().mean()) < 0.75


def random_search_pays(search: AttackState, clean: Tensor, gaps: Tensor, curved: bool) -> bool:
    """Whether Square gets further than the gradients do on any image of a sample."""
    ranked = (standing := search.standing())[gaps[standing].argsort(stable=True)]

    def outdoes(sample: Tensor, queries: range, progress: Tensor) -> bool:
        search.stage = "square"
        margins = wander(search, sample, range(queries.stop))[1]
        return bool((search.broken[sample] | (1 - margins / clean[sample] >= progress)).any())

    sample = _spread(ranked, 12)
    suspect = curved and search.threat.norm == "linf"  # the only norm in which Square often wins
    if not suspect and not outdoes(sample, _SQUARE_ROUNDS[0], _CLOSE_RIVAL * (1 - gaps[sample])):
        return False
    # Far images have had only short attacks, so the gradients get a long one before the real comparison.
    # Square may win on a few images in a hundred only, so where it is likely to, the sample keeps growing.
    sample, search.stage = _spread(ranked, min(256 if suspect else 32, 6 + len(ranked) // 8)), "apgd-ce"
    peak = apgd(search, search.engine, sample, log_odds, search.y[sample], 100)
    gap = torch.minimum(gaps[sample], margin(peak.logits, search.y[sample]) / clean[sample])
    left = ~search.broken[sample]
    return bool(left.any()) and outdoes(sample[left], _SQUARE_ROUNDS[1], _BETTER * (1 - gap[left]))


def search_at_random(search: AttackState, clean: Tensor) -> None:
    index = search.standing()
    leads, points = Leads(search, index, clean[index]), search.x[index]

    def attack(queries: range, wave: Tensor) -> Tensor:
        search.stage, images = "square", index[wave]
        points[wave], margins = wander(search, images, queries, points[wave] if queries.start else None)
        # Gradients that mislead near the clean image often work from where the random search has got to.
        search.stage = "square+apgd"
        peak = climb(search, search.engine, images, points[wave], margin, search.y[images], 30, search.threat)
        return torch.maximum(margins, margin(peak.logits, search.y[images]))

    for queries, least_reach in zip(_SQUARE_ROUNDS, _SQUARE_LEAST_REACH, strict=True):
        leads.round(partial(attack, queries), least_reach)
