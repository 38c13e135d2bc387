"""The model that training starts from: fresh, pretrained, the user's own, or an earlier run's."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn

from toughen.config.schema import Config
from toughen.data import ImageFormat, ImageSet, ImageStatistics, Sizing, SplitRecord, class_key
from toughen.models import (
    Normalize,
    build,
    build_from_weights,
    build_timm,
    call_factory,
    is_architecture,
    is_factory,
    is_timm,
    load_weights,
    read_weights,
    usual_side,
    with_head,
)
from toughen.runs import RunFolder, Weights
from toughen.threats import norm_name
from toughen.utils.errors import ToughenError, brief
from toughen.utils.modules import BATCH_NORMS, copy_module


def with_earlier_run(chosen: Mapping[str, Any], own_module: bool) -> dict[str, Any]:
    """The user's settings, where a run may stand as `model` or `weights`, over those that it passes on."""
    chosen, name = dict(chosen), str(chosen.get("model", ""))
    if name and not (is_architecture(name) or is_factory(name)) and RunFolder(name).path.is_dir():
        if "weights" in chosen:
            raise ToughenError(f"The run {name} has its own weights; drop --weights.")
        chosen["weights"] = chosen.pop("model")
    if "weights" not in chosen:
        return chosen
    chosen["weights"] = str(path := Path(str(chosen["weights"])).expanduser().resolve())
    stored = RunFolder.existing(path).config() if path.is_dir() else {}
    if not own_module and "model" not in chosen:
        if is_factory(stored.get("model", ".py")):
            raise ToughenError(f"{path} does not bring its architecture; pass it as --weights, and name a --model.")
        chosen["model"] = stored["model"]
    same_norm = "norm" not in chosen or norm_name(chosen["norm"]) == stored.get("norm")
    return {key: stored[key] for key in ["image_size", "norm", *["eps"] * same_norm] if key in stored} | chosen


@dataclass
class Start:
    config: Config  # as the user asked
    weights: Weights | None = None
    form: ImageFormat | None = None  # these three are an earlier run's
    class_names: list[str] | None = None
    membership: SplitRecord = field(default_factory=SplitRecord)

    @classmethod
    def of(cls, config: Config) -> Start:
        if config.weights is None:
            return cls(config)
        path = Path(config.weights)
        folder = RunFolder(path if path.is_dir() else path.parent)
        weights = folder.weights() if path.is_dir() else read_weights(path)
        if not (path.is_dir() or folder.owns(path.name)):
            return cls(config, weights)
        facts = folder.facts()
        return cls(config, weights, facts.form, facts.class_names, folder.membership())

    def sizing(self, own_module: bool) -> Sizing:
        """Also checks the model's name."""
        name = self.config.model or (None if own_module else "preactresnet18")
        return Sizing(self.config.image_size, usual_side(None if is_factory(name or "") else name), self.form)

    def model(self, given: nn.Module | str, images: ImageSet, profile: ImageStatistics) -> nn.Module:
        if not isinstance(given, str) or is_factory(given):
            return self._own(given, images)
        if self.weights is not None:
            module = build_from_weights(given, images.shape, self.weights, str(self.config.weights))
            return with_head(given, module, images.shape, images.classes, self._earlier_labels(images))
        if is_timm(given):
            return build_timm(given, images.shape, images.classes, self.config.pretrained)
        return build(given, images.shape, images.classes, Normalize(profile.mean, profile.std))

    def has_learned(self, module: nn.Module) -> bool:
        """Whether this is fine-tuning. In the user's own module, BatchNorm's statistics give that away."""
        norms = (layer.running_mean for layer in module.modules() if isinstance(layer, BATCH_NORMS))
        pretrained = is_timm(self.config.model or "") and self.config.pretrained
        return (
            pretrained or self.weights is not None or any(mean is not None and bool(mean.any()) for mean in norms)
        )

    def _earlier_labels(self, images: ImageSet) -> list[int | None] | None:
        """Each class's output in the earlier run, if both have names."""
        if not (self.class_names and images.class_names):
            return None
        labels = {class_key(name): label for label, name in enumerate(self.class_names)}
        return [labels.get(class_key(name)) for name in images.class_names]

    def _own(self, given: nn.Module | str, images: ImageSet) -> nn.Module:
        try:
            module = call_factory(given) if isinstance(given, str) else copy_module(given)
        except (TypeError, RuntimeError) as error:
            raise ToughenError(
                f"Training works on a copy of the module, which cannot be made ({brief(error)}); "
                "remove what copy.deepcopy cannot copy, or pass a file.py:factory."
            ) from error
        if any(nn.parameter.is_lazy(parameter) for parameter in module.parameters()):
            with torch.no_grad():
                module.eval()(images[:2].pixels(torch.float32))
        if not all(isinstance(value, torch.Tensor) for value in module.state_dict().values()):
            raise ToughenError(
                "The model's state_dict holds more than tensors, which a run cannot store; use buffers."
            )
        if self.weights is not None:
            load_weights(module, self.weights, str(self.config.weights))
        module.zero_grad()
        return module if any(p.dtype == torch.float64 for p in module.parameters()) else module.float()
