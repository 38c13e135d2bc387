"""Useful gradients for models that hide theirs (BPDA, Athalye et al. 2018)."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode

from toughen.engine.backends.base import PlainBackend
from toughen.models import SQUASHES, Output, OutputReader
from toughen.utils.modules import own_autograd

type Bypass = Literal["steps", "preprocessing"]

_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "fix"}
_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}
_LARGEST_LOGIT = 8.0  # exp(-8) is far from rounding to zero, and above the usual floor under a logarithm


class _TemperatureScaling(TorchFunctionMode):
    """Scales down the logits that go into a softmax or the like, if they would saturate it."""

    def __init__(self, images: int, classes: int) -> None:
        super().__init__()
        self.images = images
        self.classes = classes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in SQUASHES and args and self._has_shape_of_logits(args[0]):
            logits = args[0].detach()
            if name == "softmax":  # it depends only on the differences
                logits = logits - logits.amax(1, keepdim=True)
            temperature = (logits.abs().amax(1, keepdim=True) / _LARGEST_LOGIT).clamp(min=1)
            args = (args[0] / temperature, *args[1:])
        return func(*args, **(kwargs or {}))

    def _has_shape_of_logits(self, tensor: Tensor) -> bool:
        return tensor.shape[:2] == (self.images, self.classes) and tensor[0].numel() == self.classes


class _StraightThrough(TorchFunctionMode):
    """Keeps the values of a forward pass, but gives the steps that hide gradients those of the identity."""

    def __init__(self, x: Tensor, bypass: Bypass) -> None:
        super().__init__()
        self.x = x
        self.bypass = bypass
        self.before_first_layer = True

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not args or not isinstance(args[0], Tensor):
            return func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        tensor, *rest = args
        if name in ("numpy", "__array__"):
            return func(tensor.detach(), *rest, **kwargs)

        with own_autograd():  # a no_grad block inside the model hides gradients too
            if name.removesuffix("_") in _STEP_FUNCTIONS and tensor.requires_grad:
                jump = func(tensor.detach().clone(), *rest, **kwargs) - tensor.detach()
                is_in_place = name.endswith("_")
                return tensor.add_(jump) if is_in_place else tensor + jump
            if name in ("conv2d", "linear") and self.before_first_layer:
                self.before_first_layer = False
                if self.bypass == "preprocessing" or not tensor.requires_grad:
                    tensor = self._connect_to_images(tensor)
            result = func(tensor, *rest, **kwargs)
            is_integer_cast = name in _CASTS and isinstance(result, Tensor) and not result.is_floating_point()
            if is_integer_cast and tensor.requires_grad and self.bypass == "steps":
                return tensor + (result.to(tensor.dtype) - tensor).detach()
            return result

    def _connect_to_images(self, preprocessed: Tensor) -> Tensor:
        """Return `preprocessed` with a gradient that goes straight to the images, if their shapes allow."""
        zero = self.x - self.x.detach()
        if preprocessed.dim() == 4 and preprocessed.shape[:2] == zero.shape[:2]:
            zero = interpolate(zero, preprocessed.shape[2:], mode="bilinear")
        if preprocessed.numel() != zero.numel():
            return preprocessed
        return preprocessed.detach() + zero.reshape(preprocessed.shape)


class BPDABackend(PlainBackend):
    """Runs the module as it is, but treats rounding as the identity in the backward pass.

    All that comes before the first layer is treated so too: always with the bypass "preprocessing", and with
    "steps" only where no gradient gets through it.
    """

    def __init__(self, module: nn.Module, reader: OutputReader, bypass: Bypass) -> None:
        super().__init__(module, reader)
        self.bypass = bypass

    def __str__(self) -> str:
        return f"plain, straight through {self.bypass}"

    def __call__(self, x: Tensor, slot: int = 0, variant: Hashable = None) -> Output:
        with (
            _StraightThrough(x, self.bypass) if x.requires_grad else nullcontext(),
            _TemperatureScaling(len(x), self.reader.classes) if self.reader.squashed else nullcontext(),
        ):
            return super().__call__(x)
