"""What to train when only the time is given. docs/explanations/time-budgets.md explains this rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from toughen.config.presets import FINETUNE, HANDWRITING, PresetChoice, preset_settings
from toughen.config.request import Request
from toughen.config.schema import parse_config
from toughen.config.summaries import ComputeBudget, DataSummary, ModelSummary
from toughen.engine import forward_operations
from toughen.methods import Adversary, Method
from toughen.models import BuiltInNetwork
from toughen.threats import Threat

_MODELS_BY_SIZE = (
    "compact-1-16-silu",
    "compact-1-24-silu",
    "compact-1-32-silu",
    "compact-1-48-silu",
    "compact-1-64-silu",
    "compact-2-96-silu",
    "compact-2-128-silu",
    "preactresnet18-silu",
    "wrn-28-10-silu",
    "wrn-34-20-silu",
)
_SHARE_OF_PEAK = {"cpu": 0.4, "cuda": 0.3, "mps": 0.3}
_LEAST_FORWARD_OPERATIONS = 1e6  # below this, the cost of each call decides the time
_MOST_PARAMETERS_AN_IMAGE = 4000

# A network of this cost needs this many epochs, and a larger one more, by the fourth root of its cost.
_REFERENCE_OPERATIONS = 4e7
_REFERENCE_EPOCHS = 16

# From this many operations, times the square of the image count, overfitting matters more than speed.
_OVERFITTING_OPERATIONS = 3e6
_LONG_METHOD = {"method": "trades+awp", "pgd.steps": 2, "trades.beta": 8}
_LEAST_EPOCHS_OF_LONG_METHOD = 25

_LEAST_EPOCHS_TO_CROP = 8
_LEAST_EPOCHS_TO_OVERFIT = 40
_USUAL_UPDATES = 1000


@dataclass(frozen=True)
class BudgetPlanner:
    """Chooses the model, the method and the optimiser that suit a time budget. The user's choices win."""

    request: Request
    data: DataSummary
    presets: Sequence[PresetChoice]
    threat: Threat
    budget: ComputeBudget

    def model(self) -> str:
        """Return the largest network that gets enough epochs, and is not too large for so few images."""
        shape = self.data.statistics.shape
        most_parameters = _MOST_PARAMETERS_AN_IMAGE * (self.data.training_images + self.data.extra_images)
        method = self._method_settings(forward=0)
        largest = _MODELS_BY_SIZE[0]
        for name in _MODELS_BY_SIZE[1:]:
            with torch.device("meta"):
                module = BuiltInNetwork(name).build(shape, self.data.classes, None)
                forward = forward_operations(module, torch.empty(1, *shape))
            needed_epochs = _REFERENCE_EPOCHS * (forward / _REFERENCE_OPERATIONS) ** 0.25
            if method == _LONG_METHOD:
                needed_epochs = max(needed_epochs, _LEAST_EPOCHS_OF_LONG_METHOD)
            is_too_large = sum(parameter.numel() for parameter in module.parameters()) > most_parameters
            if is_too_large or self._epochs(method, forward) < needed_epochs:
                break
            largest = name
        return largest

    def settings(self, model: ModelSummary) -> dict[str, Any]:
        """Return the planned settings for this model, by dotted name."""
        plan = self._method_settings(model.forward_operations)
        method = self._build_method(plan)
        epochs = self._epochs(plan, model.forward_operations)
        if epochs < _LEAST_EPOCHS_TO_OVERFIT and not method.needs.validation:
            usual_crop = preset_settings(self.presets[:1], self.data.statistics).get("augment.crop", 0)
            plan["augment.crop"] = usual_crop // 2 if epochs > _LEAST_EPOCHS_TO_CROP else 0
            plan["validation"] = 0.0
        if self._has_preset(FINETUNE) or "optimizer.name" in self.request.settings:
            return plan
        return plan | self._optimizer_settings(epochs, model) | {"eps_warmup": method.adversary.radius_warmup}

    def _method_settings(self, forward: float) -> dict[str, Any]:
        """Return the method for a model whose forward pass takes so many operations, unless the user chose one."""
        registry = self.request.registry
        tuned_parts = registry.keys() & {key.split(".")[0] for key in self.request.settings}
        if "method" in self.request.settings or any(issubclass(registry[name], Adversary) for name in tuned_parts):
            return {}
        if not self.threat.is_norm:
            return {"method": "pgd", "pgd.steps": 5}
        eps = self.threat.eps
        is_linf = self.threat.norm == "linf"
        if is_linf and self._has_preset(HANDWRITING):  # short attacks stall there, so each goes on from the last
            return {"method": "atta", "atta.steps": 5, "atta.step": eps / 6}
        if not is_linf or eps > 1.25 * self.threat.geometry.usual_radius:  # one step is not enough there
            return {"method": "pgd", "pgd.steps": 5, "pgd.step": 0.37 * eps}
        would_overfit = self._operations_an_image >= _OVERFITTING_OPERATIONS * self.data.training_images
        may_change_objective = not tuned_parts and not self._has_preset(FINETUNE)
        has_time = self._epochs(_LONG_METHOD, forward) >= _LEAST_EPOCHS_OF_LONG_METHOD
        if would_overfit and may_change_objective and has_time:
            return dict(_LONG_METHOD)
        return {"method": "nfgsm"}

    def _optimizer_settings(self, epochs: float, model: ModelSummary) -> dict[str, Any]:
        images = self.data.training_images
        if "batch_size" in self.request.settings:
            batch_size = self.request.config.batch_size
        else:
            largest = 512 if self.budget.device_type == "cuda" else 256
            wanted = min(epochs * images / _USUAL_UPDATES, images / 16, largest)
            batch_size = max(32, 2 ** round(math.log2(wanted)))
        updates = epochs * images / batch_size
        lr = 0.02 if model.has_batch_norm else 0.004
        lr *= min(1, _USUAL_UPDATES / updates) ** (1 / 3)
        averaged_updates = min(max(updates / 40, 10), 2000)
        return {
            "optimizer.name": "muon",
            "optimizer.weight_decay": 0.1,
            "schedule.name": "linear",
            "lr": float(f"{lr:.2g}"),
            "batch_size": batch_size,
            "average": round(1 - 1 / averaged_updates, 4),
        }

    def _has_preset(self, name: str) -> bool:
        return any(preset.name == name for preset in self.presets)

    @property
    def _operations_an_image(self) -> float:
        return _SHARE_OF_PEAK[self.budget.device_type] * self.budget.peak_operations / self.data.training_images

    def _build_method(self, plan: Mapping[str, Any]) -> Method:
        config = parse_config({**plan, **self.request.settings}, self.request.registry)
        return Method.build(config.method, config.parts, self.threat, self.request.registry)

    def _epochs(self, plan: Mapping[str, Any], forward: float) -> float:
        passes = self._build_method(plan).forward_passes
        return self._operations_an_image / (passes * max(forward, _LEAST_FORWARD_OPERATIONS))
