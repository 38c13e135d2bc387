"""What the add-ons that judge features share."""

import torch
from pydantic import Field
from torch import Tensor

from toughen.methods.base import PartSettings
from toughen.models import LAST_FEATURES


class FeatureSettings(PartSettings):
    layer: str = Field(default=LAST_FEATURES, min_length=1)


def pooled(features: Tensor) -> Tensor:
    """(n, channels) in at least float32, from (n, channels, height, width), (n, tokens, channels) or vectors."""
    features = features.movedim(1, -1) if features.dim() == 4 else features
    rows = features.reshape(len(features), -1, features.shape[-1])
    return rows.mean(1, dtype=torch.promote_types(features.dtype, torch.float32))
