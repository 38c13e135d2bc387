"""Checks that a module's copy does not reach the original, for whatever `copy_module` could not redirect."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from toughen.utils.errors import ToughenError
from toughen.utils.modules import buffers_kept, in_mode, storage_address, tensor_arguments
from toughen.utils.random import seeded


def _refusal(name: str) -> ToughenError:
    return ToughenError(
        f"toughen works on a copy of the module, but the copy still reaches the original's {name}; "
        "use it only through `self` or a hook's arguments, or pass a file.py:factory."
    )


def _named_tensors(module: nn.Module) -> list[tuple[str, Tensor]]:
    tensors = chain(module.named_parameters(), module.named_buffers())
    return [(name, tensor) for name, tensor in tensors if storage_address(tensor)]


class _ForbiddenTensors(TorchFunctionMode):
    """Stops any computation on the memory of a module's tensors, before it can change them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.names = {storage_address(tensor): name for name, tensor in _named_tensors(module)}
        self.reached: str | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        for tensor in tensor_arguments(args, kwargs):
            if storage_address(tensor) in self.names:
                self.reached = self.names[storage_address(tensor)]
                raise _refusal(self.reached)
        return func(*args, **kwargs)


def require_isolated(clone: nn.Module, original: nn.Module, shape: Sequence[int], modes: Sequence[bool]) -> None:
    """Refuse a copy whose forward pass uses a parameter or a buffer of the original.

    Args:
        clone: The copy. It is left as it was.
        original: The user's module.
        shape: Of one image.
        modes: The values of `training` to try it in.
    """
    like = next(clone.parameters(), torch.empty(0))
    forbidden = _ForbiddenTensors(original)
    for training in modes:
        with in_mode(clone, training), buffers_kept(clone), seeded(like.device, "isolation"), torch.no_grad():
            images = torch.rand(2, *shape).to(like)
            with suppress(Exception), forbidden:  # the engine explains any other failure
                clone(images)
        if forbidden.reached is not None:
            raise _refusal(forbidden.reached)


@contextmanager
def left_alone(original: nn.Module) -> Iterator[Callable[[], None]]:
    """Refuse as soon as `original` would get a gradient, and yield a function that refuses if it has changed.

    This covers the branches that `require_isolated` did not take.
    """

    def refuse_gradient(name: str, _gradient: Tensor) -> None:
        raise _refusal(name)

    def sums() -> dict[str, str]:
        # As text, so that NaN equals itself.
        return {name: repr(tensor.detach().sum().item()) for name, tensor in _named_tensors(original)}

    def require_unchanged() -> None:
        for name, value in sums().items():
            if value != sums_before.get(name):
                raise _refusal(name)

    sums_before = sums()
    with ExitStack() as hooks:
        for name, tensor in _named_tensors(original):
            if tensor.requires_grad:
                hooks.enter_context(tensor.register_hook(partial(refuse_gradient, name)))
        yield require_unchanged
