"""Whether a job is long enough to repay compiling. The times are nominal, so no clock decides."""

from typing import NamedTuple

import torch

from toughen.engine.microbatch import PassSize

_SAVED_SHARE = 0.4  # of an eager pass's time
# With an empty cache, Python takes this long, and the C++ compiler as long again, which the threads share.
_COMPILE_SECONDS = 10
_COMPILE_SECONDS_A_TENSOR = 0.35


class _Speed(NamedTuple):
    """What an eager pass achieves, on one core or on one GPU."""

    operations: float  # a second
    activations: float  # values a second
    calls: float  # a second


_CPU_FLOAT32 = _Speed(operations=8e10, activations=1e9, calls=2e4)
_CPU_BFLOAT16 = _Speed(operations=3e11, activations=1.5e9, calls=2e4)
_GPU = _Speed(operations=1e14, activations=2e11, calls=2e5)


def eager_pass_seconds(size: PassSize, chunk: int, device: torch.device) -> float:
    """Return about how long one image takes to go forward, or backward, through a module that is not compiled."""
    workers = 1
    speed = _GPU
    if device.type == "cpu":
        workers = torch.get_num_threads()
        speed = _CPU_FLOAT32 if size.element_size == torch.float32.itemsize else _CPU_BFLOAT16
    arithmetic = size.operations / speed.operations
    memory = size.total_bytes / size.element_size / speed.activations
    return (arithmetic + memory) / workers + size.tensors / speed.calls / chunk


def repays_compiling(eager_seconds: float, size: PassSize) -> bool:
    """Return whether compiling saves more of so many seconds than it takes."""
    python_seconds = _COMPILE_SECONDS + _COMPILE_SECONDS_A_TENSOR * size.tensors
    return _SAVED_SHARE * eager_seconds >= python_seconds + python_seconds / torch.get_num_threads()
