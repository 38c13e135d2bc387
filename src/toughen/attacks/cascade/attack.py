"""The stages of the cascade, in order."""

from functools import partial

from torch import Tensor

from toughen.attacks.apgd import apgd_near_targets, apgd_on_unbroken, run_apgd
from toughen.attacks.attack_state import AttackState
from toughen.attacks.cascade.gradient_masking import find_misleading, find_nonlinear, run_square_rounds
from toughen.attacks.cascade.scheduler import NEARLY_BROKEN, Round, Scheduler
from toughen.attacks.loss_option import CROSS_ENTROPY, MARGIN
from toughen.attacks.losses import log_odds, margin, targeted_dlr
from toughen.attacks.pgd_loop import ascend
from toughen.attacks.square import square_search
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
    Round(steps=100, threshold=0.025, loss=targeted_dlr, float32=True, spot_checks=0, restarts=2),
    Round(steps=100, threshold=0.025, float32=True, spot_checks=0, restarts=2),
)
_EXHAUSTIVE_ROUND = Round(steps=100, threshold=1.0, loss=targeted_dlr)
_REFINING_STEP_SIZES = (1, 1 / 4, 1 / 16, 1 / 64)  # in radii
_REFINING_STEPS = 15


def cascade(state: AttackState) -> None:
    """Attack with ever longer runs of APGD on ever fewer images, and with Square where the gradients mislead.

    Args:
        state: The batch under attack.
    """
    index = state.standing()
    if len(index) == 0:
        return
    if state.is_random:
        _attack_random_model(state)
        return

    state.stage = "apgd-ce"
    first = run_apgd(state, state.engine, index, state.x[index], log_odds, state.y[index], _FIRST_STEPS)
    survived = ~state.judge(index, first.points)
    index = index[survived]
    if len(index) == 0:
        return

    scheduler = Scheduler(state, index, first.logits[survived])
    _attack_with_gradients(state, scheduler)
    _attack_where_gradients_mislead(state, scheduler)


def _attack_with_gradients(state: AttackState, scheduler: Scheduler) -> None:
    """Run the rounds of APGD that suit each image, and then refine the images that are nearly misclassified."""
    nonlinear = ~state.broken if state.threat.rules(CascadeRules).always_nonlinear else find_nonlinear(state)
    for plan in _LINEAR_ROUNDS:
        scheduler.run_round(plan, ~nonlinear)
    for plan in _NONLINEAR_ROUNDS:
        scheduler.run_round(plan, nonlinear)
    for plan in _RESTART_ROUNDS:
        scheduler.run_round(plan, ~state.broken)
    _refine_nearly_broken(state, scheduler.remaining_by_image())


def _attack_where_gradients_mislead(state: AttackState, scheduler: Scheduler) -> None:
    """Test the gradient of every unbroken image, and give those that fail AutoAttack's APGD and Square in full."""
    clean_margins = scheduler.clean_margin_by_image
    misleading = find_misleading(state, clean_margins, scheduler.remaining_by_image())
    # The margins that spared most of their tasks a long run cannot be trusted.
    scheduler.run_round(_EXHAUSTIVE_ROUND, misleading)
    remaining = run_square_rounds(state, misleading, clean_margins, scheduler.remaining_by_image())
    state.gradients_misled = "square" in state.credits.values()
    _refine_nearly_broken(state, remaining.where(misleading, 1))  # the others have been refined already


def _attack_random_model(state: AttackState) -> None:
    """Give every image the same budget, since a random model's remaining margins are mostly noise."""
    index = state.standing()
    gradient = state.engine.gradient(state.x[index], margin, state.y[index]).gradient
    has_gradient = gradient.flatten(1).any(1)
    if has_gradient.any():
        state.stage = "apgd-ce"
        apgd_on_unbroken(state, CROSS_ENTROPY, steps=50)
        apgd_on_unbroken(state, MARGIN, steps=50)
        state.stage = "apgd-t"
        apgd_near_targets(state, tried=0, steps=10)
    without_gradient = index[~has_gradient & ~state.broken[index]]
    if len(without_gradient) > 0:
        state.stage = "square"
        square_search(state, without_gradient, range(1000))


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
