"""Lend the model to a user's function: count what the function runs, and undo whatever it changes."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from toughen.engine import Engine
from toughen.utils.modules import frozen


@contextmanager
def lent(engine: Engine) -> Iterator[nn.Module]:
    """Yield the engine's module itself, frozen and in eval mode. Its passes are added to the engine's.

    It is no copy, as a function may just as well reach the module through a variable of its own.
    """
    module = engine.module
    counter = _PassCounter(module, engine.dtype)
    with (
        frozen(module),
        _layers_restored(module),
        _tensors_restored(module),
        register_module_forward_pre_hook(counter.enter),  # type: ignore[arg-type]  # it may return new inputs
        register_module_forward_hook(counter.leave, always_call=True),
    ):
        yield module
    engine.passes.forward += counter.total(counter.forward)
    engine.passes.backward += counter.total(counter.backward)


@contextmanager
def _layers_restored(module: nn.Module) -> Iterator[None]:
    """Restore each layer's attributes, and its tables of sublayers, tensors and hooks."""
    tables = [vars(layer) for layer in module.modules()]
    tables += [value for attributes in tables for value in attributes.values() if isinstance(value, dict)]
    contents = [dict(table) for table in tables]
    try:
        yield
    finally:
        for table, content in zip(tables, contents, strict=True):
            if _identities(table) != _identities(content):
                table.clear()
                table.update(content)


def _identities(table: dict[Any, Any]) -> list[tuple[Any, int]]:
    return [(key, id(value)) for key, value in table.items()]


@contextmanager
def _tensors_restored(module: nn.Module) -> Iterator[None]:
    """Restore each weight's and buffer's values, type, place in memory and gradient."""
    attributes = (value for layer in module.modules() for value in vars(layer).values())
    tensors = [value for value in chain(module.parameters(), module.buffers(), attributes) if _is_writable(value)]
    # Through `data`, which is unseen by autograd, where an earlier pass may hold the tensor.
    before = [(tensor, tensor.data, tensor.requires_grad, tensor.grad) for tensor in tensors]
    memory = [tensor.data for tensor in tensors]
    values = [torch.empty_like(data) for data in memory]
    _copy_all(values, memory)
    for tensor in tensors:
        tensor.grad = None
    try:
        yield
    finally:
        _copy_all(memory, values)
        for tensor, data, requires_grad, gradient in before:
            tensor.data = data
            tensor.requires_grad = requires_grad
            tensor.grad = gradient


def _is_writable(value: object) -> bool:
    if not isinstance(value, Tensor) or value.layout != torch.strided or value.is_quantized:
        return False
    return value.is_leaf and not value.is_inference() and 0 not in value.stride()


def _copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """Copy in one call for each dtype, as training does this for every batch."""
    for dtype in {target.dtype for target in targets}:
        torch._foreach_copy_(
            [target for target in targets if target.dtype == dtype],
            [source for source in sources if source.dtype == dtype],
        )


class _PassCounter:
    """Counts the images in each outermost call of the model, or of a part of it that has weights."""

    def __init__(self, model: nn.Module, dtype: torch.dtype) -> None:
        self.forward: Counter[int] = Counter()  # by the layer's id
        self.backward: Counter[int] = Counter()
        self._model = model
        self._dtype = dtype
        self._counted = {id(layer) for layer in model.modules() if next(layer.parameters(), None) is not None}
        self._counted.add(id(model))
        self._depth = 0

    def enter(self, layer: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if id(layer) not in self._counted:
            return None
        self._depth += 1
        if self._depth > 1 or not args or not isinstance(args[0], Tensor):
            return None
        # The copy also serves a model that normalises in place, or has another type than the images.
        images = args[0].to(self._dtype, copy=True) if layer is self._model else args[0].clone()
        count = {id(layer): len(images)}
        self.forward.update(count)
        if images.requires_grad:
            images.register_hook(lambda _gradient: self.backward.update(count))
        return (images, *args[1:])

    def leave(self, layer: nn.Module, _args: Any, _output: Any) -> None:
        if id(layer) in self._counted:
            self._depth -= 1

    def total(self, counts: Counter[int]) -> int:
        """Return the passes of the whole model, plus those of the part that was called most on its own."""
        of_parts = [count for layer, count in counts.items() if layer != id(self._model)]
        return counts[id(self._model)] + max(of_parts, default=0)
