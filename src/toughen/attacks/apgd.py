"""Auto-PGD: PGD that sets its own step (Croce and Hein 2020), and its form for l1 (Croce and Hein 2021)."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks.active_set import Rows
from toughen.attacks.attack_state import AttackState
from toughen.attacks.losses import likely_targets, log_odds, targeted_ratio
from toughen.engine import Engine, Loss
from toughen.threats import Threat, per_image
from toughen.utils.settings import Settings


class ApgdOptions(Settings):
    steps: PositiveInt = 100
    restarts: PositiveInt | None = None  # 1, or 5 under l1


class TargetedOptions(Settings):
    steps: PositiveInt = 100
    targets: PositiveInt | None = None  # 9, or 5 for APGD under l1


class Peak(NamedTuple):
    """Where each row's loss was highest."""

    points: Tensor
    logits: Tensor


@dataclass
class _State(Rows):
    row: Tensor
    x: Tensor
    target: Tensor
    point: Tensor
    gradient: Tensor
    loss: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    step: Tensor
    previous: Tensor  # point
    rises: Tensor  # of the loss since the last check
    halved: Tensor  # at the last check
    at_check: Tensor  # the best loss then; under l1, the number of changed pixels


class _Momentum:
    """The rule for l-inf and l2."""

    def __init__(self, threat: Threat, steps: int) -> None:
        self.threat, self.windows = threat, {}
        window, at = max(int(0.22 * steps), 1), 0
        while (at := at + window) <= steps:
            self.windows[at] = window
            window = max(window - max(int(0.03 * steps), 1), int(0.06 * steps), 1)

    def begin(self, state: _State) -> None:
        state.step.fill_(2 * self.threat.eps)

    def move(self, state: _State, done: int) -> Tensor:
        direction = self.threat.geometry.direction(state.gradient)
        ahead = self.threat.project(state.x, state.point.addcmul(per_image(state.step, state.x), direction))
        if done == 0:
            return ahead
        # x + 0.75 * (ahead - x) + 0.25 * (x - previous)
        blend = state.point.mul(0.5).add_(ahead, alpha=0.75).add_(state.previous, alpha=-0.25)
        return self.threat.project(state.x, blend)

    def check(self, state: _State, done: int, peak: Peak) -> Tensor | None:
        """Adapt the step, and tell which rows go back to their best point."""
        if done not in self.windows:
            return None
        stalled = ~state.halved & (state.at_check >= state.best_loss)
        state.halved = (state.rises <= 0.75 * self.windows[done]) | stalled
        state.step = state.step.where(~state.halved, state.step / 2)
        state.rises, state.at_check = torch.zeros_like(state.rises), state.best_loss.clone()
        return state.halved


class _Sparse:
    """The rule for l1: move only the steepest pixels, as many as two thirds of those already changed."""

    def __init__(self, threat: Threat, steps: int) -> None:
        self.threat, self.window = threat, max(int(0.04 * steps), 1)

    def begin(self, state: _State) -> None:
        state.step.fill_(self.threat.eps)
        changed = (state.point != state.x).flatten(1).sum(1)
        state.at_check = changed.where(changed > 0, math.ceil(min(state.x[0].numel(), 8 * self.threat.eps)))

    def move(self, state: _State, done: int) -> Tensor:
        gradient, counts = state.gradient.flatten(1), (state.at_check / 1.5).ceil().clamp(min=1)
        steepest = gradient.abs().topk(int(counts.max())).indices
        signs = gradient.gather(1, steepest).sign_()
        signs *= torch.arange(signs.shape[1], device=signs.device) < counts[:, None]
        signs *= (state.step / signs.abs().sum(1).clamp(min=1))[:, None]
        return self.threat.project(state.x, state.point.flatten(1).scatter_add(1, steepest, signs).view_as(state.x))

    def check(self, state: _State, done: int, peak: Peak) -> Tensor | None:
        if done % self.window:
            return None
        changed = (peak.points[state.row] != state.x).flatten(1).sum(1)
        sparser, state.at_check = changed < 0.95 * state.at_check, changed
        state.step = (state.step / 1.5).clamp(min=self.threat.eps / 10).where(~sparser, self.threat.eps)
        return sparser


