"""What a CUDA graph takes for granted about its module, as a replay runs no Python and reads by address."""

from itertools import chain, compress
from operator import is_not
from typing import Any

import torch
from torch import Tensor, nn

# The attributes in which every module keeps its sublayers, parameters, buffers and hooks.
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
_MAX_HOST_VALUES = 4096


class ModuleState:
    """A snapshot of a module's attributes, sublayers and hooks, and of where its tensors lie.

    It is compared in every update, so the usual case, in which all are the very same objects, loops only in C.
    """

    def __init__(self, module: nn.Module) -> None:
        attributes = [vars(layer) for layer in module.modules()]
        self._tables = attributes + [table[name] for table in attributes for name in _TABLES if name in table]
        self._values = self._read()
        self._ignored: set[int] = set()
        self._watch_tensors()

    def ignore_results(self) -> None:
        """Stop watching what a pass has replaced since the snapshot, such as the weight of `spectral_norm`."""
        self._ignored = set(self._replaced(self._read()))
        self._watch_tensors()

    def has_changed(self) -> bool:
        """Return whether the module may now compute something else than a graph of the snapshot's time."""
        values = self._read()
        if len(values) != len(self._values) or _places(self._tensors) != self._places:
            return True
        for position in self._replaced(values):
            if position not in self._ignored and not _are_equal(values[position], self._values[position]):
                return True
        return not all(torch.equal(tensor, copy) for tensor, copy in self._host_copies)

    def _read(self) -> list[Any]:
        return list(chain.from_iterable(map(dict.values, self._tables)))

    def _replaced(self, values: list[Any]) -> list[int]:
        return list(compress(range(len(values)), map(is_not, values, self._values, strict=False)))

    def _watch_tensors(self) -> None:
        watched = [value for position, value in enumerate(self._values) if position not in self._ignored]
        self._tensors = [value for value in watched if isinstance(value, Tensor) and value.layout == torch.strided]
        self._places = _places(self._tensors)
        # A graph holds the values of the constants that it was sent from the host.
        on_host = [tensor for tensor in self._tensors if tensor.is_cpu and tensor.numel() <= _MAX_HOST_VALUES]
        self._host_copies = [(tensor, tensor.detach().clone()) for tensor in on_host]


def _places(tensors: list[Tensor]) -> list[tuple[int, bool]]:
    return [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]


def _are_equal(first: object, second: object) -> bool:
    return isinstance(first, int | float | str) and type(first) is type(second) and first == second
