"""Every operation passes through here: it is checked, run and counted, and its results get their place."""

import threading
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu.generators import check_generator
from simulated_gpu.gpu import SilentFault
from simulated_gpu.kernels import kernel_for
from simulated_gpu.memory import ANYWHERE, GPU, HOST, pin, pinned_of, place_of, storage_of
from simulated_gpu.rules import check_dtype, check_host_access, check_operation

_WITHOUT_WORK = {"set_", "_unsafe_view", "record_stream", "is_same_size", "_has_compatible_shallow_copy_type"}
_ALLOCATING = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}


class _Request(threading.local):
    place = None


_request = _Request()


@contextmanager
def results_on(place):
    """Put the new tensors of this thread at `place`. torch cannot pass that on, as to it all are on the CPU."""
    before = _request.place
    _request.place = place
    try:
        yield
    finally:
        _request.place = before


@contextmanager
def in_every_thread(patch, gpu):
    """Dispatch to `gpu` in this thread, and in those that start from now on."""
    run = threading.Thread.run

    def run_with_gpu(thread):
        with _pushed(_Dispatcher(gpu)):
            run(thread)

    patch.setattr(threading.Thread, "run", run_with_gpu)
    with _pushed(_Dispatcher(gpu)):
        yield


@contextmanager
def _pushed(mode):
    """Enter `mode` without its `__enter__`, which sets flags that all threads share."""
    torch._C._push_on_torch_dispatch_stack(mode)
    try:
        yield
    finally:
        torch._C._pop_torch_dispatch_stack(None)


@cache
def _is_composite(func):
    """Return whether `func` is made of other operations. Only in inference mode does it arrive whole."""
    key = torch._C.DispatchKey
    return func.has_kernel_for_dispatch_key(key.CompositeImplicitAutograd) and not (
        func.has_kernel_for_dispatch_key(key.CPU)
    )


@cache
def _does_no_work(func):
    is_foreign = func.namespace != "aten"
    return is_foreign or func.is_view or torch.Tag.inplace_view in func.tags or func._opname in _WITHOUT_WORK


def tensors_in(values):
    """Return the tensors among `values`, also those in a list."""
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += [item for item in value if isinstance(item, torch.Tensor)]
    return tensors


def map_tensors(function, value):
    """Return `value` with `function` applied to each tensor in it."""
    if isinstance(value, torch.Tensor):
        return function(value)
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(function, item) for item in value)
    return value


class _Dispatcher(TorchDispatchMode):
    def __init__(self, gpu):
        super().__init__()
        self._gpu = gpu

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # nothing is compiled, and the wrapper that hides a mode from the compiler is slow

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            if func.namespace == "aten" and _is_composite(func):
                with _pushed(self):
                    return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
            if _does_no_work(func):
                return func(*args, **kwargs)
            return self._run(func, args, kwargs)

    def _run(self, func, args, kwargs):
        gpu = self._gpu
        tensors = tensors_in((*args, *kwargs.values()))
        places = [place_of(tensor) for tensor in tensors]
        destination = _request.place
        if func._opname == "copy_":
            destination = None if places[0] == ANYWHERE else places[0]
        if func._opname in ("copy_", "_to_copy") and {destination, places[-1]} == {GPU, HOST}:
            return self._transfer(func, args, kwargs, destination)

        place = destination or _common_place(places)
        if kwargs.get("generator") is not None:
            check_generator(gpu, kwargs["generator"], on_gpu=place == GPU)
        if place == GPU and destination is None:
            check_operation(gpu, func, args, kwargs, tensors, places)
        if place == GPU or (place == ANYWHERE and gpu.capture is not None):
            return self._launch(func, args, kwargs, tensors, place)
        for position, tensor in enumerate(tensors):
            check_host_access(gpu, tensor, writes=position == 0 and func._schema.is_mutable)
        result = func(*args, **kwargs)
        return result if place == HOST else self._placed(result, tensors, ANYWHERE)

    def _launch(self, func, args, kwargs, tensors, place):
        gpu = self._gpu
        kernel = kernel_for(gpu, func, args, kwargs)
        if func._opname in _ALLOCATING:
            return self._placed(kernel(*args, **kwargs), tensors, place)
        if gpu.capture is None:
            gpu.launch()
            return self._placed(kernel(*args, **kwargs), tensors, place)
        gpu.capture.remember(tensors, kwargs.get("generator"))
        result = self._placed(kernel(*args, **kwargs), tensors, place)
        gpu.capture.record(kernel, args, kwargs, result)
        return result

    def _transfer(self, func, args, kwargs, destination):
        """Copy between the host and the GPU. Unless the copy is non-blocking, the host waits for it."""
        gpu = self._gpu
        tensors = tensors_in(args)
        is_in_place = func._opname == "copy_"
        is_non_blocking = kwargs.get("non_blocking") or (len(args) > 2 and args[2])
        on_host = tensors[-1] if destination == GPU else tensors[0]
        is_pinned = pinned_of(on_host) is not None or (destination == HOST and not is_in_place)
        check_dtype(gpu, kwargs.get("dtype"))
        if is_non_blocking and not is_pinned and gpu.kind == "mps":
            raise SilentFault("Apple's GPU may copy from memory that the host has freed or changed meanwhile.")
        if not is_non_blocking or (not is_pinned and (destination == HOST or gpu.capture is not None)):
            gpu.wait("a blocking copy")
        if destination == GPU or is_in_place:
            result = self._launch(func, args, kwargs, tensors, destination)
        else:
            gpu.launch()
            result = on_host = func(*args, **kwargs)
            if is_non_blocking:
                pin(result)
        pinned = pinned_of(on_host)
        if is_non_blocking and pinned is not None:
            if destination == GPU:
                pinned.read_at = gpu.queued
            else:
                pinned.written_at = gpu.queued
        return result

    def _placed(self, result, inputs, place):
        """Return `result` with each new tensor in it at `place`."""
        gpu = self._gpu
        given = [storage_of(tensor) for tensor in inputs]

        def put(tensor):
            storage = storage_of(tensor)
            if storage is None:
                return tensor
            is_new = not any(storage is other for other in given)
            if place == GPU:
                check_dtype(gpu, tensor.dtype)
            if is_new and gpu.capture is not None and storage.nbytes():
                return gpu.capture.move_to_pool(tensor, place)
            if place == GPU and (is_new or getattr(storage, "place", HOST) == ANYWHERE):
                gpu.memory.take(storage, getattr(getattr(storage, "allocation", None), "block", None))
            elif is_new:
                storage.place = place
            return tensor

        return map_tensors(put, result)


def _common_place(places):
    if GPU in places:
        return GPU
    return HOST if HOST in places else ANYWHERE