def climb(
    search: AttackState,
    engine: Engine,
    index: Tensor,
    start: Tensor,
    loss: Loss,
    target: Tensor,
    steps: int,
    threat: Threat,
) -> Peak:
    """One run of APGD. A row leaves as soon as its image is broken, by it or by another row."""
    rule = (_Sparse if threat.norm == "l1" else _Momentum)(threat, steps)
    logits, losses, gradient = engine.gradient(start, loss, target)
    peak, point, row = (
        Peak(start.clone(), logits.clone()),
        start.clone(),
        torch.arange(len(index), device=index.device),
    )
    state = _State(
        *(index, row, search.x[index], target, point, gradient, losses, gradient.clone(), losses),
        step=start.new_empty(len(index)),
        previous=point,
        rises=torch.zeros_like(index),
        halved=torch.ones_like(index, dtype=torch.bool),
        at_check=losses,
    )
    rule.begin(state)
    for done in range(steps + 1):
        state = state.without(search.offer(state.index, state.point, logits))
        if len(state) == 0 or done == steps:
            break
        if done and (back := rule.check(state, done, peak)) is not None:
            state.point[back], state.gradient[back] = peak.points[state.row[back]], state.best_gradient[back]
        state.previous, state.point = state.point, rule.move(state, done)
        if done + 1 < steps:
            logits, losses, state.gradient = engine.gradient(state.point, loss, state.target)
        else:  # nothing follows the last point, so it needs no gradient
            logits = engine.logits(state.point)
            losses = loss(logits, state.target)
        state.rises, state.loss = state.rises + (losses > state.loss), losses
        better = (losses > state.best_loss).nonzero()[:, 0]
        state.best_loss = torch.maximum(state.best_loss, losses)
        state.best_gradient.index_copy_(0, better, state.gradient.index_select(0, better))
        peak.points.index_copy_(0, state.row[better], state.point.index_select(0, better))
        peak.logits[state.row[better]] = logits[better]
    return peak


def apgd(search: AttackState, engine: Engine, index: Tensor, loss: Loss, target: Tensor, steps: int) -> Peak:
    """APGD from its random start. Under l1 it works inwards, from three and two times the radius."""
    threat, x = search.threat, search.x[index]
    noise = x.new_empty(x.shape)
    if threat.norm == "linf":
        noise.uniform_(-1, 1, generator=search.generator)
    else:
        noise.normal_(generator=search.generator)
    if threat.norm != "l1":
        start = (x + threat.eps * threat.geometry.unit(noise)).clamp_(0, 1)
        return climb(search, engine, index, start, loss, target, steps, threat)
    start, outer = x + noise, int(0.3 * steps)
    for wider in (threat.scaled(3), threat.scaled(2)):
        start = climb(search, engine, index, wider.project(x, start), loss, target, outer, wider).points
    return climb(search, engine, index, threat.project(x, start), loss, target, steps - 2 * outer, threat)


def _attempt(search: AttackState, index: Tensor, loss: Loss, target: Tensor, steps: int) -> None:
    search.judge(index, apgd(search, search.engine, index, loss, target, steps).points)


def apgd_ce(search: AttackState, options: ApgdOptions, loss: Loss = log_odds) -> None:
    for _ in range(options.restarts or (5 if search.threat.norm == "l1" else 1)):
        if len(index := search.standing()):
            _attempt(search, index, search.aimed(loss), search.y[index], options.steps)


def target_rounds(search: AttackState, count: int) -> Iterator[tuple[Tensor, Tensor]]:
    """The standing images and their pairs (y, a wrong class), for the likeliest classes in turn.

    Where few images stand, several turns go together, since a small batch wastes the device.
    """
    logits = search.engine.using(float32=True).logits(search.x)
    targets = likely_targets(logits, search.y, count).T
    while len(targets) and len(index := search.standing()):
        together = max(1, search.engine.chunk // len(index))
        now, targets = targets[:together, index], targets[together:]
        index = index.repeat(len(now))
        yield index, torch.stack([search.y[index], now.flatten()], 1)


def apgd_targeted(search: AttackState, options: TargetedOptions) -> None:
    for index, pairs in target_rounds(search, options.targets or (5 if search.threat.norm == "l1" else 9)):
        _attempt(search, index, targeted_ratio, pairs, options.steps)
