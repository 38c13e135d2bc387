"""How much arithmetic a model needs, and how fast a device does it. Only time budgets and benchmarks ask."""

import math
import time

import torch
from torch import Tensor, nn

from toughen.engine.backends.select import has_bfloat16
from toughen.utils.modules import frozen

_CHANNELS, _SIDE, _TIMINGS = 256, 16, 8


def forward_operations(module: nn.Module, images: Tensor) -> float:
    """Multiplications and additions, for one image."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton, which is slow

    with frozen(module), FlopCounterMode(display=False) as counter:
        module(images.clone())
    return int(counter.get_total_flops()) / len(images)


def peak_operations(device: torch.device) -> float:
    """A second's worth, in a wide convolution at the precision that the engine would choose."""
    dtype, count = torch.bfloat16 if has_bfloat16(device) else torch.float32, 2048 if device.type == "cuda" else 16
    x, weight = (
        torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last).uniform_(
            generator=torch.Generator(device)
        )
        for shape in ((count, _CHANNELS, _SIDE, _SIDE), (_CHANNELS, _CHANNELS, 3, 3))
    )
    least = math.inf
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        torch.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()
        least = min(least, time.perf_counter() - started)
    return 2 * x.numel() * weight[0].numel() / least
