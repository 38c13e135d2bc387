"""Learn a module's data flow by watching one forward pass. Unlike graph capture, it works on any module."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode


@dataclass(eq=False)
class Call:
    """One torch function that ran on something computed from the images."""

    func: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    result: Tensor
    source: Call | None  # made the first argument
    readers: list[Call] = field(default_factory=list)

    @property
    def name(self) -> str:
        return getattr(self.func, "__name__", "")


def _tensors(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors(value)


class Trace(TorchFunctionMode):
    """Records the calls made inside `with Trace(x):`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._makers: dict[int, Call | None] = {id(x): None}
        self._alive = [x]  # a freed tensor's id could be given to another

    def maker(self, tensor: Tensor) -> Call | None:
        return self._makers.get(id(tensor))

    def leading_to(self, tensor: Tensor) -> list[Call]:
        """The calls that `tensor` depends on, last first."""
        needed = {self.maker(tensor)}
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.readers):
                needed.add(call)
        return [call for call in reversed(self.calls) if call in needed]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        inputs = [tensor for tensor in _tensors([*args, *kwargs.values()]) if id(tensor) in self._makers]
        outputs = list(_tensors([args[0] if func is Tensor.__setitem__ else result]))
        if inputs and outputs:
            call = Call(func, args, kwargs, outputs[0], self.maker(args[0]) if args else None)
            for tensor in inputs:
                if maker := self.maker(tensor):
                    maker.readers.append(call)
            self.calls.append(call)
            self._makers |= {id(tensor): call for tensor in outputs}
            self._alive += outputs
        return result
