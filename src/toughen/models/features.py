"""Hooks that capture a tensor inside a module while it runs, such as its last features."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.models.trace import Call, Trace
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.modules import unwrapped

LAYER_SEPARATOR = "+"
HEADS = {"linear", "conv2d", "matmul", "mm", "__matmul__"}
_POOLS_AND_RESHAPES = {
    *("adaptive_avg_pool2d", "adaptive_max_pool2d", "avg_pool2d", "mean"),
    *("contiguous", "dropout", "flatten", "reshape", "squeeze", "view"),
}


class Hook(Protocol):
    """Captures one tensor while a module runs."""

    def capture(self, module: nn.Module, captured: list[Tensor]) -> AbstractContextManager[Any]:
        """Return a context to run `module` in. Once it has closed, the tensor is the first in `captured`."""


@dataclass(frozen=True)
class FunctionInputHook:
    """Captures the input of a torch function, so it also reaches code that no submodule wraps.

    Calls are counted from the end, which holds even if earlier layers are skipped at random.
    """

    func: Callable[..., Any]
    later_calls: int

    @classmethod
    def at(cls, call: Call, trace: Trace) -> Self:
        """Return the hook for the first argument of `call`, which is one of the calls in `trace`."""
        return cls(call.func, trace.later_calls(call))

    def capture(self, module: nn.Module, captured: list[Tensor]) -> AbstractContextManager[Any]:
        return _KeepLast(self.func, self.later_calls + 1, captured, keeps_results=False)


class FunctionOutputHook(FunctionInputHook):
    """Captures the result of a torch function instead."""

    def capture(self, module: nn.Module, captured: list[Tensor]) -> AbstractContextManager[Any]:
        return _KeepLast(self.func, self.later_calls + 1, captured, keeps_results=True)


class _KeepLast(TorchFunctionMode):
    """Keeps the first argument, or the result, of each of the last `count` calls of `func` in `kept`."""

    def __init__(self, func: Callable[..., Any], count: int, kept: list[Tensor], keeps_results: bool) -> None:
        super().__init__()
        self.func = func
        self.count = count
        self.kept = kept
        self.keeps_results = keeps_results

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func is self.func and args:
            # A result is copied, as an in-place activation may come next.
            self.kept.append(result.clone() if self.keeps_results and isinstance(result, Tensor) else args[0])
            if len(self.kept) > self.count:
                self.kept.pop(0)
        return result


@dataclass(frozen=True)
class LayerOutputHook:
    """Captures a submodule's last output. The outputs of several are flattened and joined into one vector."""

    names: tuple[str, ...]

    @classmethod
    def named(cls, names: str, module: nn.Module) -> Self:
        """Return the hook for submodules of `module`, given as in "layer3" or "layer3+layer4"."""
        layers = [layer for layer, _ in module.named_modules() if layer]
        wanted = tuple(names.split(LAYER_SEPARATOR))
        for name in wanted:
            if name not in layers:
                raise unknown("layer", name, layers)
        return cls(wanted)

    @contextmanager
    def capture(self, module: nn.Module, captured: list[Tensor]) -> Iterator[None]:
        outputs: dict[int, Tensor] = {}

        def keep(layer: nn.Module, _inputs: Any, output: Any) -> None:
            tensor = output if isinstance(output, Tensor) else output[0]
            outputs[id(layer)] = tensor.clone()  # an in-place activation may come next

        module = unwrapped(module)
        handles = [module.get_submodule(name).register_forward_hook(keep) for name in self.names]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        if len(outputs) > 1:
            captured.append(torch.cat([output.flatten(1) for output in outputs.values()], 1))
        else:
            captured.extend(outputs.values())


def find_head(trace: Trace, logits: Tensor) -> Call | None:
    """Return the last weighted layer on the way to `logits`, which is never an auxiliary head."""
    for call in trace.leading_to(logits):
        if call.name in HEADS and call.args:
            return call
    return None


def find_features(trace: Trace, logits: Tensor) -> FunctionInputHook:
    """Return a hook for the feature map that is pooled or flattened into the head, or else for the head's input."""
    head = find_head(trace, logits)
    if head is None:
        raise ToughenError("The model has no linear or convolutional head to take features from; name a layer.")
    call = head
    while not _is_feature_map(call.args[0]):
        if call.source is None or call.source.name not in _POOLS_AND_RESHAPES:
            return FunctionInputHook.at(head, trace)
        call = call.source
    if call.name == "mean" and call.result.shape[1] != call.args[0].shape[1]:
        # The map is pooled over its second axis, so it is not laid out as (n, channels, height, width).
        return FunctionInputHook.at(head, trace)
    return FunctionInputHook.at(call, trace)


def _is_feature_map(tensor: Tensor) -> bool:
    return tensor.dim() == 4 and tensor.shape[2] * tensor.shape[3] > 1
