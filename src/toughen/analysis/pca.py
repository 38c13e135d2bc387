"""Principal components of feature vectors (n, dimensions)."""

import torch
from torch import Tensor


def principal_components(features: Tensor, fitted: Tensor, count: int) -> Tensor:
    """Return `features` on the first `count` principal axes of `fitted`. Axes that it lacks are zero."""
    center = fitted.mean(0)
    axes = torch.linalg.svd(fitted - center, full_matrices=False).Vh[:count]
    return torch.nn.functional.pad((features - center) @ axes.T, (0, count - len(axes)))
