"""Useful gradients for models that hide theirs (BPDA, Athalye et al. 2018)."""

from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from typing import Any, Literal

from torch import Tensor, nn
from torch.nn.functional import interpolate
from torch.overrides import TorchFunctionMode

from toughen.engine.backends.base import PlainBackend
from toughen.models import SMOOTH_SQUASHES, Output, OutputReader, plain_name
from toughen.threats import per_image
from toughen.utils.modules import own_autograd

type Bypass = Literal["steps", "preprocessing"]

_STEP_FUNCTIONS = {"round", "floor", "ceil", "trunc", "sign", "fix"}
_CASTS = {"to", "type", "byte", "char", "short", "int", "long"}
_LARGEST_LOGIT = 8.0  # exp(-8) is far from rounding to zero, and above the usual floor under a logarithm
_LEAK = 0.05


class _Unsaturated(TorchFunctionMode):
    """Keeps a gradient through the calls that `OutputReader.squashes` names, however large their input is.

    What goes into a softmax or the like is scaled down. A clamp keeps its values, but leaks some gradient.
    """

    def __init__(self, squashes: Collection[tuple[str, tuple[int, ...]]]) -> None:
        super().__init__()
        self.squashes = squashes

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = plain_name(func)
        if not (args and isinstance(args[0], Tensor) and (name, tuple(args[0].shape[1:])) in self.squashes):
            return func(*args, **kwargs)
        logits, *rest = args
        if name in SMOOTH_SQUASHES:
            return func(_scaled_down(logits, name), *rest, **kwargs)
        return func(logits.clone(), *rest, **kwargs) + _LEAK * (logits - logits.detach())


def _scaled_down(logits: Tensor, name: str) -> Tensor:
    """Return `logits` so small that the function of this `name` does not saturate on them."""
    if name not in ("softmax", "exp"):  # each value on its own, and still in order, so that progress shows
        limit = _LARGEST_LOGIT / (2 if name in ("sigmoid", "expit") else 8)
        excess = (logits.abs() - limit).clamp(min=0)
        return logits.where(excess == 0, logits.sign() * limit * (1 + excess.log1p() / 8))
    rows = logits.detach().reshape(len(logits), -1)
    if name == "softmax":  # it depends only on the differences
        rows = rows - rows.amax(1, keepdim=True)
    temperature = (rows.abs().amax(1) / _LARGEST_LOGIT).clamp(min=1)
    return logits / per_image(temperature, logits)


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
        name = getattr(func, "__name__", "").partition(".")[0]  # an exported program adds the overload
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
            _Unsaturated(self.reader.squashes) if self.reader.squashes else nullcontext(),
        ):
            return super().__call__(x)
