"""What an engine needs to inspect a module before it runs it."""

from itertools import chain

import torch
from torch import Tensor, nn

from toughen.utils.modules import full_precision
from toughen.utils.random import generator

_PROBE_IMAGES = 4
_PROBE_NOISE = 0.05


def weight_dtype(module: nn.Module, default: torch.dtype) -> torch.dtype:
    """Return the dtype of the module's first floating-point tensor, or `default` if it has none."""
    for tensor in chain(module.parameters(), module.buffers()):
        if tensor.is_floating_point():
            return tensor.dtype
    return default


def runs_on_one_image(module: nn.Module, probe: Tensor) -> bool:
    """Return whether the module takes a batch of one, which BatchNorm or a stray `squeeze()` may not."""
    try:
        with torch.no_grad():
            module(probe[:1].clone())
    except Exception:  # it has just run on a larger batch, so the size is at fault
        return False
    return True


def keep_older_tf32_switch_readable(module: nn.Module, probe: Tensor) -> None:
    """Let a module that reads `cudnn.allow_tf32`, as `cudnn.flags` does, run under `full_precision` on a GPU.

    `full_precision` keeps that switch in step only once the program has set it, so it is set here, to its value.
    """
    if not probe.is_cuda:
        return
    try:
        with torch.no_grad(), full_precision(probe.device):
            module(probe.clone())
    except Exception as error:  # any other fault is reported when the module is inspected
        if "allow_tf32" in str(error):
            torch.backends.cudnn.allow_tf32 = torch.backends.cudnn.allow_tf32


def make_probe(images: Tensor) -> Tensor:
    """Return the first few images, repeated if there are too few, with noise that makes them all differ."""
    rows = torch.arange(_PROBE_IMAGES, device=images.device) % len(images)
    picked = images[rows].detach()
    noise = torch.empty_like(picked)
    noise.uniform_(-_PROBE_NOISE, _PROBE_NOISE, generator=generator(images.device, "probe"))
    return (picked + noise).clamp(0, 1)
