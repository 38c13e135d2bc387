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
    outputs: list[Tensor]
    source: Call | None  # the call that made the first argument
    number: int  # its place among all calls, also those that do not depend on the images
    consumers: list[Call] = field(default_factory=list)  # the calls that read the result

    @property
    def result(self) -> Tensor:
        return self.outputs[0]

    @property
    def name(self) -> str:
        """The function's name, without the overload that an exported program adds."""
        return getattr(self.func, "__name__", "").partition(".")[0]


def tensors_among(values: Iterable[Any]) -> Iterator[Tensor]:
    """Yield the tensors among `values`, also from nested lists and tuples."""
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_among(value)


class Trace(TorchFunctionMode):
    """Records the calls made inside `with Trace(x):`."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self._functions: list[Callable[..., Any]] = []
        self._producers: dict[int, Call | None] = {id(x): None}
        self._alive = [x]  # a freed tensor's id could be given to another

    def __del__(self) -> None:
        """Unlink the calls. Their cycles would hold every activation until Python next collects garbage."""
        for call in self.calls:
            call.consumers.clear()

    def producer(self, tensor: Tensor) -> Call | None:
        """Return the call that made `tensor`, or None if it was not computed from the images."""
        return self._producers.get(id(tensor))

    def depends_on_images(self, tensor: Tensor) -> bool:
        """Return whether `tensor` is the images, or was computed from them."""
        return id(tensor) in self._producers

    def later_calls(self, call: Call) -> int:
        """Return how often the function of `call` ran after it, on anything."""
        return sum(func is call.func for func in self._functions[call.number :])

    def leading_to(self, tensor: Tensor) -> list[Call]:
        """Return the calls that `tensor` depends on, last first."""
        needed = {self.producer(tensor)}
        for call in reversed(self.calls):
            if not needed.isdisjoint(call.consumers):
                needed.add(call)
        return [call for call in reversed(self.calls) if call in needed]

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        result = func(*args, **kwargs)
        self._functions.append(func)
        inputs = [tensor for tensor in tensors_among([*args, *kwargs.values()]) if id(tensor) in self._producers]
        written = args[0] if func is Tensor.__setitem__ else result
        outputs = list(tensors_among([written]))
        if not inputs or not outputs:
            return result

        source = self.producer(args[0]) if args else None
        call = Call(func, args, kwargs, outputs, source, len(self._functions))
        self.calls.append(call)
        for tensor in inputs:
            producer = self.producer(tensor)
            if producer is not None:
                producer.consumers.append(call)
        for tensor in outputs:
            self._producers[id(tensor)] = call
        self._alive += outputs
        return result
