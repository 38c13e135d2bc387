"""What a traced pass or a CUDA graph takes for granted about its module, as neither runs its Python code."""

import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, compress
from operator import is_not
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

# The attributes in which every module keeps its sublayers, parameters, buffers and hooks.
_TABLES = [name for name, value in vars(nn.Module()).items() if isinstance(value, dict)]
_MAX_HOST_VALUES = 4096


class ModuleState:
    """A snapshot of a module's attributes, sublayers and hooks, and of where its tensors lie.

    It is compared in every update, so the usual case, in which all are the very same objects, loops only in C.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        self._device = device
        attributes = [vars(layer) for layer in module.modules()]
        self._tables = attributes + [table[name] for table in attributes for name in _TABLES if name in table]
        self._values = self._read()
        self._ignored: set[int] = set()
        self._watch_tensors()

    def ignore_results(self) -> list[Any]:
        """Stop watching what a pass has replaced, such as the weight of `spectral_norm`. Return the old values."""
        self._ignored = set(self._replaced(self._read()))
        self._watch_tensors()
        return [self._values[position] for position in self._ignored]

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
        # A graph on a GPU holds the values of the constants that it was sent from the host.
        on_host = [tensor for tensor in self._tensors if tensor.is_cpu and self._device.type != "cpu"]
        on_host = [tensor for tensor in on_host if tensor.numel() <= _MAX_HOST_VALUES]
        self._host_copies = [(tensor, tensor.detach().clone()) for tensor in on_host]


def _places(tensors: list[Tensor]) -> list[tuple[int, bool]]:
    return [(tensor.data_ptr(), tensor.requires_grad) for tensor in tensors]


def _are_equal(first: object, second: object) -> bool:
    return isinstance(first, int | float | str) and type(first) is type(second) and first == second


@contextmanager
def attributes_kept(module: nn.Module) -> Iterator[None]:
    """Restore the attributes of the module's layers afterwards, and the items of those that are lists or dicts."""
    containers = [*map(vars, module.modules()), *_own_containers(module)]
    copies = [container.copy() for container in containers]
    try:
        yield
    finally:
        for container, copy in zip(containers, copies, strict=True):
            if isinstance(container, list):
                container[:] = copy
            else:
                container.clear()
                container.update(copy)


def _own_containers(module: nn.Module) -> Iterator[Any]:
    """Yield the lists and dicts that the module's layers hold, without torch's own."""
    for layer in module.modules():
        for name, value in vars(layer).items():
            if type(value) in (list, dict) and name not in _TABLES:
                yield value


@contextmanager
def unchanged_python_state(module: nn.Module, device: torch.device) -> Iterator[None]:
    """Raise if a pass changes something on the host, such as a counter, which would stand still in a graph."""
    before = _python_state(module, device)
    yield
    if _python_state(module, device) != before:
        raise RuntimeError("a pass changes its Python state")


def _python_state(module: nn.Module, device: torch.device) -> bytes:
    numbers = []
    for layer in module.modules():
        numbers += [value for value in vars(layer).values() if isinstance(value, int | float)]
    numbers += map(len, _own_containers(module))
    addresses = [tensor.data_ptr() for tensor in chain(module.parameters(), module.buffers())]
    generators: list[Any] = [random.getstate(), np.random.get_state()]
    if device.type != "cpu":  # on a CPU, the graph itself draws from this one
        generators.append(torch.get_rng_state().tolist())
    return pickle.dumps([numbers, generators, addresses])
