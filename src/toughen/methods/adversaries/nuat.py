"""NuAT, nuclear-norm adversarial training."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from toughen.engine import Engine
from toughen.methods.base import Adversary, Climb, Objective, PartSettings
from toughen.methods.step import Batch, Needs, Step
from toughen.threats import Threat
from toughen.utils.settings import NonNegative

# Each multiplies a small singular value by 15/8, so these reach all above 1e-5 of the matrix's norm.
_NEWTON_SCHULZ_ITERATIONS = 22


def nuclear_gradient(matrix: Tensor) -> Tensor:
    """Return U V' of the matrix U S V', which is the gradient of its nuclear norm, the sum of S.

    It is found by Newton-Schulz iteration, as a singular value decomposition makes the host wait for a GPU.
    """
    if matrix.shape[0] < matrix.shape[1]:
        return nuclear_gradient(matrix.T).T
    x = matrix.detach()
    x = x / torch.linalg.vector_norm(x).clamp(min=1e-20)
    for _ in range(_NEWTON_SCHULZ_ITERATIONS):
        gram = x.T @ x
        polynomial = torch.addmm(gram, gram, gram, beta=-10 / 8, alpha=3 / 8)
        x = torch.addmm(x, x, polynomial, beta=15 / 8)
    return x


def _tilted_cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """Return the cross-entropy for one-hot targets. Taking a row r from a target adds <r, logits>."""
    return logits.logsumexp(1) - (target * logits).sum(1)


class NuatSettings(PartSettings):
    weight: NonNegative = 4.0
    """The weight of the nuclear norm at the run's end. It grows linearly from 0."""


class Nuat(Adversary[NuatSettings]):
    """NuAT: one step, and the nuclear norm of how far it moves the batch's logits (Sriramanan et al. 2021).

    L = CE(z, y) + weight * progress * nuclear_norm(z' - z) / images

    The step maximises the cross-entropy, and in every second update that nuclear term too.
    """

    settings_type = NuatSettings
    stored = ("updates",)
    defaults_of_others: ClassVar = {"ce": {"adversarial": 0.0, "clean": 1.0}}
    updates = 0

    @property
    def needs(self) -> Needs:
        return Needs(clean_statistics=True)

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        x = batch.clean
        noise = threat.geometry.noise(x, self.context.generator)
        start = threat.project(x, threat.step(x, noise, threat.eps / 2))
        climb = (
            self._nuclear_climb(batch, engine, start) if self.updates % 2 else Climb.cross_entropy(batch, engine)
        )
        gradient = engine.gradient(start, *climb).gradient
        return threat.project(x, threat.step(start, gradient, threat.eps))

    def _nuclear_climb(self, batch: Batch, engine: Engine, start: Tensor) -> Climb:
        """The engine may cut the batch, so the nuclear norm is replaced by its tangent at `start`."""
        slope = self._weight(batch) * nuclear_gradient(engine.logits(start) - engine.logits(batch.clean))
        one_hot = torch.zeros_like(slope).scatter_(1, batch.y[:, None], 1)
        return Climb(_tilted_cross_entropy, one_hot - slope)

    def loss(self, step: Step) -> Tensor:
        change = step.adversarial.logits - step.clean.logits
        nuclear_norm = (nuclear_gradient(change) * change).sum()
        return self._weight(step.batch) * nuclear_norm / len(change)

    def after_update(self, step: Step) -> None:
        self.updates += 1

    def _weight(self, batch: Batch) -> float:
        return self.settings.weight * batch.progress
