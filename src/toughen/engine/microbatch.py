"""How many images to run at a time: chunks in eval mode, and micro-batches in train mode."""

import math
import os
from typing import NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional

from toughen.engine.backends.select import BackendConfig
from toughen.models import Call, Trace
from toughen.utils.memory import device_memory

_MIB = 2**20
_MAX_CHUNK = 1024

_CPU_LAYER_BYTES = 6 * _MIB  # one layer's output should stay in the cache until the next reads it
_CPU_WEIGHT_SHARE = 0.5  # but each chunk reads every weight again, so those must stay a small share
_CPU_CALL_BYTES = 1.5 * _MIB  # and each call has a fixed cost, so the mean output must not be tiny
_CPU_MAX_BYTES = 1024 * _MIB
_CPU_MEMORY_SHARE = 0.35  # for one pass, as an update may hold two

_GPU_MEMORY_SHARE = 0.125
_GPU_MIN_BATCH = 16


class PassSize(NamedTuple):
    """What one image's forward pass takes: the memory of its activations, and its arithmetic."""

    largest_bytes: float
    total_bytes: float
    element_size: int
    tensors: int
    operations: float

    @classmethod
    def measure(cls, module: nn.Module, probe: Tensor, config: BackendConfig | None) -> Self:
        """Run `module` on `probe`, and return the size of its activations at the precision of `config`."""
        with torch.no_grad(), Trace(probe) as trace:
            module(probe)
        element_size = config.dtype.itemsize if config else probe.element_size()
        elements = {id(probe): probe.numel()}  # by identity, so that an in-place result counts once
        for call in trace.calls:
            elements[id(call.result)] = call.result.numel()
        largest_bytes = element_size * max(elements.values()) / len(probe)
        total_bytes = element_size * sum(elements.values()) / len(probe)
        if not trace.calls:  # a scripted module hides its layers, so estimate from the size of the image
            return cls(16 * largest_bytes, 200 * total_bytes, element_size, 1, 0)
        operations = sum(map(_operations, trace.calls)) / len(probe)
        return cls(largest_bytes, total_bytes, element_size, len(elements), operations)


def _operations(call: Call) -> int:
    """Return the multiplications and additions of a convolution or a linear layer, and 0 for any other call."""
    if call.func not in (torch.conv2d, functional.linear) or len(call.args) < 2:
        return 0
    return 2 * call.result.numel() * math.prod(call.args[1].shape[1:])


def _floor_power_of_two(number: int) -> int:
    """Return the largest power of two that is at most `number`, or 1 if there is none."""
    return 1 << (max(1, number).bit_length() - 1)


def micro_batch_count(activations: PassSize, device: torch.device, batch_size: int) -> int:
    """Return the number of micro-batches that training starts with.

    A CUDA device raises an error when it is full, so it starts with one. A process that fills the host's memory,
    which Apple's GPU shares, swaps or is killed, so elsewhere the number is estimated.
    """
    if device.type == "cuda":
        return 1
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    needed = batch_size * activations.total_bytes * processes
    available = _CPU_MEMORY_SHARE * device_memory(device)
    return max(1, min(batch_size // 2, math.ceil(needed / available)))


def micro_batches(batch: Tensor, count: int) -> tuple[Tensor, ...]:
    """Cut `batch` into `count` parts, or into fewer so that each has the two images that BatchNorm needs."""
    return batch.tensor_split(max(1, min(count, len(batch) // 2)))


def chunk_size(module: nn.Module, activations: PassSize, device: torch.device, config: BackendConfig | None) -> int:
    """Return how many images to run at a time in eval mode."""
    if device.type != "cpu":
        # `Engine.scores` runs the same chunks in float32.
        float32_bytes = activations.total_bytes * 4 / activations.element_size
        fits_memory = int(_GPU_MEMORY_SHARE * device_memory(device) / float32_bytes)
        return max(1, min(_MAX_CHUNK, fits_memory))

    weight_bytes = activations.element_size * sum(parameter.numel() for parameter in module.parameters())
    if config and config.winograd:
        weight_bytes *= 3  # about that much larger once transformed
    fits_cache = _CPU_LAYER_BYTES / activations.largest_bytes
    repays_weights = weight_bytes / (_CPU_WEIGHT_SHARE * activations.total_bytes)
    repays_calls = _CPU_CALL_BYTES * activations.tensors / activations.total_bytes
    wanted = max(fits_cache, repays_weights, repays_calls)
    allowed = min(_CPU_MAX_BYTES / activations.total_bytes, _MAX_CHUNK)
    return _floor_power_of_two(int(min(wanted, allowed)))


def compiled_chunk_size(chunk: int, usual: int) -> int:
    """Return the one size to compile: the largest that is at most `chunk`, and cuts the `usual` batch evenly."""
    return math.ceil(usual / math.ceil(usual / chunk))


def padded_size(count: int, chunk: int, usual: int, device: torch.device, compiled: int | None) -> int:
    """Return the smallest of a few fixed batch sizes, such as the `usual` one, that holds `count` images.

    Below half of the `compiled` size, the padding would cost more than compiled code saves.
    """
    if compiled is not None and compiled / 2 < count <= compiled:
        return compiled
    largest = min(chunk, usual) if count <= usual and device.type != "cpu" else chunk
    if device.type != "cpu":  # 16, 32, 48, 64, 96, 128, 192 ...
        step = max(_GPU_MIN_BATCH, _floor_power_of_two(count // 2))
    else:  # at most a sixteenth is wasted
        step = _floor_power_of_two(count // 16)
    return min(largest, step * math.ceil(count / step))
