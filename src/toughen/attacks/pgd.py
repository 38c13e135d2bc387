"""FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018), on the cross-entropy or the margin."""

from functools import partial
from typing import Literal

from pydantic import PositiveInt

from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import log_odds
from toughen.attacks.pgd_loop import ascend, step_size
from toughen.engine import Loss
from toughen.utils.settings import Positive, Settings


class PgdOptions(Settings):
    steps: PositiveInt = 20
    step: Positive | None = None
    start: Literal["random", "clean"] = "random"
    restarts: PositiveInt = 1


def pgd(search: AttackState, options: PgdOptions, loss: Loss = log_odds) -> None:
    step = step_size(options.step, options.steps, search.threat)
    for _ in range(options.restarts):
        if len(index := search.standing()) == 0:
            return
        x = search.x[index]
        ascent = ascend(
            search.engine,
            x,
            search.threat.sample(x, search.generator) if options.start == "random" else x,
            search.aimed(loss),
            search.y[index],
            search.threat,
            steps=options.steps,
            step=step,
            stop=partial(search.offer_rows, index) if search.stop_early else None,
        )
        search.judge(index, ascent.points)


def fgsm(search: AttackState, options: Settings) -> None:
    """One step of the whole radius, with no random start."""
    pgd(search, PgdOptions(steps=1, start="clean"))
