"""Useful gradients for models that hide theirs (BPDA, Athalye et al. 2018). The logits stay the same."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.engine.paths import Path
from toughen.engine.reader import Output, Reader

Bypass = Literal["steps", "preprocessing"]

_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "fix"}


class _StraightThrough(TorchFunctionMode):
    def __init__(self, x: Tensor, bypass: Bypass) -> None:
        super().__init__()
        self.x, self.bypass, self.before_first_layer = x, bypass, True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if not args or not isinstance(first := args[0], Tensor):
            return func(*args, **kwargs)
        if name in ("numpy", "__array__"):
            return func(first.detach(), *args[1:], **kwargs)
        with torch.enable_grad():  # a no_grad block inside the model hides gradients too
            if name.removesuffix("_") in _STEP_FUNCTIONS and first.requires_grad:
                jump = func(first.detach().clone(), *args[1:], **kwargs) - first.detach()
                return first.add_(jump) if name.endswith("_") else first + jump
            if name in ("conv2d", "linear") and self.before_first_layer:
                self.before_first_layer = False
                if first.numel() == self.x.numel() and (self.bypass == "preprocessing" or not first.requires_grad):
                    args = (first.detach() + (self.x - self.x.detach()).reshape(first.shape), *args[1:])
            return func(*args, **kwargs)


class BypassPath(Path):
    """Going backwards, rounding is the identity. So is all before the first layer: always with
    "preprocessing", and with "steps" only where no gradient gets through it.
    """

    def __init__(self, module: nn.Module, reader: Reader, bypass: Bypass) -> None:
        super().__init__(module, reader)
        self.bypass = bypass

    def __str__(self) -> str:
        return f"plain, straight through {self.bypass}"

    def __call__(self, x: Tensor) -> Output:
        if not x.requires_grad:
            return super().__call__(x)
        with _StraightThrough(x, self.bypass):
            return super().__call__(x)
