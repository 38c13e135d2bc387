"""ATTA, adversarial training with transferable adversarial examples."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt
from torch import Tensor

from toughen.engine import Engine
from toughen.methods.adversaries.ascent import NEAR_CLEAN_STD, AscentSettings, GradientAscent
from toughen.methods.adversaries.canvases import make_canvases, read_canvases, write_canvases
from toughen.methods.base import Context, EpochEnd, Objective
from toughen.methods.step import Batch, Step
from toughen.threats import Threat
from toughen.utils.settings import NonNegative, Number


class AttaSettings(AscentSettings):
    steps: PositiveInt = 1
    step: NonNegative | None = None
    """The step size in pixel units. By default half the radius for one step, and a quarter for more."""
    climb: Literal["objective", "ce"] = "ce"
    reset: NonNegativeInt | None = None
    """The epochs between fresh starts, or 0 for none. By default 10, and 0 at a radius as large as MNIST's."""
    overshoot: Annotated[Number, Field(ge=1, le=2)] = 1.0
    """The attack's radius and step, as a multiple of the usual ones. It is from 1, as in the paper, to 2."""

    def completed(self, threat: Threat) -> Self:
        reset = self.reset
        if reset is None:
            # At a large radius, an epoch of fresh, weak attacks undoes the robustness.
            # The authors never reset on MNIST either.
            is_large_radius = threat.eps > 2 * threat.geometry.usual_radius
            reset = 0 if is_large_radius else 10
        return super().completed(threat).model_copy(update={"reset": reset})

    def default_step(self, threat: Threat) -> float:
        return threat.eps * max(0.25, 0.5 / self.steps)


class Atta(GradientAscent[AttaSettings]):
    """Each image's attack goes on from where it ended in the last epoch (Zheng et al. 2020)."""

    settings_type = AttaSettings
    stored = ("canvases",)

    def setup(self, context: Context) -> None:
        self.canvases = make_canvases(context, self.name)
        self._reset()

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        return super().perturb(batch, engine, objective, threat.scaled(self.settings.overshoot))

    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        return threat.project(batch.clean, batch.clean + read_canvases(self.canvases, batch))

    def after_update(self, step: Step) -> None:
        write_canvases(self.canvases, step.batch, step.adversarial_images - step.batch.clean, self.context.ranks)

    def end_epoch(self, end: EpochEnd) -> None:
        if self.settings.reset and end.epoch % self.settings.reset == 0:
            self._reset()

    def _reset(self) -> None:
        self.canvases.normal_(0, NEAR_CLEAN_STD, generator=self.context.generator)
