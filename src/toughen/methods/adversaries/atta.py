"""ATTA, adversarial training with transferable adversarial examples."""

from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from toughen.methods.adversaries.ascent import NEAR_CLEAN_STD, AscentSettings, GradientAscent
from toughen.methods.base import Context, EpochEnd, Objective
from toughen.methods.step import Batch, Step
from toughen.threats import Threat
from toughen.utils.settings import NonNegative


class AttaSettings(AscentSettings):
    steps: PositiveInt = 1
    step: NonNegative | None = None
    """The step size in pixel units. By default half the radius for one step, and a quarter for more."""
    climb: Literal["objective", "ce"] = "ce"
    reset: NonNegativeInt | None = None
    """The epochs between fresh starts, or 0 for none. By default 10, and 0 at a radius as large as MNIST's."""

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
    """Each image's attack goes on from where it ended in the last epoch (Zheng et al. 2020).

    Perturbations live on the padded canvas, and are cropped and mirrored as their images are.
    """

    settings_type = AttaSettings
    stored = ("canvases",)

    def setup(self, context: Context) -> None:
        channels, height, width = context.example.shape[1:]
        border = 2 * context.padding
        shape = (context.images, channels, height + border, width + border)
        advice = "atta keeps a perturbation for each image, so use fewer or smaller images, or fast"
        self.canvases = context.store(shape, torch.float16, advice)
        self._reset()

    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        perturbations = batch.view.read(self.canvases[batch.index])
        return threat.project(batch.clean, batch.clean + perturbations)

    def after_update(self, step: Step) -> None:
        batch = step.batch
        canvases = self.canvases[batch.index]
        batch.view.write(canvases, (step.adversarial_images - batch.clean).half())
        # Only an image's first view is carried on. Every rank stores it, as any may get the image next.
        first_views = slice(None, None, batch.views)
        ranks = self.context.ranks
        index = ranks.joined(batch.index[first_views])
        # A batch may hold an image twice. Both writes must then be equal, as their order is not fixed.
        first_copies = (index[:, None] == index).int().argmax(1)
        self.canvases[index] = ranks.joined(canvases[first_views])[first_copies]

    def end_epoch(self, end: EpochEnd) -> None:
        if self.settings.reset and end.epoch % self.settings.reset == 0:
            self._reset()

    def _reset(self) -> None:
        self.canvases.normal_(0, NEAR_CLEAN_STD, generator=self.context.generator)
