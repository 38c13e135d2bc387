"""FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018), on the cross-entropy or the margin."""

from functools import partial
from typing import Literal

from pydantic import PositiveInt

from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import log_odds, margin
from toughen.attacks.pgd_loop import ascend, step_size
from toughen.engine import Loss
from toughen.utils.settings import Positive

Start = Literal["random", "clean"]


def fgsm(state: AttackState) -> None:
    """Attack with one step of the whole radius, from the clean image.

    Args:
        state: The batch under attack.
    """
    pgd(state, steps=1, start="clean")


def pgd(
    state: AttackState,
    *,
    steps: PositiveInt = 20,
    step: Positive | None = None,
    start: Start = "random",
    restarts: PositiveInt = 1,
) -> None:
    """Attack with projected gradient ascent on the cross-entropy.

    Args:
        state: The batch under attack.
        steps: The steps of each run.
        step: The step size in pixel units. By default it is a quarter of the radius, or more if steps are few.
        start: Whether each run starts at a random point of the ball, or at the clean image.
        restarts: The number of runs.
    """
    for _ in range(restarts):
        _run_pgd(state, log_odds, steps, step, start)


def margin_pgd(
    state: AttackState,
    *,
    steps: PositiveInt = 20,
    step: Positive | None = None,
    start: Start = "random",
    restarts: PositiveInt = 1,
) -> None:
    """Attack with projected gradient ascent on Carlini and Wagner's margin.

    Args:
        state: The batch under attack.
        steps: The steps of each run.
        step: The step size in pixel units, with the same default as in `pgd`.
        start: Whether each run starts at a random point of the ball, or at the clean image.
        restarts: The number of runs.
    """
    for _ in range(restarts):
        _run_pgd(state, margin, steps, step, start)


def _run_pgd(state: AttackState, loss: Loss, steps: int, step: float | None, start: Start) -> None:
    """Run PGD once on every unbroken image, and judge the result."""
    threat = state.threat
    step = step_size(step, steps, threat)
    index = state.standing()
    if len(index) == 0:
        return
    x = state.x[index]
    y = state.y[index]
    first_point = threat.sample(x, state.generator) if start == "random" else x
    stop = partial(state.offer_rows, index) if state.stop_early else None
    result = ascend(state.engine, x, first_point, state.aimed(loss), y, threat, steps=steps, step=step, stop=stop)
    state.judge(index, result.points)
