"""APGD's two update rules, each with its own step size schedule. A norm's `ApgdRules` names the one it takes."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import torch
from torch import Tensor

from toughen.attacks.active_set import ActiveSet
from toughen.threats import Threat, per_image


@dataclass
class ApgdIterates(ActiveSet):
    """The working tensors of one APGD run."""

    row: Tensor  # the position in the run's first batch
    x: Tensor
    target: Tensor
    point: Tensor
    previous_point: Tensor
    gradient: Tensor
    loss: Tensor
    best_gradient: Tensor
    best_loss: Tensor
    step: Tensor
    increases: Tensor  # how often the loss has risen since the last checkpoint
    halved: Tensor  # whether the last checkpoint halved the step
    checkpoint_loss: Tensor  # the best loss at the last checkpoint
    support: Tensor  # the number of changed pixels at the last checkpoint


class Update(ABC):
    """How one APGD run of `steps` steps moves its points and adapts its step size."""

    def __init__(self, threat: Threat, steps: int) -> None:
        self.threat = threat
        self.steps = steps

    @abstractmethod
    def initialize(self, active: ApgdIterates) -> None:
        """Set the first step size."""

    @abstractmethod
    def next_point(self, active: ApgdIterates, steps_done: int) -> Tensor:
        """Return each row's next point, inside the threat."""

    @abstractmethod
    def adapt_step(self, active: ApgdIterates, steps_done: int, best_points: Tensor) -> Tensor | None:
        """Adapt the step size, and return which rows go back to their best point; None between checkpoints."""


class MomentumUpdate(Update):
    """Steps with momentum, halved at checkpoints where the loss has stopped rising (Croce and Hein 2020)."""

    def __init__(self, threat: Threat, steps: int) -> None:
        super().__init__(threat, steps)
        self.interval_ending_at: dict[int, int] = {}
        interval = max(int(0.22 * steps), 1)
        shortening = max(int(0.03 * steps), 1)
        shortest = max(int(0.06 * steps), 1)
        checkpoint = interval
        while checkpoint <= steps:
            self.interval_ending_at[checkpoint] = interval
            interval = max(interval - shortening, shortest)
            checkpoint += interval

    def initialize(self, active: ApgdIterates) -> None:
        active.step.fill_(2 * self.threat.eps)

    def next_point(self, active: ApgdIterates, steps_done: int) -> Tensor:
        direction = self.threat.geometry.direction(active.gradient)
        ahead = self.threat.project(active.x, active.point.addcmul(per_image(active.step, active.x), direction))
        if steps_done == 0:
            return ahead
        # point + 0.75 * (ahead - point) + 0.25 * (point - previous_point)
        blend = active.point.mul(0.5).add_(ahead, alpha=0.75).add_(active.previous_point, alpha=-0.25)
        return self.threat.project(active.x, blend)

    def adapt_step(self, active: ApgdIterates, steps_done: int, best_points: Tensor) -> Tensor | None:
        if steps_done not in self.interval_ending_at:
            return None
        oscillating = active.increases <= 0.75 * self.interval_ending_at[steps_done]
        stalled = ~active.halved & (active.checkpoint_loss >= active.best_loss)
        active.halved = oscillating | stalled
        active.step = active.step.where(~active.halved, active.step / 2)
        active.increases = torch.zeros_like(active.increases)
        active.checkpoint_loss = active.best_loss.clone()
        return active.halved


class SparseUpdate(Update):
    """Moves only the steepest pixels, two thirds as many as have changed already (Croce and Hein 2021)."""

    def initialize(self, active: ApgdIterates) -> None:
        active.step.fill_(self.threat.eps)
        changed = (active.point != active.x).flatten(1).sum(1)
        from_clean_image = math.ceil(min(active.x[0].numel(), 8 * self.threat.eps))
        active.support = changed.where(changed > 0, from_clean_image)

    def next_point(self, active: ApgdIterates, steps_done: int) -> Tensor:
        gradient = active.gradient.flatten(1)
        counts = (active.support / 1.5).ceil().clamp(min=1)
        most_moves = int(counts.max()) if counts.is_cpu else gradient.shape[1]  # the host must not wait for a GPU
        steepest = gradient.abs().topk(most_moves).indices
        moves = gradient.gather(1, steepest).sign_()
        moves *= torch.arange(moves.shape[1], device=moves.device) < counts[:, None]
        moves *= (active.step / moves.abs().sum(1).clamp(min=1))[:, None]
        moved = active.point.flatten(1).scatter_add(1, steepest, moves)
        return self.threat.project(active.x, moved.view_as(active.x))

    def adapt_step(self, active: ApgdIterates, steps_done: int, best_points: Tensor) -> Tensor | None:
        interval = max(int(0.04 * self.steps), 1)
        if steps_done % interval != 0:
            return None
        changed = (best_points[active.row] != active.x).flatten(1).sum(1)
        sparser = changed < 0.95 * active.support
        active.support = changed
        smaller_step = (active.step / 1.5).clamp(min=self.threat.eps / 10)
        active.step = smaller_step.where(~sparser, self.threat.eps)
        return sparser


UPDATES: dict[str, type[Update]] = {"momentum": MomentumUpdate, "sparse": SparseUpdate}
