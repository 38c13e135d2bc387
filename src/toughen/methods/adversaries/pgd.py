from typing import Any, Literal, Self, TypeVar

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks import Stop, ascend, step_size
from toughen.engine import Engine
from toughen.errors import ToughenError
from toughen.methods.parts import Adversary, Objective, PartSettings
from toughen.methods.step import Batch
from toughen.settings import NonNegative, format_number
from toughen.threats import Threat

_NEAR_CLEAN_STD = 0.001


class PgdSettings(PartSettings):
    steps: PositiveInt = 10
    step: NonNegative | None = None  # in pixel units, at the full radius
    start: Literal["auto", "uniform", "gaussian", "clean"] = "auto"
    batch_statistics: bool = False  # attack in train mode

    def completed(self, threat: Threat) -> Self:
        step = step_size(self.step, self.steps, threat)
        if 2 * step * self.steps < threat.eps:
            raise ToughenError(
                f"{self.steps} steps of {format_number(step)} cannot cross half of the radius "
                f"{format_number(threat.eps)}; set a longer step or more steps."
            )
        return self.model_copy(update={"step": step})


S = TypeVar("S", bound=PgdSettings)


class Pgd(Adversary[S]):
    """Projected gradient ascent for a fixed number of steps (Madry et al. 2018)."""

    name = "pgd"
    settings_type = PgdSettings

    @property
    def gradient_steps(self) -> int:
        return self.settings.steps

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        assert self.settings.step is not None
        engine = engine.using(batch_statistics=self.settings.batch_statistics)
        climb = objective.climb(batch, engine)
        ascent = ascend(
            engine,
            batch.clean,
            self._start(batch.clean, threat, climb.near_clean),
            climb.loss,
            climb.target,
            threat,
            steps=self.settings.steps,
            step=self.settings.step * threat.eps / (self.context.threat.eps or 1),
            stop=self.stop(batch),
            adjust=self.adjust,
        )
        batch.log("backward_passes", ascent.steps.double().mean())
        return ascent.points

    def stop(self, batch: Batch) -> Stop | None:
        return None

    def adjust(self, moved: Tensor) -> Tensor:
        """Applied after each step, before the projection."""
        return moved

    def jitter(self, x: Tensor, std: float) -> Tensor:
        return torch.empty_like(x).normal_(0, std, generator=self.context.generator).add_(x)

    def _start(self, x: Tensor, threat: Threat, near_clean: bool) -> Tensor:
        start = self.settings.start
        if start == "gaussian" or (start == "auto" and near_clean):
            return threat.project(x, self.jitter(x, _NEAR_CLEAN_STD))
        return x if start == "clean" else threat.sample(x, self.context.generator)
