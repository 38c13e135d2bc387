"""How much arithmetic a model needs, and how fast a device does it."""

import math
import time

import torch
from torch import Tensor, nn

from toughen.engine.devices import has_bfloat16
from toughen.utils.modules import frozen

_BATCH_SIZES = {"cpu": 16, "cuda": 2048, "mps": 128}
_CHANNELS = 256
_SIDE = 16
_TIMINGS = 8


def forward_operations(module: nn.Module, images: Tensor) -> float:
    """Return the FLOPs of a forward pass of `module`, for one image like those in `images`."""
    from torch.utils.flop_counter import FlopCounterMode  # it imports Triton, which is slow

    with frozen(module), FlopCounterMode(display=False) as counter:
        module(images.clone())
    return int(counter.get_total_flops()) / len(images)


def peak_operations(device: torch.device) -> float:
    """Return the FLOPs a second that `device` reaches in a wide convolution, at the update's precision."""
    dtype = torch.bfloat16 if has_bfloat16(device) else torch.float32
    batch_size = _BATCH_SIZES[device.type]

    def random_tensor(*shape: int) -> Tensor:
        tensor = torch.empty(shape, dtype=dtype, device=device, memory_format=torch.channels_last)
        return tensor.uniform_(generator=torch.Generator(device))

    x = random_tensor(batch_size, _CHANNELS, _SIDE, _SIDE)
    weight = random_tensor(_CHANNELS, _CHANNELS, 3, 3)
    best_seconds = math.inf
    for _ in range(_TIMINGS):
        started = time.perf_counter()
        torch.conv2d(x, weight, padding=1)[0, 0, 0, 0].item()  # `item` waits for a GPU to finish
        best_seconds = min(best_seconds, time.perf_counter() - started)
    return 2 * x.numel() * weight[0].numel() / best_seconds
