"""How many images to run at a time."""

import math
import os
from typing import NamedTuple

import torch
from psutil import virtual_memory
from torch import Tensor, nn

from toughen.engine.backends.select import Tuning
from toughen.models import Trace

_CPU_LAYER_BYTES = 6 << 20  # one layer's output should stay in the cache until the next reads it
_CPU_WEIGHT_SHARE = 0.5  # but each chunk reads every weight again, so those must stay a small share
_CPU_CALL_BYTES = 3 << 19  # and each call has a fixed cost, so the mean output must not be tiny
_CPU_MOST_BYTES = 1 << 30
_CPU_MEMORY_SHARE = 0.35  # for one pass, as an update may hold two
_GPU_MEMORY_SHARE, _GPU_MOST_IMAGES = 0.125, 1024
_GPU_LEAST_SIZE, _COMPILED_SIZES = 16, 4


class Footprint(NamedTuple):
    """The bytes of one image's activations."""

    largest: float
    total: float
    width: int  # of one number
    calls: int

    @classmethod
    def of(cls, module: nn.Module, probe: Tensor, tuning: Tuning | None) -> Footprint:
        with torch.no_grad(), Trace(probe) as trace:
            module(probe)
        width = tuning.dtype.itemsize if tuning else probe.element_size()
        outputs = {id(tensor): tensor.numel() for tensor in [probe, *(call.result for call in trace.calls)]}
        largest, total = (width * measure(outputs.values()) / len(probe) for measure in (max, sum))
        # A scripted module hides its layers.
        return cls(largest, total, width, len(outputs)) if trace.calls else cls(16 * largest, 200 * total, width, 1)


def _memory(device: torch.device) -> int:
    return int(
        torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else virtual_memory().total
    )


def first_split(footprint: Footprint, device: torch.device, batch: int) -> int:
    """The pieces of a training batch. A GPU says when it is full, but a process that fills the host's is killed."""
    if device.type == "cuda":
        return 1
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(
        1, min(batch // 2, math.ceil(batch * footprint.total * processes / (_CPU_MEMORY_SHARE * _memory(device))))
    )


def chunk_size(
    module: nn.Module, footprint: Footprint, device: torch.device, tuning: Tuning | None, batch: int
) -> int:
    largest, total, width, calls = footprint
    if device.type == "cuda" or (tuning and tuning.compiled):
        # `scores` runs the same chunks in float32.
        return max(1, min(batch, _GPU_MOST_IMAGES, int(_GPU_MEMORY_SHARE * _memory(device) / (total * 4 / width))))
    weights = width * sum(parameter.numel() for parameter in module.parameters())
    weights *= 3 if tuning and tuning.winograd else 1  # about that much larger once transformed
    size = max(_CPU_LAYER_BYTES / largest, weights / (_CPU_WEIGHT_SHARE * total), _CPU_CALL_BYTES * calls / total)
    return 1 << max(1, int(min(size, _CPU_MOST_BYTES / total, 1024))).bit_length() - 1


def padded_size(count: int, chunk: int, device: torch.device, compiled: bool) -> int:
    """The least of a few fixed sizes that holds `count` images."""
    if compiled:
        step = -(-chunk // _COMPILED_SIZES)
    elif device.type == "cuda":  # 16, 32, 48, 64, 96, 128, 192 ...
        step = max(_GPU_LEAST_SIZE, 1 << max(0, count.bit_length() - 2))
    else:  # at most a sixteenth is wasted
        step = 1 << max(0, count.bit_length() - 5)
    return min(chunk, count + -count % step)


def pieces(batch: Tensor, count: int) -> tuple[Tensor, ...]:
    """Each has two images at least, as BatchNorm needs."""
    return batch.tensor_split(max(1, min(count, len(batch) // 2)))
