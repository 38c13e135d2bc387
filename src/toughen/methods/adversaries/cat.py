"""CAT, curriculum adversarial training."""

from typing import Any

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from toughen.attacks import ascend
from toughen.engine import Engine
from toughen.methods.base import Adversary, Context, EpochEnd, Objective, PartSettings
from toughen.methods.step import Batch, Needs
from toughen.threats import Threat
from toughen.utils.modules import snapshot
from toughen.utils.settings import Share


class CatSettings(PartSettings):
    levels: PositiveInt = 7
    """The highest level, which is the most attack steps."""
    ramp: Share = 0.25
    """The share of the run over which the level rises."""
    patience: NonNegativeInt = 0
    """Above 0, the paper's rule replaces `ramp`: once validation accuracy under attack has stalled for this many
    epochs, the level's best weights return and the level rises.
    """
    fitted: Share = 0.9
    """With `patience`, the training accuracy that must be passed before the level rises."""


class Cat(Adversary[CatSettings]):
    """Curriculum adversarial training: each batch mixes attacks of 0 to k steps, and k rises (Cai et al. 2018)."""

    settings_type = CatSettings
    stored = ("level", "best_accuracy", "best_weights", "stalled")
    level: int
    best_accuracy: float
    best_weights: dict[str, Tensor]
    stalled: int  # epochs since the level's best validation accuracy

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False, validation=self.settings.patience > 0)

    @property
    def gradient_steps(self) -> int:
        return self.settings.levels

    def setup(self, context: Context) -> None:
        self._begin_level(0)

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        if not self.settings.patience:
            self.level = self._scheduled_level(batch.progress)
        batch.log("level", self.level)
        x = batch.clean
        if self.level == 0:
            return x

        # The batch is cut into groups, and group j takes j steps. Each round attacks one group fewer.
        groups = self.level + 1
        first_rows = [len(x) * group // groups for group in range(1, groups)]
        step_sizes = self._draw_step_sizes(x, threat)
        loss, target = objective.climb(batch, engine)
        clean_rows = first_rows[0]
        points = torch.cat([x[:clean_rows], threat.sample(x[clean_rows:], self.context.generator)])
        for first_row in first_rows:
            rows = slice(first_row, None)
            ascent = ascend(
                engine, x[rows], points[rows], loss, target[rows], threat, steps=1, step=step_sizes[rows]
            )
            points[rows] = ascent.points
        return points

    def _scheduled_level(self, progress: float) -> int:
        if progress >= self.settings.ramp:
            return self.settings.levels
        return int(self.settings.levels * progress / self.settings.ramp)

    def _draw_step_sizes(self, x: Tensor, threat: Threat) -> Tensor:
        """Return each image's step size. Group j has 2 * eps / j, times one random factor from 1 to 10 / j."""
        groups = self.level + 1
        row_numbers = torch.arange(1, len(x) + 1, device=x.device)
        group = (row_numbers * groups - 1) // len(x)
        steps = group.clamp(min=1)  # group 0 takes no step, so its size does not matter
        uniform = x.new_empty(groups).uniform_(generator=self.context.generator)
        factors = uniform[group] * (10 / steps - 1) + 1
        return 2 * threat.eps / steps * factors

    def end_epoch(self, end: EpochEnd) -> None:
        settings = self.settings
        if not settings.patience or self.level == settings.levels:
            return
        accuracy = end.accuracy(f"pgd-{self.level}" if self.level else "")
        if accuracy > self.best_accuracy:
            self.best_accuracy = accuracy
            self.best_weights = snapshot(self.context.model)
            self.stalled = 0
        else:
            self.stalled += 1
        if self.stalled >= settings.patience and end.means["train_accuracy"] > settings.fitted:
            self.context.model.load_state_dict(self.best_weights)
            self._begin_level(self.level + 1)

    def _begin_level(self, level: int) -> None:
        self.level = level
        self.best_accuracy = -1.0
        self.best_weights = {}
        self.stalled = 0
