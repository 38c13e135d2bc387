"""Defaults that follow from the data and the model."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from toughen.data import Profile
from toughen.engine import BATCH_NORMS
from toughen.methods import Catalog
from toughen.settings import flatten
from toughen.training.config import Config, parse

_VALIDATION_SHARE, _LEAST_VALIDATION_IMAGES = 0.02, 250


def default_model(profile: Profile) -> str:
    channels, *sides = profile.shape
    return "smallcnn" if max(sides) < 24 or (channels == 1 and max(sides) <= 32) else "preactresnet18"


def complete(chosen: Mapping[str, Any], profile: Profile, count: int, model: nn.Module, catalog: Catalog) -> Config:
    """`chosen`, over defaults that suit `count` such images and this model."""
    given = parse(chosen, catalog)
    eps = given.eps if "eps" in chosen else profile.threat(given.norm).eps
    # SGD at the papers' 0.1 needs BatchNorm. A user who sets a rate of that order means SGD, though.
    normalized = any(isinstance(layer, BATCH_NORMS) for layer in model.modules())
    sgd = normalized or ("lr" in chosen and given.lr >= 0.01)
    optimizer = chosen.get("optimizer.name", "sgd" if sgd else "adamw")
    # A choice made on fewer images is noise, so a small set keeps its last epoch instead.
    validation = max(_VALIDATION_SHARE, round(_LEAST_VALIDATION_IMAGES / count, 3))
    defaults = {
        "eps": eps,
        # From random weights, a radius this large can leave the model predicting one class.
        "eps_warmup": 0.3 if profile.ink or (given.norm == "linf" and eps > 16 / 255) else 0.0,
        "optimizer.name": optimizer,
        "lr": 1e-3 if optimizer == "adamw" else 0.1 if normalized else 0.01,
        "validation": validation if validation <= 0.1 else 0.0,
        **flatten(profile.augmentation().model_dump(), "augment."),
    }
    return parse(defaults | dict(chosen), catalog)
