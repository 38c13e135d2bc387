"""The functions of torch that name a tensor's device, patched to set and read the simulator's tag."""

from functools import wraps

import torch

from simulated_gpu.dispatch import results_on
from simulated_gpu.gpu import Gpu
from simulated_gpu.memory import GPU, HOST, pin, pinned_of, place_of, storage_of
from simulated_gpu.rules import check_host_access

_BASE = torch._C.TensorBase
_CPU = torch.device("cpu")
_parse_to = torch._C._nn._parse_to
_deepcopy = torch.Tensor.__deepcopy__

_FACTORIES = (
    *("empty", "empty_strided", "zeros", "ones", "full", "scalar_tensor", "eye", "arange", "linspace", "logspace"),
    *("rand", "randn", "randint", "randperm", "tril_indices", "triu_indices"),
)
_FACTORIES_LIKE = ("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like")
_FACTORY_METHODS = ("new_empty", "new_empty_strided", "new_zeros", "new_ones", "new_full")


def _place_named(device):
    """Return `GPU` or `HOST`, or None for a device that is not simulated, such as "meta"."""
    device = Gpu.current.device if isinstance(device, int) else torch.device(device)
    if device.type == Gpu.current.kind:
        if device.index:
            raise Gpu.current.error(torch.AcceleratorError("CUDA error: invalid device ordinal"))
        return GPU
    return HOST if device.type == "cpu" else None


def _factory(make, follows_a_tensor):
    """Return `make` with a `device` that may be the GPU. By default it is a given tensor's, or the host."""

    @wraps(make)
    def make_on_device(*args, device=None, pin_memory=False, **kwargs):
        if Gpu.current is None:  # a module that was imported meanwhile has kept this function
            return make(*args, device=device, pin_memory=pin_memory, **kwargs)
        if device is None:
            place = None if follows_a_tensor else HOST
        else:
            place = _place_named(device)
            kwargs["device"] = device if place is None else _CPU
        with results_on(place):
            tensor = make(*args, **kwargs)
        return pin(tensor) if pin_memory else tensor

    return make_on_device


def _from_data(make):
    """Return `make`, which builds a tensor from Python's or NumPy's values, with a copy to the GPU after it."""

    @wraps(make)
    def make_on_device(data, *args, device=None, **kwargs):
        if Gpu.current is None or device is None or _place_named(device) is None:
            if Gpu.current is not None and kwargs.pop("pin_memory", False):
                return pin(make(data, *args, device=device, **kwargs))
            return make(data, *args, device=device, **kwargs)
        requires_grad = kwargs.pop("requires_grad", False)
        tensor = make(data, *args, **kwargs).to(device)
        return tensor.requires_grad_() if requires_grad else tensor

    return make_on_device


def _new_tensor(self, data, dtype=None, device=None):
    return torch.tensor(data, dtype=dtype or self.dtype, device=device or self.device)


class _Move(torch.autograd.Function):
    """A copy between devices, whose gradient goes back to where its input was."""

    @staticmethod
    def forward(ctx, tensor, place, options):
        ctx.origin = tensor.device, tensor.dtype
        with results_on(place):
            return _BASE.to(tensor, copy=True, **options)

    @staticmethod
    def backward(ctx, gradient):
        return gradient.to(*ctx.origin), None, None


def _parse_to_with_tags(*args, **kwargs):
    if args and isinstance(args[0], torch.Tensor):
        args = (args[0].device, args[0].dtype, *args[1:])
    return _parse_to(*args, **kwargs)


