"""The stages of the cascade, in order."""

from functools import partial

import torch
from torch import Tensor

from toughen.attacks.apgd import apgd_near_targets, apgd_on_unbroken, run_apgd
from toughen.attacks.attack_state import AttackState
from toughen.attacks.cascade.gradient_masking import find_misleading, find_nonlinear, run_square_rounds
from toughen.attacks.cascade.scheduler import WITHIN_REACH, Round, Scheduler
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
# Under l-inf these take their place. On MNIST, annealed PGD gets further than APGD and about as far as Square.
_ANNEALED_ROUNDS = (
    Round(steps=10, threshold=1.0, annealed=True),
    Round(steps=30, threshold=0.35, annealed=True, every_image=True),
    Round(steps=100, threshold=0.15, annealed=True, every_image=True),
    Round(steps=100, threshold=0.08, annealed=True, float32=True, restarts=2),
    Round(steps=100, threshold=0.06, float32=True),  # on deep CIFAR-10 models, APGD gains up to 5% more
)
_RESTART_ROUND = Round(steps=100, threshold=0.025, float32=True, spot_checks=0, restarts=4)
_EXHAUSTIVE_ROUND = Round(steps=100, threshold=1.0, loss=targeted_dlr)
_NEARLY_BROKEN = 0.05  # of the clean margin
_REFINING_QUERIES = range(3500, 4500)  # the smallest two sizes of square
_REFINING_STEP_SIZES = (1, 1 / 4, 1 / 16, 1 / 64)  # in radii
_REFINING_STEPS = 15


def cascade(state: AttackState) -> None:
    """Attack with ever longer runs of PGD on ever fewer images, and with Square where the gradients mislead.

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

    scheduler = Scheduler(state, index, first.float32_logits(state.engine)[survived])
    nonlinear = ~state.broken if state.threat.rules(CascadeRules).always_nonlinear else find_nonlinear(state)
    _attack_with_gradients(state, scheduler, linear=~nonlinear, nonlinear=nonlinear)

    misleading = find_misleading(state, scheduler.clean_margin_by_image, scheduler.remaining_by_image())
    overlooked = misleading.curved & ~nonlinear
    _attack_with_gradients(state, scheduler, linear=torch.zeros_like(overlooked), nonlinear=overlooked)
    _refine_with_square(state, misleading.curved & (scheduler.remaining_by_image() <= WITHIN_REACH))
    _attack_where_gradients_fail(state, scheduler, misleading.useless)


def _attack_with_gradients(state: AttackState, scheduler: Scheduler, linear: Tensor, nonlinear: Tensor) -> None:
    """Run the rounds that suit the images of each mask, and then refine those that are nearly misclassified."""
    for plan in _LINEAR_ROUNDS:
        scheduler.run_round(plan, linear)
    for plan in _ANNEALED_ROUNDS if state.threat.geometry.bounds_each_pixel else _NONLINEAR_ROUNDS:
        scheduler.run_round(plan, nonlinear)
    scheduler.run_round(_RESTART_ROUND, linear | nonlinear)
    _refine_nearly_broken(state, scheduler.remaining_by_image().where(linear | nonlinear, 1))


def _attack_where_gradients_fail(state: AttackState, scheduler: Scheduler, images: Tensor) -> None:
    """Give the masked images AutoAttack's APGD and Square in full."""
    # The margins that spared most of their tasks a long run cannot be trusted.
    scheduler.run_round(_EXHAUSTIVE_ROUND, images)
    remaining = run_square_rounds(state, images, scheduler.clean_margin_by_image, scheduler.remaining_by_image())
    state.gradients_misled = "square" in state.credits.values()
    _refine_nearly_broken(state, remaining.where(images, 1))  # the others have been refined already


def _refine_with_square(state: AttackState, images: Tensor) -> None:
    """Change small squares of each masked image's best point, which gains what a curved model hides from PGD."""
    index = (images & ~state.broken).nonzero()[:, 0]
    if len(index) > 0:
        state.stage = "polish"
        square_search(state, index, _REFINING_QUERIES, state.found[index])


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
        index = ((remaining <= _NEARLY_BROKEN) & ~state.broken).nonzero()[:, 0]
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
