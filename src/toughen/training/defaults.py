"""Defaults that follow from the data and the model."""

from collections.abc import Mapping
from statistics import median
from typing import Any

from torch import nn

from toughen.config.schema import Config, parse
from toughen.data import ImageStatistics, Splits
from toughen.methods import PartRegistry
from toughen.threats import NORMS
from toughen.utils.modules import BATCH_NORMS
from toughen.utils.settings import flatten

_VALIDATION_SHARE, _LEAST_VALIDATION_IMAGES = 0.02, 250
_MOST_VALIDATION_IMAGES = 5000
_STEP_OF_SCALE = 0.015


def default_model(profile: ImageStatistics) -> str:
    channels, *sides = profile.shape
    return "smallcnn" if max(sides) < 24 or (channels == 1 and max(sides) <= 32) else "preactresnet18"


def _rate_for_scale(model: nn.Module) -> float:
    """Before BatchNorm, only AdamW's step relative to the weights counts, and their scale varies widely."""
    scales = [float(it.detach().square().mean().sqrt()) for it in model.parameters() if it.dim() > 1]
    return float(f"{min(max(_STEP_OF_SCALE * median(scales or [0]), 1e-4), 3e-3):.0e}")


def complete(
    chosen: Mapping[str, Any],
    profile: ImageStatistics,
    splits: Splits,
    model: nn.Module,
    fine_tuning: bool,
    catalog: PartRegistry,
) -> Config:
    """`chosen`, over defaults that suit these images and this model."""
    given, count = parse(chosen, catalog), len(splits.train)
    eps = given.eps if "eps" in chosen else profile.threat(given.norm).eps
    # SGD at the papers' 0.1 needs BatchNorm. A user who sets a rate of that order means SGD, though.
    normalized = any(isinstance(layer, BATCH_NORMS) for layer in model.modules())
    sgd = (normalized and not fine_tuning) or ("lr" in chosen and given.lr >= 0.01)
    optimizer = chosen.get("optimizer.name", "sgd" if sgd else "adamw")
    # A choice made on fewer images is noise, so a small set keeps its last epoch instead.
    validation = max(_VALIDATION_SHARE, round(_LEAST_VALIDATION_IMAGES / count, 3))
    validation = min(validation, _MOST_VALIDATION_IMAGES / count) if validation <= 0.1 else 0.0
    if splits.validation:
        validation = len(splits.validation) / (count + len(splits.validation))
    defaults: dict[str, Any] = {
        "eps": eps,
        # From random weights, a radius this large can leave the model predicting one class.
        "eps_warmup": 0.3 if profile.ink or (NORMS[given.norm].bounds_each_pixel and eps > 16 / 255) else 0.0,
        "optimizer.name": optimizer,
        "lr": {"adamw": 1e-3, "muon": 4e-3}.get(optimizer, 0.1 if normalized else 0.01),
        **({"optimizer.weight_decay": 0.2} if optimizer == "muon" else {}),
        "validation": validation,
        "image_size": splits.image_size,
        **flatten(profile.augmentation().model_dump(), "augment."),
    }
    if fine_tuning:
        defaults |= {
            **({} if given.minutes else {"epochs": 20}),
            "batch_size": 32,
            "lr": 0.005 if optimizer == "sgd" else _rate_for_scale(model) if normalized else 1e-4,
            "augment.crop": defaults["augment.crop"] // 2,
        }
    return parse(defaults | dict(chosen), catalog)
