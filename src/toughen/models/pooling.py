"""One feature vector for each image, whatever the layer's layout."""

import torch
from torch import Tensor


def pooled(features: Tensor) -> Tensor:
    """Return the mean over positions, as (n, channels) in at least float32.

    Args:
        features: Maps (n, channels, height, width), tokens (n, tokens, channels) or vectors (n, channels).
    """
    if features.dim() == 4:
        features = features.movedim(1, -1)
    positions = features.reshape(len(features), -1, features.shape[-1])
    return positions.mean(1, dtype=torch.promote_types(features.dtype, torch.float32))
