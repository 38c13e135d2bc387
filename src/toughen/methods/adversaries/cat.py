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
    levels: PositiveInt = 7  # the highest
    ramp: Share = 0.25  # the share of the run over which the level rises
    patience: NonNegativeInt = 0  # if set, the paper's rule: the level rises after this many stalled epochs
    fitted: Share = 0.9  # and only above this training accuracy


class Cat(Adversary[CatSettings]):
    """Curriculum adversarial training: each batch mixes attacks of 0 to k steps, and k rises (Cai et al. 2018)."""

    settings_type = CatSettings
    stored = ("level", "best_accuracy", "best_weights", "stalled")
    level: int
    best_accuracy: float
    best_weights: dict[str, Tensor]
    stalled: int  # epochs

    @property
    def needs(self) -> Needs:
        return Needs(clean_gradient=False, validation=self.settings.patience > 0)

    @property
    def gradient_steps(self) -> int:
        return self.settings.levels

    def setup(self, context: Context) -> None:
        self._begin_level(0)

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        settings, x, generator = self.settings, batch.clean, self.context.generator
        if not settings.patience:
            rising = batch.progress < settings.ramp
            self.level = int(settings.levels * batch.progress / settings.ramp) if rising else settings.levels
        # Part j starts at row edges[j] and takes j steps. The last part takes the remainder.
        edges = [len(x) * part // (self.level + 1) for part in range(self.level + 1)]
        batch.log("level", self.level)
        if self.level == 0:
            return x
        steps = (
            torch.arange(1, len(x) + 1, device=x.device)
            .mul_(self.level + 1)
            .sub_(1)
            .div(len(x), rounding_mode="floor")
        )
        factors = (
            x.new_empty(self.level + 1).uniform_(generator=generator)[steps] * (10 / steps.clamp(min=1) - 1) + 1
        )
        sizes = 2 * threat.eps / steps.clamp(min=1) * factors
        loss, target = objective.climb(batch, engine)
        points = torch.cat([x[: edges[1]], threat.sample(x[edges[1] :], generator)])
        for rows in (slice(edge, None) for edge in edges[1:]):
            points[rows] = ascend(
                engine, x[rows], points[rows], loss, target[rows], threat, steps=1, step=sizes[rows]
            ).points
        return points

    def end_epoch(self, end: EpochEnd) -> None:
        if not self.settings.patience or self.level == self.settings.levels:
            return
        model, accuracy = self.context.model, end.accuracy(f"pgd-{self.level}" if self.level else "")
        self.stalled += 1
        if accuracy > self.best_accuracy:
            self.best_accuracy, self.best_weights, self.stalled = accuracy, snapshot(model), 0
        if self.stalled >= self.settings.patience and end.means["train_accuracy"] > self.settings.fitted:
            model.load_state_dict(self.best_weights)
            self._begin_level(self.level + 1)

    def _begin_level(self, level: int) -> None:
        self.level, self.best_accuracy, self.best_weights, self.stalled = level, -1.0, {}, 0
