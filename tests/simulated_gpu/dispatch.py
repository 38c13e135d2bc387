"""Every operation passes through here: it is checked, run and counted, and its results get their place."""

import threading
from contextlib import contextmanager
from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu.generators import check_generator
from simulated_gpu.gpu import SilentFault
from simulated_gpu.kernels import has_own_kernel, kernel_for, launches_of
from simulated_gpu.memory import ANYWHERE, GPU, HOST, pin, pinned_of, plain_storage
from simulated_gpu.rules import check_dtype, check_host_access, check_operation

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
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


class _Operation:
    """What the dispatcher needs to know of an operation. Asking torch each time would double a test's time."""

    def __init__(self, func):
        has_kernel = func.has_kernel_for_dispatch_key
        is_aten = func.namespace == "aten"
        # Made of other operations. Only in inference mode does it arrive whole.
        self.is_composite = is_aten and has_kernel(_COMPOSITE) and not has_kernel(torch._C.DispatchKey.CPU)
        is_view = func.is_view or torch.Tag.inplace_view in func.tags
        self.does_no_work = not is_aten or is_view or func._opname in _WITHOUT_WORK
        self.only_allocates = func._opname in _ALLOCATING
        self.is_copy = func._opname in ("copy_", "_to_copy")
        self.is_in_place = func._schema.is_mutable
        self.has_own_kernel = has_own_kernel(func)


_operation = cache(_Operation)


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
        operation = _operation(func)
        with torch._C.DisableTorchFunction():
            if operation.is_composite:
                with _pushed(self):
                    return func._op_dk(_COMPOSITE, *args, **kwargs)
            if operation.does_no_work:
                return func._op(*args, **kwargs)
            return _Call(self._gpu, func, operation, args, kwargs).run()


class _Call:
    """One call of an operation."""

    def __init__(self, gpu, func, operation, args, kwargs):
        self._gpu = gpu
        self._func = func
        self._operation = operation
        self._args = args
        self._kwargs = kwargs
        self._tensors = tensors_in((*args, *kwargs.values()) if kwargs else args)
        self._storages = [plain_storage(tensor) for tensor in self._tensors]
        self._places = [getattr(storage, "place", HOST) for storage in self._storages]
        self._destination = _request.place
        if operation.is_copy and operation.is_in_place:
            self._destination = None if self._places[0] == ANYWHERE else self._places[0]
        self._place = self._destination or _common_place(self._places)

    def run(self):
        gpu = self._gpu
        place = self._place
        if self._operation.is_copy and {self._destination, self._places[-1]} == {GPU, HOST}:
            return self._transfer()
        if self._kwargs.get("generator") is not None:
            check_generator(gpu, self._kwargs["generator"], on_gpu=place == GPU)
        if place == GPU and self._destination is None:
            check_operation(gpu, self._func, self._args, self._kwargs, self._tensors, self._places)
        if place == GPU or (place == ANYWHERE and gpu.capture is not None):
            return self._launch()
        for position, storage in enumerate(self._storages):
            if hasattr(storage, "pinned"):
                is_written = position == 0 and self._operation.is_in_place
                check_host_access(gpu, self._tensors[position], is_written)
        result = self._func._op(*self._args, **self._kwargs)
        return result if place == HOST else map_tensors(self._put, result)

    def _launch(self):
        gpu = self._gpu
        kernel = self._func._op
        if self._operation.has_own_kernel:
            kernel = kernel_for(gpu, self._func, self._args, self._kwargs)
        is_work = not self._operation.only_allocates
        is_recorded = is_work and gpu.capture is not None
        if is_recorded:
            gpu.capture.remember(self._tensors, self._kwargs.get("generator"))
        elif is_work:
            for _ in range(launches_of(self._func, self._args)):
                gpu.launch()
        result = map_tensors(self._put, kernel(*self._args, **self._kwargs))
        if is_recorded:
            gpu.capture.record(kernel, self._args, self._kwargs, result)
        return result

    def _transfer(self):
        """Copy between the host and the GPU. Unless the copy is non-blocking, the host waits for it."""
        gpu = self._gpu
        is_upload = self._place == GPU
        makes_host_tensor = not (is_upload or self._operation.is_in_place)
        is_non_blocking = self._kwargs.get("non_blocking") or self._args[2:] == (True,)
        on_host = self._tensors[-1 if is_upload else 0]
        is_pinned = makes_host_tensor or pinned_of(on_host) is not None
        check_dtype(gpu, self._kwargs.get("dtype"))
        if is_non_blocking and not is_pinned and gpu.kind == "mps":
            raise SilentFault("Apple's GPU may copy from memory that the host has freed or changed meanwhile.")
        returns_at_once = is_non_blocking and (is_pinned or (is_upload and gpu.capture is None))
        if not returns_at_once:
            gpu.wait("a blocking copy")

        if makes_host_tensor:
            gpu.launch()
            result = self._func(*self._args, **self._kwargs)
            on_host = pin(result) if is_non_blocking else result
        else:
            result = self._launch()
        if is_non_blocking and is_pinned and is_upload:
            pinned_of(on_host).read_at = gpu.queued
        elif is_non_blocking and is_pinned:
            pinned_of(on_host).written_at = gpu.queued
        return result

    def _put(self, tensor):
        """Return a result of this call, which is at the call's place if it is new."""
        gpu = self._gpu
        storage = plain_storage(tensor)
        if storage is None:
            return tensor
        is_new = storage not in self._storages
        if self._place == GPU:
            check_dtype(gpu, tensor.dtype)
        if is_new and gpu.capture is not None and storage.nbytes():
            return gpu.capture.move_to_pool(tensor, self._place)
        if self._place == GPU and (is_new or getattr(storage, "place", HOST) == ANYWHERE):
            gpu.memory.take(storage)
        elif is_new:
            storage.place = self._place
        return tensor


def _common_place(places):
    if GPU in places:
        return GPU
    return HOST if HOST in places else ANYWHERE
