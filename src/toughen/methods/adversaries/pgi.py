"""FGSM-PGI, FGSM with a prior-guided initialisation."""

from typing import Any, ClassVar

import torch
from pydantic import NonNegativeInt
from torch import Tensor
from torch.nn.functional import mse_loss

from toughen.engine import Engine
from toughen.methods.adversaries.canvases import make_canvases, read_canvases, write_canvases
from toughen.methods.base import Adversary, Context, EpochEnd, Objective, PartSettings
from toughen.methods.step import Batch, Step
from toughen.threats import Threat
from toughen.utils.settings import NonNegative, Share


class PgiSettings(PartSettings):
    weight: NonNegative = 10.0
    """The weight of the squared distance between the logits before and after the step."""
    decay: Share = 0.3
    """The share of an image's gradient momentum that is carried into the next epoch."""
    reset: NonNegativeInt = 40
    """The epochs between fresh starts, or 0 for none."""


class Pgi(Adversary[PgiSettings]):
    """FGSM-PGI: one step from where the momentum of earlier epochs has led (Jia et al. 2022).

    The loss gains weight * mean((z' - z0)^2), where z0 are the logits at the start.
    """

    settings_type = PgiSettings
    stored = ("perturbations", "momenta")
    extra_passes = 1
    defaults_of_others: ClassVar = {"ce": {"smoothing": 0.4}}

    def setup(self, context: Context) -> None:
        self.perturbations = make_canvases(context, self.name)
        self.momenta = make_canvases(context, self.name)
        self._reset()

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        x = batch.clean
        engine = engine.using(batch_statistics=True)
        self._start = threat.project(x, x + read_canvases(self.perturbations, batch))
        gradient = engine.gradient(self._start, *objective.climb(batch, engine)).gradient

        size = gradient.abs().mean((1, 2, 3), keepdim=True).clamp(min=torch.finfo(gradient.dtype).tiny)
        momentum = gradient / size + self.settings.decay * read_canvases(self.momenta, batch)
        largest = torch.finfo(self.momenta.dtype).max
        self._momentum = momentum.clamp(-largest, largest)
        self._next_start = threat.project(x, threat.step(self._start, momentum, threat.eps))
        return threat.project(x, threat.step(self._start, gradient, threat.eps))

    def loss(self, step: Step) -> Tensor:
        start_logits = step.model_pass(self._start, "start", track_statistics=False).logits
        return self.settings.weight * mse_loss(step.adversarial.logits, start_logits)

    def after_update(self, step: Step) -> None:
        batch = step.batch
        write_canvases(self.perturbations, batch, self._next_start - batch.clean, self.context.ranks)
        write_canvases(self.momenta, batch, self._momentum, self.context.ranks)

    def end_epoch(self, end: EpochEnd) -> None:
        if self.settings.reset and end.epoch % self.settings.reset == 0:
            self._reset()

    def _reset(self) -> None:
        """Start each image far out in a random direction, which under l-inf is projected onto a corner."""
        self.perturbations.normal_(generator=self.context.generator).sign_()
        self.momenta.zero_()
