"""Training on clean images."""

from typing import Any

from torch import Tensor

from toughen.engine import Engine
from toughen.methods.base import Adversary, Objective, PartSettings
from toughen.methods.step import Batch
from toughen.threats import Threat


class Natural(Adversary[PartSettings]):
    """No attack: ordinary training, as a baseline."""

    attacks = False

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        return batch.clean
