"""Stand-ins for the functions that `torch.save` names to rebuild tensors. They trust none of their arguments."""

import math
from dataclasses import dataclass
from pickle import UnpicklingError
from typing import TypeGuard

import torch
from torch import Tensor

from toughen.models.checkpoints.inert_pickle import Builders, Inert

_MAX_DIMENSIONS = 64
_SMALL_TENSOR = 2**20  # values; up to here a tensor may be expanded beyond the size of its file

_STORAGE_DTYPES = {
    "DoubleStorage": torch.float64,
    "FloatStorage": torch.float32,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
    "ComplexDoubleStorage": torch.complex128,
    "ComplexFloatStorage": torch.complex64,
    "UntypedStorage": torch.uint8,
    # Quantised tensors stay inert, but the legacy format needs their width to find the next storage.
    "QInt32Storage": torch.int32,
    "QInt8Storage": torch.int8,
    "QUInt8Storage": torch.uint8,
    "QUInt4x2Storage": torch.uint8,
    "QUInt2x4Storage": torch.uint8,
}
_DTYPES = {
    str(dtype): dtype
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype and not str(dtype).startswith("torch.q")
}


@dataclass(eq=False)
class Storage:
    """The bytes that one or more tensors view."""

    content: Tensor
    dtype: torch.dtype
    needs_byte_swap: bool = False

    def values(self, dtype: torch.dtype) -> Tensor:
        """Return the content as a flat tensor of `dtype` that shares its memory."""
        count = len(self.content) // dtype.itemsize
        if count == 0:
            return torch.empty(0, dtype=dtype)
        if self.content.storage_offset() % dtype.itemsize:
            raise UnpicklingError("a view of a storage is misaligned")
        content = self.content[: count * dtype.itemsize]
        if self.needs_byte_swap:  # only now, because an untyped storage does not know how wide its numbers are
            width = dtype.itemsize // 2 if dtype.is_complex else dtype.itemsize
            numbers = content.view(-1, width)
            numbers.copy_(numbers.flip(1))
            self.needs_byte_swap = False
        return content.view(dtype)


def is_count(value: object) -> TypeGuard[int]:
    """Return whether `value` can be a size, an offset or a stride."""
    return type(value) is int and 0 <= value < 2**62


def storage_dtype(storage_class: object) -> torch.dtype:
    """Return the dtype of a class such as `torch.FloatStorage` or `torch.cuda.FloatStorage`."""
    name = storage_class.name.rpartition(".")[2] if isinstance(storage_class, Inert) else ""
    if name not in _STORAGE_DTYPES:
        raise UnpicklingError("a storage has an unknown type")
    return _STORAGE_DTYPES[name]


def tensor_builders(file_size: int) -> Builders:
    """Return the stand-ins by the names that torch pickles. All give plain CPU tensors without attributes."""
    max_values = max(file_size, _SMALL_TENSOR)

    def typed(
        storage: object,
        offset: object,
        shape: object,
        strides: object,
        _requires_grad: object = None,
        _hooks: object = None,
        flags: object = None,
    ) -> object:
        if not isinstance(storage, Storage):
            raise UnpicklingError("a tensor has no storage")
        return _with_flags(_view(storage.values(storage.dtype), offset, shape, strides, max_values), flags)

    def untyped(
        storage: object,
        offset: object,
        shape: object,
        strides: object,
        _requires_grad: object,
        _hooks: object,
        dtype: object,
        flags: object = None,
    ) -> object:
        if not (isinstance(storage, Storage) and isinstance(dtype, Inert)):
            raise UnpicklingError("a tensor has no storage or no dtype")
        if dtype.name not in _DTYPES:
            return Inert(dtype.name)
        return _with_flags(_view(storage.values(_DTYPES[dtype.name]), offset, shape, strides, max_values), flags)

    plain: Builders = {
        "torch._utils._rebuild_tensor": typed,
        "torch._utils._rebuild_tensor_v2": typed,
        "torch._utils._rebuild_tensor_v3": untyped,
    }

    def subclass(function: object, _class: object, arguments: object, _state: object) -> object:
        if not (isinstance(function, Inert) and isinstance(arguments, tuple)):
            raise UnpicklingError("a tensor subclass is malformed")
        if function.name not in plain:
            return Inert(function.name)
        return plain[function.name](*arguments)

    return {
        **plain,
        "torch._tensor._rebuild_from_type": subclass,
        "torch._tensor._rebuild_from_type_v2": subclass,
        "torch._utils._rebuild_parameter": _wrapped_tensor,
        "torch._utils._rebuild_parameter_with_state": _wrapped_tensor,
        "torch._utils._rebuild_device_tensor_from_cpu_tensor": _wrapped_tensor,
    }


def _wrapped_tensor(tensor: object, _first: object, _second: object, _third: object = None) -> object:
    """Return the tensor inside a parameter or a device's wrapper. The other arguments leave its values alone."""
    return tensor


def _with_flags(tensor: Tensor, flags: object) -> object:
    """Apply the marks that `conj()` and `conj().imag` leave on a view in place of changing its values."""
    if not isinstance(flags, dict):
        return tensor
    if flags.get("neg") is True:
        return Inert("torch.negated_view")  # public torch can only make this as a copy, which has no bound
    return tensor.conj() if flags.get("conj") is True else tensor


def _view(values: Tensor, offset: object, shape: object, strides: object, max_values: int) -> Tensor:
    """Return a view of `values`, after checking that it lies inside them and has at most `max_values`."""
    if not (is_count(offset) and _are_counts(shape) and _are_counts(strides) and len(shape) == len(strides)):
        raise UnpicklingError("a tensor has an impossible shape, stride or offset")
    if 0 not in shape:
        last = offset + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))
        if last >= len(values):
            raise UnpicklingError("a tensor reaches beyond its storage")
    # An empty tensor counts too, since callers size layers by its other dimensions.
    if math.prod(max(length, 1) for length in shape) > max_values:
        raise OverflowError("a tensor that is expanded far beyond the values stored for it")
    if 0 in shape:
        return torch.empty(shape, dtype=values.dtype)
    return values.as_strided(shape, strides, values.storage_offset() + offset)


def _are_counts(values: object) -> TypeGuard[tuple[int, ...]]:
    return isinstance(values, tuple) and len(values) <= _MAX_DIMENSIONS and all(map(is_count, values))
