"""Ways to catch a tensor inside a module while it runs, and to find its last features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.models.trace import Call, Trace
from toughen.utils.errors import ToughenError, unknown

LAYER_SEPARATOR = "+"
_HEADS = {"linear", "conv2d", "matmul", "mm", "__matmul__"}
_POOLS_AND_RESHAPES = {
    *("adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "mean"),
    *("contiguous", "dropout", "flatten", "reshape", "squeeze", "view"),
}


class Tap(Protocol):
    def listen(self, module: nn.Module, caught: list[Tensor]) -> AbstractContextManager[Any]:
        """Once the context has closed, the wanted tensor is the first in `caught`."""


class _Listener(TorchFunctionMode):
    def __init__(self, tap: ArgumentTap, caught: list[Tensor]) -> None:
        super().__init__()
        self.tap, self.caught = tap, caught

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if func is self.tap.func and args:
            self.caught.append(args[0])
            if len(self.caught) > self.tap.later_calls + 1:
                self.caught.pop(0)
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class ArgumentTap:
    """The input of a torch function, so it also reaches code that no submodule wraps.

    Calls are counted from the end, which holds even if earlier layers are skipped at random.
    """

    func: Callable[..., Any]
    later_calls: int

    @classmethod
    def at(cls, call: Call, trace: Trace) -> ArgumentTap:
        later = trace.calls[trace.calls.index(call) + 1 :]
        return cls(call.func, sum(other.func is call.func for other in later))

    def listen(self, module: nn.Module, caught: list[Tensor]) -> AbstractContextManager[Any]:
        return _Listener(self, caught)


@dataclass(frozen=True)
class LayerTap:
    """The output of a submodule; its last one, if it runs several times. Several are joined into one vector."""

    names: tuple[str, ...]

    @classmethod
    def named(cls, names: str, module: nn.Module) -> LayerTap:
        layers = [layer for layer, _ in module.named_modules() if layer]
        for name in names.split(LAYER_SEPARATOR):
            if name not in layers:
                raise unknown("layer", name, layers)
        return cls(tuple(names.split(LAYER_SEPARATOR)))

    @contextmanager
    def listen(self, module: nn.Module, caught: list[Tensor]) -> Iterator[None]:
        outputs: dict[int, Tensor] = {}

        def keep(layer: nn.Module, _inputs: Any, output: Any) -> None:
            # Cloned, because an in-place activation may come next.
            outputs[id(layer)] = (output if isinstance(output, Tensor) else output[0]).clone()

        hooks = [module.get_submodule(name).register_forward_hook(keep) for name in self.names]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
        kept = list(outputs.values())
        caught += [torch.cat([output.flatten(1) for output in kept], 1)] if kept[1:] else kept


def find_head(trace: Trace, logits: Tensor) -> Call | None:
    """The last weighted layer on the way to the logits, so never an auxiliary head."""
    return next((call for call in trace.leading_to(logits) if call.name in _HEADS and call.args), None)


def find_features(trace: Trace, logits: Tensor) -> ArgumentTap:
    """The map that is pooled or flattened into the head or, without one, the vector that enters it."""
    head = find_head(trace, logits)
    if head is None:
        raise ToughenError("The model has no linear or convolutional head to take features from; name a layer.")
    reader = head
    while not _is_map(reader.args[0]):
        if reader.source is None or reader.source.name not in _POOLS_AND_RESHAPES:
            return ArgumentTap.at(head, trace)
        reader = reader.source
    # A map pooled over other axes than the last two is not laid out as (n, channels, height, width).
    channels_first = reader is head or reader.name != "mean" or reader.result.shape[1] == reader.args[0].shape[1]
    return ArgumentTap.at(reader if channels_first else head, trace)


def _is_map(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.shape[2] * tensor.shape[3] > 1
