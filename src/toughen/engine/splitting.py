"""How many images to run at a time."""

import torch
from torch import Tensor, nn

from toughen.engine.trace import Trace
from toughen.engine.tuning import Tuning

_CPU_LAYER_BYTES = 6 << 20  # one layer's output should stay in the cache until the next reads it
_CPU_WEIGHT_SHARE = 0.5  # but each chunk reads every weight again, so those must stay a small share
_CPU_MOST_BYTES = 1 << 30
_GPU_MEMORY_SHARE, _GPU_MOST_IMAGES = 0.125, 1024
_GPU_LEAST_SIZE, _COMPILED_SIZES = 16, 4


def chunk_size(module: nn.Module, probe: Tensor, tuning: Tuning | None, batch: int) -> int:
    with torch.no_grad(), Trace(probe) as trace:
        module(probe)
    width = tuning.dtype.itemsize if tuning else probe.element_size()
    outputs = {id(tensor): tensor.numel() for tensor in [probe, *(call.result for call in trace.calls)]}
    largest, total = (width * measure(outputs.values()) / len(probe) for measure in (max, sum))
    if not trace.calls:  # a scripted module hides its layers
        largest, total = 16 * largest, 200 * total
    if probe.is_cuda or (tuning and tuning.compiled):
        memory = torch.cuda.get_device_properties(probe.device).total_memory if probe.is_cuda else 1 << 32
        # `scores` runs the same chunks in float32.
        return max(1, min(batch, _GPU_MOST_IMAGES, int(_GPU_MEMORY_SHARE * memory / (total * 4 / width))))
    weights = width * sum(parameter.numel() for parameter in module.parameters())
    weights *= 3 if tuning and tuning.winograd else 1  # about that much larger once transformed
    size = max(_CPU_LAYER_BYTES / largest, weights / (_CPU_WEIGHT_SHARE * total))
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
