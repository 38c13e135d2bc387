"""The stages of the cascade, in order."""

from functools import partial

from torch import Tensor

from toughen.attacks.apgd import apgd_near_targets, apgd_on_unbroken, run_apgd
from toughen.attacks.attack_state import AttackState
from toughen.attacks.cascade.gradient_masking import is_nonlinear, run_square_rounds, square_beats_gradients
from toughen.attacks.cascade.scheduler import NEARLY_BROKEN, ApgdScheduler, Round
from toughen.attacks.losses import log_odds, margin, targeted_dlr
from toughen.attacks.pgd_loop import ascend
from toughen.attacks.square import square
from toughen.threats import CascadeRules

_FIRST_STEPS = 6
_LINEAR_ROUNDS = (
    Round(steps=1, threshold=1.0),
    Round(steps=5, threshold=0.7),
    Round(steps=20, threshold=0.35),
    Round(steps=100, threshold=0.12, loss=targeted_dlr),
    Round(steps=100, threshold=0.04, float32=True),
)
# Where the loss is far from linear over the ball, a short attack from the clean image says little about
# a long one, and there are many local optima.
_NONLINEAR_ROUNDS = (
    Round(steps=20, threshold=1.0),
    Round(steps=100, threshold=0.45, loss=targeted_dlr),
    Round(steps=100, threshold=0.15),
    Round(steps=100, threshold=0.06, loss=targeted_dlr),
    Round(steps=100, threshold=0.06, float32=True),
)
_RESTART_ROUNDS = (
    Round(steps=100, threshold=0.025, loss=targeted_dlr, float32=True, spot_checks=0),
    Round(steps=100, threshold=0.025, float32=True, spot_checks=0),
) * 2
_EXHAUSTIVE_ROUND = Round(steps=100, threshold=1.0, loss=targeted_dlr)
_REFINING_STEP_SIZES = (1, 1 / 4, 1 / 16, 1 / 64)  # in radii
_REFINING_STEPS = 15


def cascade(state: AttackState) -> None:
    """Attack with ever longer runs of APGD on ever fewer images, and with Square if the gradients mislead.

    Args:
        state: The batch under attack.
    """
    index = state.standing()
    if len(index) == 0:
        return
    if state.engine.draws > 1:
        _attack_random_model(state)
        return

    state.stage = "apgd-ce"
    first = run_apgd(state, state.engine, index, state.x[index], log_odds, state.y[index], _FIRST_STEPS)
    survived = ~state.judge(index, first.points)
    index = index[survived]
    if len(index) == 0:
        return

    rules = state.threat.rules(CascadeRules)
    scheduler = ApgdScheduler(state, index, first.logits[survived])
    nonlinear = rules.always_nonlinear or is_nonlinear(state, index)
    rounds = _NONLINEAR_ROUNDS if nonlinear else _LINEAR_ROUNDS
    for plan in (*rounds, *_RESTART_ROUNDS):
        scheduler.run_apgd_round(plan)
    remaining = scheduler.remaining_by_image()
    _refine_nearly_broken(state, remaining)

    clean_margins = scheduler.clean_margin_by_image
    if square_beats_gradients(state, clean_margins, remaining, suspected=nonlinear and rules.square_often_wins):
        state.gradients_misled = True
        run_square_rounds(state, clean_margins)
        # The margins that spared most tasks a long run cannot be trusted either.
        scheduler.run_apgd_round(_EXHAUSTIVE_ROUND)


def _attack_random_model(state: AttackState) -> None:
    """Give every image the same budget, since a random model's remaining margins are mostly noise."""
    if state.has_gradient():
        state.stage = "apgd-ce"
        apgd_on_unbroken(state, log_odds, steps=50)
        apgd_on_unbroken(state, margin, steps=50)
        state.stage = "apgd-t"
        apgd_near_targets(state, tried=0, steps=10)
    else:
        state.stage = "square"
        square(state, steps=1000)


def _refine_nearly_broken(state: AttackState, remaining: Tensor) -> None:
    """Run PGD in float32 with ever smaller steps, from the best point of each nearly misclassified image."""
    state.stage = "polish"
    engine = state.engine.using(float32=True)
    for share in _REFINING_STEP_SIZES:
        index = ((remaining <= NEARLY_BROKEN) & ~state.broken).nonzero()[:, 0]
        if len(index) == 0:
            return
        result = ascend(
            engine,
            state.x[index],
            state.found[index],
            margin,
            state.y[index],
            state.threat,
            steps=_REFINING_STEPS,
            step=share * state.threat.eps,
            stop=partial(state.offer_rows, index),
        )
        state.judge(index, result.points)
