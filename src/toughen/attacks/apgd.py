"""Auto-PGD: PGD that sets its own step size (Croce and Hein 2020 and 2021)."""

from functools import partial
from itertools import pairwise
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.apgd_updates import UPDATES, ApgdIterates
from toughen.attacks.attack_state import AttackState
from toughen.attacks.host_waits import copy_marked_rows, steps_between_verdicts
from toughen.attacks.loss_option import CROSS_ENTROPY, AttackLoss
from toughen.attacks.losses import logit_difference, margin, remaining_share, targeted_dlr
from toughen.attacks.targets import near_target_batches, target_batches
from toughen.engine import Engine, Loss
from toughen.threats import ApgdRules, Threat, per_image

_WARMUP_SHARE = 0.3  # of the steps, for each of a norm's warm-up radii
_NEAR_MISS = 0.15  # the share of the clean margin that is left


class BestPoints(NamedTuple):
    """The point at which each row's loss was highest, and the logits there."""

    points: Tensor
    logits: Tensor

    def float32_logits(self, engine: Engine) -> Tensor:
        """Return the logits without the rounding of `engine`, which found the points."""
        if engine.is_low_precision:
            return engine.using(float32=True).logits(self.points)
        return self.logits


def apgd_ce(
    state: AttackState,
    loss: AttackLoss = CROSS_ENTROPY,
    *,
    steps: PositiveInt = 100,
    restarts: PositiveInt | None = None,
) -> None:
    """Attack with APGD, by default on the cross-entropy.

    Args:
        state: The batch under attack.
        loss: What it maximises.
        steps: The steps of each run.
        restarts: The number of runs. The norm gives the default: 1, or 5 under l1.
    """
    for _ in range(restarts or state.threat.rules(ApgdRules).restarts):
        apgd_on_unbroken(state, loss, steps)


def apgd_targeted(state: AttackState, *, steps: PositiveInt = 100, targets: PositiveInt | None = None) -> None:
    """Attack with APGD on the targeted DLR loss, towards each likely wrong class in turn.

    Args:
        state: The batch under attack.
        steps: The steps for each class.
        targets: The number of classes. The norm gives the default: 9, or 5 under l1.
    """
    for index, pairs in target_batches(state, targets or state.threat.rules(ApgdRules).targets):
        _run_and_judge(state, index, targeted_dlr, pairs, steps)


def apgd_near_targets(state: AttackState, tried: int, steps: int) -> None:
    """Run APGD towards the nearest wrong classes outside the `tried` likeliest, and judge the results."""
    for index, pairs in near_target_batches(state, tried):
        _run_and_judge(state, index, logit_difference, pairs, steps)


def apgd_on_unbroken(state: AttackState, loss: AttackLoss, steps: int) -> None:
    """Run APGD once on every unbroken image, and judge the result."""
    index = state.standing()
    if len(index) > 0:
        _run_and_judge(state, index, *loss.with_target(state, index), steps)


def _run_and_judge(state: AttackState, index: Tensor, loss: Loss, target: Tensor, steps: int) -> None:
    """Run APGD and judge its best points. The near misses of a run in low precision run again in float32."""
    best = run_apgd_from_random_start(state, state.engine, index, loss, target, steps)
    state.judge(index, best.points)
    if not state.engine.is_low_precision:
        return
    engine = state.engine.using(float32=True)
    clean_margins = state.aimed(margin)(engine.logits(state.x[index]), state.y[index])
    margins = state.aimed(margin)(engine.logits(best.points), state.y[index])
    remaining = remaining_share(margins, clean_margins)
    near = ((remaining <= _NEAR_MISS) & ~state.broken[index]).nonzero()[:, 0]
    if len(near) > 0:
        best = run_apgd_from_random_start(state, engine, index[near], loss, target[near], steps)
        state.judge(index[near], best.points)


def run_apgd_from_random_start(
    state: AttackState, engine: Engine, index: Tensor, loss: Loss, target: Tensor, steps: int
) -> BestPoints:
    """Do as `run_apgd` does, from the norm's random start and through its warm-up radii."""
    rules = state.threat.rules(ApgdRules)
    threats = [state.threat.scaled(factor) for factor in rules.warmup_radii] + [state.threat]
    warmup_steps = int(_WARMUP_SHARE * steps)
    x = state.x[index]
    start = rules.random_start(x, threats[0].eps, state.generator)
    for wider, narrower in pairwise(threats):
        best = run_apgd(state, engine, index, start, loss, target, warmup_steps, wider)
        start = narrower.project(x, best.points)
        steps -= warmup_steps
    return run_apgd(state, engine, index, start, loss, target, steps)


