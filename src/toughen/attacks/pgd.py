"""FGSM (Goodfellow et al. 2015) and PGD (Madry et al. 2018)."""

from functools import partial
from typing import Literal

from pydantic import PositiveInt

from toughen.attacks.attack_state import AttackState
from toughen.attacks.loss_option import CROSS_ENTROPY, AttackLoss
from toughen.attacks.pgd_loop import ascend, step_size
from toughen.utils.settings import Positive

Start = Literal["random", "clean"]


def fgsm(state: AttackState, loss: AttackLoss = CROSS_ENTROPY) -> None:
    """Attack with one step of the whole radius, from the clean image.

    Args:
        state: The batch under attack.
        loss: What it maximises.
    """
    pgd(state, loss, steps=1, start="clean")


def pgd(
    state: AttackState,
    loss: AttackLoss = CROSS_ENTROPY,
    *,
    steps: PositiveInt = 20,
    step: Positive | None = None,
    start: Start = "random",
    restarts: PositiveInt = 1,
) -> None:
    """Attack with projected gradient ascent, by default on the cross-entropy.

    Args:
        state: The batch under attack.
        loss: What it maximises.
        steps: The steps of each run.
        step: The step size in pixel units. By default it is a quarter of the radius, or more if steps are few.
        start: Whether each run starts at a random point of the ball, or at the clean image.
        restarts: The number of runs.
    """
    if start == "clean":
        loss.require_gradient_at_clean_image()
    for _ in range(restarts):
        _run_pgd(state, loss, steps, step, start)


def _run_pgd(state: AttackState, loss: AttackLoss, steps: int, step: float | None, start: Start) -> None:
    """Run PGD once on every unbroken image, and judge the result."""
    threat = state.threat
    step = step_size(step, steps, threat)
    index = state.standing()
    if len(index) == 0:
        return
    x = state.x[index]
    maximised, target = loss.with_target(state, index)
    first_point = threat.sample(x, state.generator) if start == "random" else x
    stop = partial(state.offer_rows, index) if state.stop_early else None
    result = ascend(state.engine, x, first_point, maximised, target, threat, steps=steps, step=step, stop=stop)
    state.judge(index, result.points)
