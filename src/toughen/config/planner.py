"""What to train when no method is named, or only the time is. docs/explanations/defaults.md explains this rule."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from toughen.config.presets import FINETUNE, HANDWRITING, PresetChoice, preset_settings
from toughen.config.request import Request
from toughen.config.schema import parse_config
from toughen.config.summaries import ComputeBudget, DataSummary, ModelSummary, count_parameters
from toughen.engine import forward_operations
from toughen.methods import Method
from toughen.models import BuiltInNetwork
from toughen.threats import Threat

_MODELS_BY_SIZE = (
    "compactfc-1-16-silu",
    "compactfc-1-24-silu",
    "compactfc-1-32-silu",
    "compactfc-1-48-silu",
    "compactfc-1-64-silu",
    "compact-2-96-silu",
    "compact-2-128-silu",
    "preactresnet18-silu",
    "wrn-28-10-silu",
    "wrn-34-20-silu",
)
_SHARE_OF_PEAK = {"cpu": 0.4, "cuda": 0.3, "mps": 0.3}
_LEAST_FORWARD_OPERATIONS = 1e6  # below this, the cost of each call decides the time
_MOST_PARAMETERS_AN_IMAGE = 4000
_LEAST_EPOCHS = 12
_MOST_OPERATIONS_AN_IMAGE_SEEN = 100  # so a network of 10 million operations must see 100,000 images

_ONE_STEP = {"method": "nfgsm"}
_OVERFITTING_PARAMETER_EPOCHS = 5000  # epochs times parameters for each image, from which AWP is worth its time
_LEAST_GAMMA = 0.01  # AWP's strength at that point. It grows with the root of that figure.
_MOST_GAMMA = 0.03
# AWP moves every layer by gamma, so a deeper network than the one it was measured on needs less. For
# PreActResNet-18 that gives at most the published 0.01.
_LAYERS_OF_MEASURED_GAMMA = 7
_ONE_STEP_EPOCHS_TO_FINE_TUNE = 60  # they take less time than the preset's epochs of PGD

_OVERSHOOT = 1.2  # on handwriting, where the attacks of training miss what longer ones find
_LARGEST_RADIUS_TO_OVERSHOOT = 0.3  # from 0.5, every image can be turned into the same grey

_LEAST_EPOCHS_TO_CROP = 8
_LEAST_EPOCHS_TO_VALIDATE = 40
_USUAL_UPDATES = 1000


@dataclass(frozen=True)
class Planner:
    """Chooses the method and the optimiser, and for a time budget the model too. The user's choices win."""

    request: Request
    data: DataSummary
    presets: Sequence[PresetChoice]
    threat: Threat
    budget: ComputeBudget | None

    def model(self) -> str:
        """Return the largest network that gets enough epochs in the budget, and is not too large for the data."""
        shape = self.data.statistics.shape
        largest = _MODELS_BY_SIZE[0]
        for name in _MODELS_BY_SIZE[1:]:
            with torch.device("meta"):
                module = BuiltInNetwork(name).build(shape, self.data.classes, None)
                forward = forward_operations(module, torch.empty(1, *shape))
            model = ModelSummary(True, forward_operations=forward, parameters=count_parameters(module))
            is_too_large = model.parameters > _MOST_PARAMETERS_AN_IMAGE * self._distinct_images
            if is_too_large or not self._gets_enough_epochs(model):
                break
            largest = name
        return largest

    def settings(self, model: ModelSummary) -> dict[str, Any]:
        """Return the planned settings for this model, by dotted name."""
        if self.budget is None and not self.request.leaves_method_open:
            return {}
        plan = self._method_settings(model)
        method = self._build_method(plan)
        epochs = self._epochs(plan, model)
        if self.budget is not None and epochs < _LEAST_EPOCHS_TO_VALIDATE and not method.needs.validation:
            usual_crop = preset_settings(self.presets[:1], self.data.statistics).get("augment.crop", 0)
            plan["augment.crop"] = usual_crop // 2 if epochs > _LEAST_EPOCHS_TO_CROP else 0
            plan["validation"] = 0.0
        if self._has_preset(FINETUNE) or "optimizer.name" in self.request.settings:
            return plan
        return plan | self._optimizer_settings(epochs, model) | {"eps_warmup": method.adversary.radius_warmup}

    def _gets_enough_epochs(self, model: ModelSummary) -> bool:
        """Return whether the budget lets this network learn more than a smaller one would."""
        method = self._method_settings(model)
        epochs = self._epochs(method, model)
        if "awp.gamma" in method:
            # A network that overfits only later had enough epochs before AWP was added.
            overfits_early = self._parameter_epochs(_LEAST_EPOCHS, model) >= _OVERFITTING_PARAMETER_EPOCHS
            return not overfits_early or epochs >= 2 * _LEAST_EPOCHS
        if epochs >= _LEAST_EPOCHS:
            return True
        if self._has_preset(HANDWRITING):  # its attack grows stronger from epoch to epoch
            return False
        images_seen = epochs * self.data.training_images
        return images_seen >= model.forward_operations / _MOST_OPERATIONS_AN_IMAGE_SEEN

    def _parameter_epochs(self, epochs: float, model: ModelSummary) -> float:
        return epochs * model.parameters / self._distinct_images

    def _method_settings(self, model: ModelSummary) -> dict[str, Any]:
        """Return the method for this model, unless the user chose one."""
        if not self.request.leaves_method_open:
            return {}
        eps = self.threat.eps
        is_linf = self.threat.norm == "linf"
        if is_linf and self._has_preset(HANDWRITING):  # short attacks stall there, so each goes on from the last
            overshoot = _OVERSHOOT if eps <= _LARGEST_RADIUS_TO_OVERSHOOT else 1.0
            return {"method": "atta", "atta.steps": 5, "atta.step": eps / 6, "atta.overshoot": overshoot}
        if not is_linf or eps > 1.25 * self.threat.geometry.usual_radius:  # one step is not enough there
            return self._pgd_settings()
        if self._has_preset(FINETUNE):
            if "minutes" in self.request.settings:
                return dict(_ONE_STEP)
            return _ONE_STEP | {"epochs": _ONE_STEP_EPOCHS_TO_FINE_TUNE}
        parameter_epochs = self._parameter_epochs(self._epochs(_ONE_STEP, model), model)
        if parameter_epochs < _OVERFITTING_PARAMETER_EPOCHS:
            return dict(_ONE_STEP)
        gamma = min(_LEAST_GAMMA * math.sqrt(parameter_epochs / _OVERFITTING_PARAMETER_EPOCHS), _MOST_GAMMA)
        gamma *= _LAYERS_OF_MEASURED_GAMMA / max(model.layers, _LAYERS_OF_MEASURED_GAMMA)
        return {"method": "nfgsm+awp", "awp.gamma": float(f"{gamma:.2g}")}

    def _pgd_settings(self) -> dict[str, Any]:
        """Return PGD, with half of its usual steps where that buys more epochs."""
        if self.budget is None:
            return {"method": "pgd"}
        if not self.threat.is_norm:
            return {"method": "pgd", "pgd.steps": 5}
        return {"method": "pgd", "pgd.steps": 5, "pgd.step": 0.37 * self.threat.eps}

    def _optimizer_settings(self, epochs: float, model: ModelSummary) -> dict[str, Any]:
        images = self.data.training_images
        if "batch_size" in self.request.settings:
            batch_size = self.request.config.batch_size
        else:
            largest = 512 if self.budget is not None and self.budget.device_type == "cuda" else 256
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
    def _distinct_images(self) -> int:
        return self.data.training_images + self.data.extra_images

    def _build_method(self, plan: Mapping[str, Any]) -> Method:
        config = parse_config({**plan, **self.request.settings}, self.request.registry)
        return Method.build(config.method, config.parts, self.threat, self.request.registry)

    def _epochs(self, plan: Mapping[str, Any], model: ModelSummary) -> float:
        """Return the epochs that are set, or those that the budget allows under this plan."""
        if self.budget is None:
            return float((preset_settings(self.presets, self.data.statistics) | self.request.settings)["epochs"])
        operations = _SHARE_OF_PEAK[self.budget.device_type] * self.budget.peak_operations
        forward = max(model.forward_operations, _LEAST_FORWARD_OPERATIONS)
        return operations / (self.data.training_images * self._build_method(plan).forward_passes * forward)