def run_apgd(
    state: AttackState,
    engine: Engine,
    index: Tensor,
    start: Tensor,
    loss: Loss,
    target: Tensor,
    steps: int,
    threat: Threat | None = None,
) -> BestPoints:
    """Run APGD once, and return each row's best point. A row stops soon after any row has broken its image.

    Args:
        state: The batch under attack, which is offered every iterate.
        engine: Gives the gradients, at the precision that the caller wants.
        index: The position in `state` of each row's image. An image may occur several times.
        start: Each row's starting point.
        loss: The loss to maximise.
        target: The second argument of `loss`, for each row.
        steps: The number of steps.
        threat: The ball to search, if it is not that of `state`.
    """
    run = partial(_run_apgd, state, index, start, loss, target, steps, threat or state.threat)
    if start.is_cpu or engine.has_met_non_finite_gradient():
        return run(engine)
    # Few models need their gradients mended, and to look at each one would make the host wait for the GPU.
    best = run(engine.using(check_gradients="later"))
    if engine.has_met_non_finite_gradient():
        return run(engine)
    return best


def _run_apgd(
    state: AttackState,
    index: Tensor,
    start: Tensor,
    loss: Loss,
    target: Tensor,
    steps: int,
    threat: Threat,
    engine: Engine,
) -> BestPoints:
    update = UPDATES[threat.rules(ApgdRules).update](threat, steps)
    logits, losses, gradient = engine.gradient(start, loss, target)
    best = BestPoints(start.clone(), logits.clone())
    point = start.clone()
    active = ApgdIterates(
        index=index,
        row=torch.arange(len(index), device=index.device),
        x=state.x[index],
        target=target,
        point=point,
        previous_point=point,
        gradient=gradient,
        loss=losses,
        best_gradient=gradient.clone(),
        best_loss=losses,
        step=start.new_empty(len(index)),
        increases=torch.zeros_like(index),
        halved=torch.ones_like(index, dtype=torch.bool),
        checkpoint_loss=losses,
        support=torch.zeros_like(index),
    )
    update.initialize(active)
    active = active.without(state.offer(index, point, logits) | state.cannot_move(gradient))
    unjudged: list[tuple[Tensor, Tensor]] = []

    interval = steps_between_verdicts(start.device)
    for steps_done in range(steps):
        if len(unjudged) >= interval:
            active = active.without(_offer_all(state, active.index, unjudged))
            unjudged = []
        if len(active) == 0:
            return best
        if steps_done > 0:
            going_back = update.adapt_step(active, steps_done, best.points)
            if going_back is not None:
                _go_back(active, best, going_back)
        next_point = update.next_point(active, steps_done)
        active.previous_point = active.point
        active.point = next_point
        if steps_done + 1 < steps:
            logits, losses, active.gradient = engine.gradient(active.point, loss, active.target)
        else:  # no step follows the last point, so it needs no gradient
            logits = engine.logits(active.point)
            losses = loss(logits, active.target)
        _record_progress(active, best, logits, losses)
        unjudged.append((active.point, logits))
    if unjudged:
        _offer_all(state, active.index, unjudged)
    return best


def _offer_all(state: AttackState, index: Tensor, iterates: list[tuple[Tensor, Tensor]]) -> Tensor:
    """Offer the points and logits of several steps at once, and return whether each row's image is now broken."""
    if len(iterates) == 1:
        return state.offer(index, *iterates[0])
    points, logits = zip(*iterates, strict=True)
    state.offer(index.repeat(len(iterates)), torch.cat(points), torch.cat(logits))
    return state.broken[index]


def _go_back(active: ApgdIterates, best: BestPoints, marked: Tensor) -> None:
    """Put the marked rows back on their best points."""
    marked = per_image(marked, active.point)
    active.point = best.points[active.row].where(marked, active.point)
    active.gradient = active.best_gradient.where(marked, active.gradient)


def _record_progress(active: ApgdIterates, best: BestPoints, logits: Tensor, losses: Tensor) -> None:
    """Store the present points' losses, and the points themselves where they are the best so far."""
    active.increases = active.increases + (losses > active.loss)
    active.loss = losses
    improved = losses > active.best_loss
    active.best_loss = torch.maximum(active.best_loss, losses)
    every_row = torch.arange(len(active), device=improved.device)
    copy_marked_rows(active.best_gradient, every_row, active.gradient, improved)
    copy_marked_rows(best.points, active.row, active.point, improved)
    copy_marked_rows(best.logits, active.row, logits, improved)
