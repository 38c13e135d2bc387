"""Keeps on the GPU the small constants that a module sends there in every pass.

`transforms.Normalize` copies its mean and deviation from the host, and reads back whether a deviation is zero.
Each of those makes the host wait, which a CUDA graph cannot hold.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_MAX_VALUES = 4096
_MAX_CONSTANTS = 256  # a module that makes new ones in every pass must not fill the GPU
_FACTORIES = {"tensor", "as_tensor", "asarray"}
_TESTS = {"eq", "__eq__", "ne", "__ne__", "gt", "ge", "lt", "le", "any", "all"}
_READS = {"__bool__", "__float__", "__int__", "item", "tolist"}


class CachedConstants(TorchFunctionMode):
    """Serves constants from copies on the GPU, which it finds by their values, and tests them on the host."""

    def __init__(self) -> None:
        super().__init__()
        self._on_device: dict[Hashable, Tensor] = {}
        self._on_host: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a tensor of this pass, and its values

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if args and id(args[0]) in self._on_host and not kwargs and all(_is_number(arg) for arg in args[1:]):
            _, values = self._on_host[id(args[0])]
            if name in _READS:
                return func(values, *args[1:])
            if name in _TESTS:
                return self._remember(func(*args), func(values, *args[1:]))

        upload = _as_upload(name, args, kwargs)
        if upload is not None:
            values, device = upload
            return self._remember(self._device_copy(values, device), values)
        if name != "__get__":  # any other call may write to them
            self._on_host.clear()
        if name == "__getitem__" and args[0].is_cuda:
            return func(args[0], self._with_device_lists(args[1], args[0].device))
        return func(*args, **kwargs)

    def _remember(self, tensor: Tensor, values: Tensor) -> Tensor:
        self._on_host[id(tensor)] = tensor, values
        return tensor

    def _device_copy(self, values: Tensor, device: torch.device) -> Tensor:
        key = (device, values.dtype, values.shape, repr(values.tolist()))
        if key not in self._on_device:
            if len(self._on_device) >= _MAX_CONSTANTS:
                return values.to(device)
            self._on_device[key] = values.to(device)
        return self._on_device[key].clone()  # the module may write to it

    def _with_device_lists(self, index: Any, device: torch.device) -> Any:
        """Return `index` with a tensor for each list of positions, as in `x[:, [2, 1, 0]]`."""
        if isinstance(index, tuple):
            return tuple(self._device_positions(part, device) for part in index)
        return self._device_positions(index, device)

    def _device_positions(self, part: Any, device: torch.device) -> Any:
        if isinstance(part, list | tuple) and part and all(type(position) is int for position in part):
            part = torch.tensor(part)
        is_on_host = isinstance(part, Tensor) and part.is_cpu and part.dtype == torch.long
        if is_on_host and part.dim() > 0 and part.numel() <= _MAX_VALUES:
            return self._device_copy(part, device)
        return part


def _is_number(value: object) -> bool:
    return isinstance(value, int | float)


def _as_upload(name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Tensor, torch.device] | None:
    """Return the values and their destination if a call copies a small constant to a GPU, else None."""
    options = dict(kwargs)
    if name in _FACTORIES and len(args) == 1:
        data = args[0]
    elif name in _FACTORIES and "data" in options:
        data = options.pop("data")
    elif name == "new_tensor" and len(args) == 2:
        data = args[1]
        options = {"dtype": args[0].dtype, "device": args[0].device} | options
    elif name in ("to", "type_as", "cuda") and args[0].is_cpu:
        data = args[0]
        options |= {"device": "cuda"} if name == "cuda" else {}
        for arg in args[1:]:
            options |= _options_of(arg)
    else:
        return None

    options.pop("non_blocking", None)
    if options.pop("requires_grad", False):
        return None
    device = options.pop("device", None)
    if (
        device is None
        or torch.device(device).type != "cuda"
        or options.keys() - {"dtype"}
        or not _is_constant(data)
    ):
        return None
    values = torch.as_tensor(data, dtype=options.get("dtype")).clone()
    return (values, torch.device(device)) if values.numel() <= _MAX_VALUES else None


def _options_of(argument: Any) -> dict[str, Any]:
    """Return the meaning of a positional argument of `Tensor.to`."""
    if isinstance(argument, Tensor):
        return {"dtype": argument.dtype, "device": argument.device}
    if isinstance(argument, torch.dtype):
        return {"dtype": argument}
    if isinstance(argument, bool):
        return {"non_blocking": argument}
    return {"device": argument}


def _is_constant(data: Any) -> bool:
    """Return whether `data` lies wholly on the host, and needs no gradient."""
    if isinstance(data, list | tuple):
        return all(map(_is_constant, data))
    if isinstance(data, Tensor):
        return data.is_cpu and data.layout == torch.strided and not data.requires_grad
    return True
