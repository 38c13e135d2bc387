"""Keeps an attack's loop from waiting for a GPU, which would then idle until the host has sent it more work."""

import torch
from torch import Tensor

from toughen.threats import per_image

_GPU_STEPS_BETWEEN_VERDICTS = 10


def steps_between_verdicts(device: torch.device) -> int:
    """Return how many steps an attack takes before it looks which images are broken."""
    return 1 if device.type == "cpu" else _GPU_STEPS_BETWEEN_VERDICTS


def copy_marked_rows(target: Tensor, rows: Tensor, source: Tensor, marked: Tensor) -> None:
    """Set `target[rows[i]] = source[i]` for each i that is `marked`. No row may occur twice."""
    if target.is_cpu:
        chosen = marked.nonzero()[:, 0]
        target.index_copy_(0, rows[chosen], source.index_select(0, chosen))
    else:
        target.index_copy_(0, rows, source.where(per_image(marked, source), target.index_select(0, rows)))
