"""A user's attack function `f(model, x, y, threat)` as a training adversary."""

import logging
from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from toughen.attacks import AttackFunction, call_attack, function_name, require_attack_function
from toughen.engine import Engine
from toughen.methods.base import Adversary, EpochEnd, Objective, PartSettings
from toughen.methods.step import Batch
from toughen.threats import Threat, per_image

log = logging.getLogger("toughen")


class FunctionAdversary(Adversary[PartSettings]):
    """Trains on the function's images. Those outside the threat are projected onto it.

    Attributes:
        function: The user's attack. It chooses its own loss, so the objective's `climb` has no effect.
    """

    function: ClassVar[staticmethod[..., Any]]
    _has_warned = False

    @classmethod
    def of(cls, function: AttackFunction, taken: Sequence[str]) -> type[FunctionAdversary]:
        """Return the part for `function`. It has the function's name, after "own_" if that is `taken`."""
        require_attack_function(function)
        name = function_name(function).lower()
        if name in taken:
            name = f"own_{name}"
        return type(name, (cls,), {"name": name, "function": staticmethod(function)})

    def perturb(self, batch: Batch, engine: Engine, objective: Objective[Any], threat: Threat) -> Tensor:
        x = batch.clean
        images = call_attack(type(self).function, engine, x, batch.y, threat, self.context.generator)
        allowed = threat.allows(x, images)
        batch.log("outside_threat", (~allowed).float().mean())
        projected = threat.project(x, images.where(images.isfinite(), x))
        return images.where(per_image(allowed, x), projected)

    def end_epoch(self, end: EpochEnd) -> None:
        share = end.means.get("outside_threat", 0.0)
        if share > 0 and not self._has_warned and self.context.ranks.rank == 0:
            self._has_warned = True
            log.warning(
                "Warning: %.3g%% of the images of %s were outside the threat or held NaN, and were projected onto "
                "it; use the threat that the function is given, whose radius may be warming up.",
                100 * share,
                self.name,
            )
