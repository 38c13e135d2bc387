"""What a GPU refuses, and which operations make the host wait for it."""

import torch

from simulated_gpu.gpu import SilentFault
from simulated_gpu.memory import GPU, HOST, pinned_of, place_of
from simulated_gpu.mps_operations import without_mps_kernel

# Their result is a Python value, or has a shape that depends on the values, or is checked on the host.
_WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "nonzero", "masked_select", "bincount"),
    *("_unique", "_unique2", "unique_dim", "unique_consecutive"),
    *("_linalg_check_errors", "_linalg_svd", "_linalg_eigh"),
}
_READING_THEIR_FILL_VALUE = {"masked_fill", "masked_fill_", "index_fill", "index_fill_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_WITHOUT_HOST_SCALARS = {
    "cat",
    "stack",
    "index_select",
    "gather",
    "scatter",
    "scatter_",
    "index_copy",
    "index_copy_",
}
_DOUBLES = (torch.float64, torch.complex128)


def check_operation(gpu, func, args, kwargs, tensors, places):
    """Raise or wait as a GPU does before `func`, which is no copy between devices.

    Args:
        gpu: The simulated GPU.
        func: An aten operation, with its `args` and `kwargs`.
        tensors: All tensors among the arguments, in order.
        places: Where each of those is.
    """
    name = func._opname
    if gpu.kind == "mps" and func.name() in without_mps_kernel():
        message = f"The operator '{func.name()}' is not currently implemented for the MPS device."
        raise gpu.error(NotImplementedError(message))
    if name in _INDEXING:
        _check_indexing(gpu, *args[:3])
        return
    if HOST in places:
        _allow_only_host_scalars(gpu, func, tensors, places)
    counts_repeats = func is torch.ops.aten.repeat_interleave.Tensor and kwargs.get("output_size") is None
    reads_fill_value = name in _READING_THEIR_FILL_VALUE and func._overloadname.endswith("Tensor")
    if name in _WAITING or counts_repeats or (reads_fill_value and places[-1] == GPU):
        gpu.wait(name)


def _allow_only_host_scalars(gpu, func, tensors, places):
    """A host tensor of no dimensions counts as a number, but not where it is written to."""
    is_written_on_host = func._schema.is_mutable and places[0] == HOST
    has_host_array = any(place == HOST and tensor.dim() for tensor, place in zip(tensors, places, strict=True))
    if is_written_on_host or has_host_array or func._opname in _WITHOUT_HOST_SCALARS:
        raise _mixed_devices(gpu, func)


def _check_indexing(gpu, tensor, indices, values=None):
    if place_of(tensor) == HOST:
        message = "indices should be either on cpu or on the same device as the indexed tensor (cpu)"
        raise gpu.error(RuntimeError(message))
    has_host_values = values is not None and place_of(values) == HOST
    if has_host_values and values.dim():
        raise _mixed_devices(gpu, "index_put")
    indices = [index for index in indices if index is not None]
    has_mask = any(index.dtype == torch.bool for index in indices)
    has_host_index = any(place_of(index) == HOST for index in indices)
    if has_host_values and has_mask and len(indices) == 1 and not has_host_index:
        return  # torch turns `x[mask] = number` into masked_fill
    if has_mask or has_host_index or has_host_values:
        gpu.wait("indexing")


def _mixed_devices(gpu, operation):
    message = f"Expected all tensors to be on the same device, but found {gpu.device} and cpu in {operation}"
    return gpu.error(RuntimeError(message))


def check_dtype(gpu, dtype):
    """Raise if the GPU cannot hold a tensor of `dtype`."""
    if gpu.kind == "mps" and dtype in _DOUBLES:
        message = "Cannot convert a MPS Tensor to float64 dtype as the MPS framework doesn't support float64."
        raise gpu.error(TypeError(message))


def check_host_access(gpu, tensor, writes):
    """Raise if the host touches pinned memory while a copy from or to the GPU may still be under way."""
    pinned = pinned_of(tensor)
    if pinned is None:
        return
    if pinned.written_at > gpu.finished:
        raise SilentFault("The host uses the result of a non-blocking copy without waiting for it.")
    if writes and pinned.read_at > gpu.finished:
        raise SilentFault("The host overwrites pinned memory that a non-blocking copy may still be reading.")
