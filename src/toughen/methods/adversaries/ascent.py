"""The loop of projected gradient ascent that most adversaries share."""

from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks import Stop, ascend, step_size
from toughen.engine import Engine
from toughen.methods.base import Adversary, Climb, Objective, PartSettings
from toughen.methods.step import Batch
from toughen.threats import Threat
from toughen.utils.mps import widened
from toughen.utils.settings import NonNegative

NEAR_CLEAN_STD = 0.001  # the noise of a start just beside the clean image, as in TRADES


class AscentSettings(PartSettings):
    steps: PositiveInt = 10
    """The number of attack steps."""
    step: NonNegative | None = None
    """The step size in pixel units. By default 2.5 radii over the steps, from a quarter to the whole radius."""
    climb: Literal["objective", "ce"] = "objective"
    """The loss that the attack maximises: the one that the objective names, or the cross-entropy."""
    batch_statistics: bool = False
    """Whether to attack in train mode. BatchNorm's running statistics are left alone."""

    def default_step(self, threat: Threat) -> float | None:
        """Return the step size for `threat` when the user gives none, or None for PGD's usual rule."""
        return None

    def completed(self, threat: Threat) -> Self:
        step = self.default_step(threat) if self.step is None else self.step
        return self.model_copy(update={"step": step_size(step, self.steps, threat)})


class GradientAscent[S: AscentSettings](Adversary[S]):
    """Projected gradient ascent. Subclasses differ in where they start and when they stop."""

    counts_steps = True

    @property
    def gradient_steps(self) -> int:
        return self.settings.steps

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        settings = self.settings
        assert settings.step is not None
        engine = engine.using(batch_statistics=settings.batch_statistics)
        climb = Climb.cross_entropy(batch, engine) if settings.climb == "ce" else objective.climb(batch, engine)
        start = self.start(batch, objective, threat)
        ascent = ascend(
            engine,
            self.centre(batch, start),
            start,
            climb.loss,
            climb.target,
            threat,
            steps=settings.steps,
            step=settings.step * self.radius_share(threat),
            stop=self.stop(batch, climb, threat),
            adjust=self.adjust,
        )
        batch.log("backward_passes", widened(ascent.steps).mean())
        return ascent.points

    @abstractmethod
    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        """Return the images from which the ascent starts. The arguments are those of `perturb`."""

    def centre(self, batch: Batch, start: Tensor) -> Tensor:
        """Return the centre of the ball that the ascent from `start` stays in."""
        return batch.clean

    def stop(self, batch: Batch, climb: Climb, threat: Threat) -> Stop | None:
        """Return a test that says before each step which images are finished, or None to take every step.

        Args:
            batch: The batch under attack.
            climb: The loss that is being maximised.
            threat: The threat of this update.
        """
        return None

    def adjust(self, moved: Tensor) -> Tensor:
        """Return the images to project, given those that a step has `moved`."""
        return moved

    def radius_share(self, threat: Threat) -> float:
        """Return the share of the full radius that `threat` has reached during the warm-up."""
        full_radius = self.context.threat.eps
        return threat.eps / full_radius if full_radius > 0 else 0.0
