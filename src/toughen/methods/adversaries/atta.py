from typing import Any, Literal, Self

import torch
from pydantic import NonNegativeInt, PositiveInt
from torch import Tensor

from toughen.methods.adversaries.pgd import NEAR_CLEAN_STD, Ascending, AscentSettings
from toughen.methods.base import Context, EpochEnd, Objective
from toughen.methods.step import Batch, Step
from toughen.threats import PHOTO_RADII, Threat


class AttaSettings(AscentSettings):
    steps: PositiveInt = 1
    climb: Literal["objective", "ce"] = "ce"
    reset: NonNegativeInt | None = None  # epochs between fresh starts; 0 is never

    def completed(self, threat: Threat) -> Self:
        # At a large radius, an epoch of fresh, weak attacks undoes the robustness. The authors' MNIST has none.
        default = 10 if threat.eps <= 2 * PHOTO_RADII[threat.norm] else 0
        return super().completed(threat).model_copy(update={"reset": default if self.reset is None else self.reset})

    def default_step(self, threat: Threat) -> float:
        return threat.eps * max(0.25, 0.5 / self.steps)


class Atta(Ascending[AttaSettings]):
    """Each image's attack goes on from where it ended in the last epoch (Zheng et al. 2020).

    Perturbations live on the padded canvas, and are cropped and mirrored as their images are.
    """

    settings_type = AttaSettings
    stored = ("canvases",)

    def setup(self, context: Context) -> None:
        channels, *sides = context.example.shape[1:]
        shape = (context.images, channels, *(side + 2 * context.padding for side in sides))
        refusal = "atta keeps a perturbation for each image, so use fewer or smaller images, or fast"
        self.canvases = context.store(shape, torch.float16, refusal)
        self._reset()

    def start(self, batch: Batch, objective: Objective[Any], threat: Threat) -> Tensor:
        return threat.project(batch.clean, batch.clean + batch.view.read(self.canvases[batch.index]))

    def after_update(self, step: Step) -> None:
        batch, first = step.batch, slice(None, None, step.batch.views)  # one view of an image is carried on
        canvases = self.canvases[batch.index]
        batch.view.write(canvases, (step.adversarial_images - batch.clean).half())
        joined = self.context.ranks.joined  # any rank may get the image next
        self.canvases[joined(batch.index[first])] = joined(canvases[first])

    def end_epoch(self, end: EpochEnd) -> None:
        if self.settings.reset and end.epoch % self.settings.reset == 0:
            self._reset()

    def _reset(self) -> None:
        self.canvases.normal_(0, NEAR_CLEAN_STD, generator=self.context.generator)
