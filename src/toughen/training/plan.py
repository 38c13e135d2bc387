"""What to train when only the time is given. docs/budget.md prints this rule, with the search behind it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from toughen.config.schema import parse
from toughen.data import ImageStatistics
from toughen.engine import forward_operations
from toughen.methods import Method, PartRegistry
from toughen.models import build, is_architecture
from toughen.threats import Threat
from toughen.utils.modules import BATCH_NORMS

_LADDER = (
    *(f"compact-1-{width}-silu" for width in (16, 24, 32, 48, 64)),
    *("compact-2-96-silu", "compact-2-128-silu", "preactresnet18-silu", "wrn-28-10-silu", "wrn-34-20-silu"),
)
_SHARE_OF_PEAK = {"cpu": 0.4, "cuda": 0.3}
_EPOCHS, _AT_OPERATIONS = 16, 4e7  # a network of this cost needs this many epochs, and more by the fourth root
_PARAMETERS_AN_IMAGE = 4000
_LONG = 3e6  # times the square of the image count: the operations from which overfitting matters more than speed
_LONG_EPOCHS, _MANY_EPOCHS = 25, 40
_LONG_METHOD = {"method": "trades+awp", "pgd.steps": 2, "trades.beta": 8}
_PLANNED = {
    "model",
    "method",
    "batch_size",
    "lr",
    "average",
    "eps_warmup",
    "validation",
    "optimizer",
    "schedule",
    "augment",
}


def stored_plan(stored: Mapping[str, Any], catalog: PartRegistry) -> dict[str, Any]:
    """The choices of a run that has begun. Timing again might choose otherwise."""
    plan = {key: value for key, value in stored.items() if key.split(".")[0] in _PLANNED | catalog.keys()}
    # A stored run never makes us run code.
    return {key: value for key, value in plan.items() if key != "model" or is_architecture(value)}


@dataclass(frozen=True)
class Planner:
    chosen: Mapping[str, Any]  # by the user, whose choices always win
    profile: ImageStatistics
    images: int
    classes: int
    device: torch.device
    operations: float  # that the device could do in the time, at its peak
    catalog: PartRegistry
    extra_images: int = 0

    @property
    def _threat(self) -> Threat:
        given = parse(self.chosen, self.catalog)
        return given.threat if "eps" in self.chosen else self.profile.threat(given.norm)

    @property
    def _for_each_image(self) -> float:
        return _SHARE_OF_PEAK[self.device.type] * self.operations / self.images

    def method(self, forward: float = 0, fine_tuning: bool = False) -> dict[str, Any]:
        """For a model whose forward pass takes so many operations."""
        if any(key.split(".")[0] in {"method", *self.catalog} for key in self.chosen):
            return {}
        threat = self._threat
        norm = threat.geometry
        if norm.bounds_each_pixel and self.profile.ink:  # short attacks stall there, so each goes on from the last
            return {"method": "atta", "atta.steps": 5, "atta.step": threat.eps / 6}
        if not norm.bounds_each_pixel or threat.eps > 1.25 * norm.usual_radius:  # one step is not enough there
            return {"method": "pgd", "pgd.steps": 5, "pgd.step": 0.37 * threat.eps}
        overfits = not fine_tuning and self._for_each_image >= _LONG * self.images
        if overfits and self._epochs(_LONG_METHOD, forward) >= _LONG_EPOCHS:
            return _LONG_METHOD
        return {"method": "nfgsm"}

    def _build_method(self, plan: Mapping[str, Any]) -> Method:
        config = parse({**plan, **self.chosen}, self.catalog)
        return Method.build(config.method, config.parts, self._threat, self.catalog)

    def _epochs(self, plan: Mapping[str, Any], forward: float) -> float:
        return self._for_each_image / (self._build_method(plan).forward_passes * max(forward, 1e6))

    def model(self) -> str:
        """The largest that gets enough epochs, and is not too large for so few images."""
        fitting, most_parameters = _LADDER[0], _PARAMETERS_AN_IMAGE * (self.images + self.extra_images)
        method = self.method()
        for name in _LADDER[1:]:
            with torch.device("meta"):
                module = build(name, self.profile.shape, self.classes)
                forward = forward_operations(module, torch.empty(1, *self.profile.shape))
            too_large = sum(it.numel() for it in module.parameters()) > most_parameters
            needed = max(_EPOCHS * (forward / _AT_OPERATIONS) ** 0.25, _LONG_EPOCHS * (method == _LONG_METHOD))
            if too_large or self._epochs(method, forward) < needed:
                break
            fitting = name
        return fitting

    def settings(self, module: nn.Module, example: torch.Tensor, fine_tuning: bool) -> dict[str, Any]:
        forward = forward_operations(module, example)
        plan = dict(self.method(forward, fine_tuning))
        epochs = self._epochs(plan, forward)
        method = self._build_method(plan)
        if epochs < _MANY_EPOCHS and not method.needs.validation:  # too short to overfit
            plan |= {"validation": 0.0, "augment.crop": self.profile.augmentation().crop // 2 * (epochs > 8)}
        if fine_tuning or "lr" in self.chosen or "optimizer.name" in self.chosen:
            return plan
        batch = min(epochs * self.images / 1000, self.images / 16, 512 if self.device.type == "cuda" else 256)
        batch = 1 << max(5, round(math.log2(batch)))
        batch = parse({"batch_size": batch, **self.chosen}, self.catalog).batch_size
        updates = epochs * self.images / batch
        normalized = any(isinstance(layer, BATCH_NORMS) for layer in module.modules())
        lr = (0.02 if normalized else 0.004) * min(1, 1000 / updates) ** (1 / 3)
        warmup = method.adversary.radius_warmup
        plan |= {
            "schedule.name": "linear",
            "optimizer.name": "muon",
            "optimizer.weight_decay": 0.1,
            "lr": float(f"{lr:.2g}"),
            "batch_size": batch,
        }
        return plan | {"average": round(1 - 1 / min(max(updates / 40, 10), 2000), 4), "eps_warmup": warmup}
