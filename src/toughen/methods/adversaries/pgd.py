from abc import abstractmethod
from typing import Any, Literal, Self

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks import Stop, ascend, step_size
from toughen.engine import Engine
from toughen.methods.base import Adversary, Climb, Objective, PartSettings
from toughen.methods.step import Batch
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.settings import NonNegative, format_number

NEAR_CLEAN_STD = 0.001


class AscentSettings(PartSettings):
    steps: PositiveInt = 10
    step: NonNegative | None = None  # in pixel units, at the full radius
    climb: Literal["objective", "ce"] = "objective"
    batch_statistics: bool = False  # attack in train mode

    def default_step(self, threat: Threat) -> float | None:
        return None

    def completed(self, threat: Threat) -> Self:
        step = self.default_step(threat) if self.step is None else self.step
        return self.model_copy(update={"step": step_size(step, self.steps, threat)})


class PgdSettings(AscentSettings):
    start: Literal["auto", "uniform", "gaussian", "clean"] = "auto"

    def completed(self, threat: Threat) -> Self:
        settings = super().completed(threat)
        if 2 * (step := settings.step or 0) * self.steps < threat.eps:
            raise ToughenError(
                f"{self.steps} steps of {format_number(step)} cannot cross half of the radius "
                f"{format_number(threat.eps)}; set a longer step or more steps."
            )
        return settings


class Ascending[S: AscentSettings](Adversary[S]):
    """Projected gradient ascent. Its kinds differ in where they start and when they stop."""

    counts_steps = True

    @property
    def gradient_steps(self) -> int:
        return self.settings.steps

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        assert self.settings.step is not None
        engine = engine.using(batch_statistics=self.settings.batch_statistics)
        climb = (
            Climb.cross_entropy(batch, engine) if self.settings.climb == "ce" else objective.climb(batch, engine)
        )
        start = self.start(batch, objective, threat)
        ascent = ascend(
            engine,
            self.centre(batch, start),
            start,
            *climb,
            threat,
            steps=self.settings.steps,
            step=self.settings.step * self.warmed(threat),
            stop=self.stop(batch, climb, threat),
            adjust=self.adjust,
        )
        batch.log("backward_passes", ascent.steps.double().mean())
        return ascent.points

    @abstractmethod
    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor: ...

    def centre(self, batch: Batch, start: Tensor) -> Tensor:
        """Of the ball that the ascent stays in."""
        return batch.clean

    def stop(self, batch: Batch, climb: Climb, threat: Threat) -> Stop | None:
        return None

    def adjust(self, moved: Tensor) -> Tensor:
        """Applied after each step, before the projection."""
        return moved

    def warmed(self, threat: Threat) -> float:
        """The share of the full radius that `threat` has reached."""
        return threat.eps / (self.context.threat.eps or 1)


class Pgd[S: PgdSettings](Ascending[S]):
    """Projected gradient ascent for a fixed number of steps (Madry et al. 2018)."""

    settings_type = PgdSettings

    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        x, start = batch.clean, self.settings.start
        if start == "gaussian" or (start == "auto" and objective.near_clean):
            return threat.project(x, self.jitter(x, NEAR_CLEAN_STD))
        return x if start == "clean" else threat.sample(x, self.context.generator)

    def jitter(self, x: Tensor, std: float) -> Tensor:
        return torch.empty_like(x).normal_(0, std, generator=self.context.generator).add_(x)
