"""What `pgd` does under the threats that are no norm and can be trained against."""

from typing import Any, Literal

import torch
from pydantic import PositiveInt
from torch import Tensor

from toughen.attacks import ascend_from_best_place
from toughen.engine import Engine
from toughen.methods.adversaries.ascent import GradientAscent
from toughen.methods.adversaries.cat import Cat
from toughen.methods.adversaries.free import Free
from toughen.methods.adversaries.nuat import Nuat
from toughen.methods.adversaries.pgd import Pgd
from toughen.methods.adversaries.pgi import Pgi
from toughen.methods.base import Adversary, Objective, Part, PartSettings
from toughen.methods.step import Batch
from toughen.threats import Rotation, Threat, per_image
from toughen.utils.errors import ToughenError


class PatchSettings(PartSettings):
    steps: PositiveInt = 10
    start: Literal["uniform", "clean"] = "uniform"  # where the gradient that chooses the place is taken


class PatchPgd(Adversary[PatchSettings]):
    """A patch at the place that a first gradient chooses, with gradient ascent on its content (Rao et al. 2020)."""

    name = Pgd.name
    settings_type = PatchSettings

    @property
    def gradient_steps(self) -> int:
        return self.settings.steps

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        x = batch.clean
        loss, target = objective.climb(batch, engine)
        start = x if self.settings.start == "clean" else threat.sample(x, self.context.generator)
        return ascend_from_best_place(engine, x, start, loss, target, threat, steps=self.settings.steps)


class RotationSettings(PartSettings):
    steps: PositiveInt = 10  # the angles to try


class WorstRotation(Adversary[RotationSettings]):
    """Each image's worst of a few random angles, which does better than gradients (Engstrom et al. 2019)."""

    name = Pgd.name
    settings_type = RotationSettings

    @property
    def gradient_steps(self) -> int:
        return (self.settings.steps + 1) // 2  # it takes none, but two angles cost as much as one

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        x = batch.clean
        rotation = Rotation()
        settings = rotation.settings(threat.eps)
        loss, target = objective.climb(batch, engine)
        order = torch.rand(len(settings), generator=self.context.generator, device=x.device).argsort()
        worst = x
        worst_losses = torch.full_like(x[:, 0, 0, 0], -torch.inf)
        with engine.pinned():
            for number in order[: self.settings.steps].tolist():
                rotated = rotation.transform(x, settings[number])
                losses = loss(engine.logits(rotated), target)
                is_worse = losses > worst_losses
                worst = rotated.where(per_image(is_worse, x), worst)
                worst_losses = losses.where(is_worse, worst_losses)
        return worst


EVERYDAY_PGD: dict[str, type[Adversary[Any]]] = {"patch": PatchPgd, "rotation": WorstRotation}


def part_under(threat: Threat, part: type[Part[Any]]) -> type[Part[Any]]:
    """Return the class that plays `part` under this threat, or raise a `ToughenError` if none can."""
    if threat.is_norm or not (issubclass(part, Adversary) and part.attacks):
        return part
    if threat.norm not in EVERYDAY_PGD:
        raise ToughenError(
            f"toughen only tests under {threat.norm}; train against a norm, {' or '.join(EVERYDAY_PGD)}."
        )
    if part is Pgd:
        return EVERYDAY_PGD[threat.norm]
    if issubclass(part, GradientAscent | Cat | Free | Nuat | Pgi):
        threat.require_norm(f"The adversary {part.name}", "use pgd")
    return part