def _to(self, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = _parse_to_with_tags(*args, **kwargs)
    place = None if device is None else _place_named(device)
    if place is None or storage_of(self) is None:
        return _BASE.to(self, *args, copy=copy, **kwargs)
    options = {"dtype": dtype or self.dtype, "memory_format": memory_format or torch.preserve_format}
    if _is_on_gpu(self) == (place == GPU):
        return _BASE.to(self, copy=copy, **options)
    options["non_blocking"] = non_blocking
    if self.requires_grad and torch.is_grad_enabled():
        return _Move.apply(self, place, options)
    with results_on(place):
        return _BASE.to(self, copy=True, **options)


def _is_on_gpu(self):
    return place_of(self) == GPU


def _device(self):
    return Gpu.current.device if _is_on_gpu(self) else _BASE.device.__get__(self)


def _numpy(self, *, force=False):
    gpu = Gpu.current
    if _is_on_gpu(self):
        if not force:
            raise gpu.error(TypeError(f"can't convert {gpu.device} device type tensor to numpy."))
        self = self.cpu()
    check_host_access(gpu, self, writes=False)
    return _BASE.numpy(self, force=force)


def _tolist(self):
    if _is_on_gpu(self):
        Gpu.current.wait("tolist")
    check_host_access(Gpu.current, self, writes=False)
    return _BASE.tolist(self)


def _pin_memory(self):
    if _is_on_gpu(self):
        raise Gpu.current.error(RuntimeError("cannot pin a GPU tensor, only dense CPU tensors can be pinned"))
    return self if pinned_of(self) else pin(self.clone())


def _deepcopy_in_place(self, memo):
    """torch copies the storage into one that it makes on the CPU."""
    if not _is_on_gpu(self):
        return _deepcopy(self, memo)
    with torch._C._DisableTorchDispatch():
        clone = _deepcopy(self, memo)
    if not _is_on_gpu(clone):
        Gpu.current.memory.take(storage_of(clone))
    return clone


def _one_hot(labels, num_classes=-1):
    """On a CPU, torch reads the labels to check their range. On a GPU it does not."""
    if num_classes == -1:
        num_classes = int(labels.max()) + 1
    return labels.new_zeros(*labels.shape, num_classes).scatter_(-1, labels.unsqueeze(-1), 1)


def _seen_by_modes(function, name):
    """Return `function` as torch's own are: a `TorchFunctionMode` gets the call first, with its arguments."""

    def overridable(*args, **kwargs):
        if torch._C._is_torch_function_mode_enabled():
            return torch.overrides.handle_torch_function(overridable, (), *args, **kwargs)
        return function(*args, **kwargs)

    overridable.__name__ = name
    return overridable


def install(patch, gpu):
    for name in (*_FACTORIES, *_FACTORIES_LIKE):
        patch.setattr(torch, name, _factory(getattr(torch, name), follows_a_tensor=name in _FACTORIES_LIKE))
    for name in ("tensor", "as_tensor"):
        patch.setattr(torch, name, _seen_by_modes(_from_data(getattr(torch, name)), name))
    patch.setattr(torch._C._nn, "_parse_to", _parse_to_with_tags)
    patch.setattr(torch.nn.functional, "one_hot", _one_hot)

    members = {name: _factory(getattr(_BASE, name), follows_a_tensor=True) for name in _FACTORY_METHODS}
    members |= {
        "device": property(_device),
        f"is_{gpu.kind}": property(_is_on_gpu),
        "is_cpu": property(lambda self: _device(self).type == "cpu"),
        "to": _to,
        "cpu": lambda self, **options: _to(self, _CPU, **options),
        "cuda": lambda self, device=None, **options: _to(self, device or "cuda", **options),
        "type_as": lambda self, other: _to(self, other),
        "new_tensor": _new_tensor,
        "numpy": _numpy,
        "tolist": _tolist,
        "pin_memory": _pin_memory,
        "is_pinned": lambda self: pinned_of(self) is not None,
        "record_stream": lambda self, stream: None,
        "__deepcopy__": _deepcopy_in_place,
    }
    for name in ("to", "cuda", "type_as", "new_tensor"):
        members[name] = _seen_by_modes(members[name], name)
    for name, member in members.items():
        patch.setattr(torch.Tensor, name, member)
