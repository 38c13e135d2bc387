"""Useful gradients for models that hide theirs (BPDA, Athalye et al. 2018)."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode

from toughen.engine.backends.base import Path
from toughen.models import SQUASHES, Output, OutputReader
from toughen.utils.modules import own_autograd

Bypass = Literal["steps", "preprocessing"]

_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "fix"}
_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}
_UNSATURATED = 8.0  # exp(-8) is far from rounding to zero, and above the usual floor under a logarithm


class _Cooling(TorchFunctionMode):
    """Scales down what goes into a softmax or the like over the classes, if it would saturate there."""

    def __init__(self, shape: tuple[int, int]) -> None:
        super().__init__()
        self.shape = shape

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in SQUASHES and args and args[0].shape[:2] == self.shape and args[0][0].numel() == self.shape[1]:
            values = args[0].detach()
            values = values - values.amax(1, keepdim=True) if name == "softmax" else values
            args = (args[0] / (values.abs().amax(1, keepdim=True) / _UNSATURATED).clamp(min=1), *args[1:])
        return func(*args, **(kwargs or {}))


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
        with own_autograd():  # a no_grad block inside the model hides gradients too
            if name.removesuffix("_") in _STEP_FUNCTIONS and first.requires_grad:
                jump = func(first.detach().clone(), *args[1:], **kwargs) - first.detach()
                return first.add_(jump) if name.endswith("_") else first + jump
            if name in ("conv2d", "linear") and self.before_first_layer:
                self.before_first_layer = False
                if self.bypass == "preprocessing" or not first.requires_grad:
                    args = (self._joined_to_image(first), *args[1:])
            result = func(*args, **kwargs)
            is_cast = name in _CASTS and isinstance(result, Tensor) and not result.is_floating_point()
            if is_cast and first.requires_grad and self.bypass == "steps":
                return first + (result.to(first.dtype) - first).detach()
            return result

    def _joined_to_image(self, value: Tensor) -> Tensor:
        zero = self.x - self.x.detach()
        if value.dim() == 4 and value.shape[:2] == zero.shape[:2]:
            zero = interpolate(zero, value.shape[2:], mode="bilinear")
        return value.detach() + zero.reshape(value.shape) if value.numel() == zero.numel() else value


class BypassPath(Path):
    """Going backwards, rounding is the identity. So is all before the first layer: always with
    "preprocessing", and with "steps" only where no gradient gets through it.
    """

    def __init__(self, module: nn.Module, reader: OutputReader, bypass: Bypass) -> None:
        super().__init__(module, reader)
        self.bypass = bypass

    def __str__(self) -> str:
        return f"plain, straight through {self.bypass}"

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        with (
            _StraightThrough(x, self.bypass) if x.requires_grad else nullcontext(),
            _Cooling((len(x), self.reader.classes)) if self.reader.squashed else nullcontext(),
        ):
            return super().__call__(x)
