"""A GPU simulated in the host's memory, so that the code for a GPU is tested where there is none.

    with simulate(Gpu(capability=(7, 5))) as gpu:
        toughen.train("smallcnn", "digits", device="cuda")
    print(gpu.launches.total(), gpu.waits.most_common(3), gpu.memory.peak_reserved)

Its tensors are CPU tensors whose storages are tagged (`memory.py`), and torch is patched to report the tag as their
device (`tensor_api.py`, `device_api.py`). Each operation must keep the device's rules (`rules.py`), and is counted
or recorded in a graph (`dispatch.py`, `graphs.py`).

It cannot show the order of streams, the GPU's own kernels and autocast lists, NCCL, a second GPU, or what
`torch.compile` makes: a compiled function runs as it is.
"""

from contextlib import contextmanager

import pytest
import torch._dynamo
import torch.utils._device

from simulated_gpu import device_api, dispatch, generators, tensor_api
from simulated_gpu.gpu import Gpu, SilentFault

__all__ = ["Gpu", "SilentFault", "simulate"]


@contextmanager
def simulate(gpu):
    """Make `gpu` the one accelerator that torch sees, and leave torch as it was afterwards."""
    # torch keeps tables of its own functions, which must not get the patched ones. Most are made with `_dynamo`.
    torch.utils._device._device_constructors()
    torch.overrides.get_ignored_functions()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Gpu, "current", gpu)
        for module in (generators, tensor_api, device_api):
            module.install(patch, gpu)
        with dispatch.in_every_thread(patch, gpu):
            yield gpu
