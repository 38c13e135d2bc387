"""PGD, the default adversary."""

from typing import Any, Literal, Self

import torch
from torch import Tensor

from toughen.methods.adversaries.ascent import NEAR_CLEAN_STD, AscentSettings, GradientAscent
from toughen.methods.base import Objective
from toughen.methods.step import Batch
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.settings import format_number

Start = Literal["auto", "uniform", "gaussian", "clean"]


class PgdSettings(AscentSettings):
    start: Start = "auto"
    """Where the attack starts: anywhere in the ball (`uniform`), just beside the image (`gaussian`) or on it
    (`clean`). `auto` is `uniform` for the objectives `ce` and `alp`, and otherwise `gaussian`.
    """

    def completed(self, threat: Threat) -> Self:
        settings = super().completed(threat)
        assert settings.step is not None
        if 2 * settings.step * settings.steps < threat.eps:
            raise ToughenError(
                f"{settings.steps} steps of {format_number(settings.step)} cannot cross half of the radius "
                f"{format_number(threat.eps)}; set a longer step or more steps."
            )
        return settings


class Pgd[S: PgdSettings](GradientAscent[S]):
    """Projected gradient ascent for a fixed number of steps (Madry et al. 2018)."""

    settings_type = PgdSettings

    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        x = batch.clean
        start = self.settings.start
        if start == "auto":
            start = "gaussian" if objective.near_clean else "uniform"
        if start == "gaussian":
            return threat.project(x, self.add_noise(x, NEAR_CLEAN_STD))
        if start == "uniform":
            return threat.sample(x, self.context.generator)
        return x

    def add_noise(self, x: Tensor, std: float) -> Tensor:
        """Return `x` plus Gaussian noise of deviation `std`, from the part's own generator."""
        return torch.empty_like(x).normal_(0, std, generator=self.context.generator).add_(x)
