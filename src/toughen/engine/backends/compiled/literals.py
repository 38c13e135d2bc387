"""Lets a trace, whose tensors have no values, answer `transforms.Normalize`'s test for a deviation of zero."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor


class Literals:
    """Follows the values of a tensor that has just been made from a list of numbers, through `==` and `any`."""

    def __init__(self) -> None:
        self._latest: tuple[Tensor, NDArray[Any]] | None = None

    def values_of(self, tensor: object) -> NDArray[Any] | None:
        """Return the values of `tensor`, or None if they are not known."""
        if self._latest is None or self._latest[0] is not tensor:
            return None
        return self._latest[1]

    def note_call(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Follow the result of a call if its values are known. Any other call may write, so it ends the chain."""
        values = self.values_of(args[0]) if args else None
        self._latest = None
        # On a GPU the tensor would be sent from the host in every pass, which a CUDA graph cannot hold.
        if name == "as_tensor" and args and _is_list_of_numbers(args[0]) and result.is_cpu:
            self._latest = result, np.array(args[0])
        elif values is not None and name in ("eq", "__eq__") and _is_zero(args[-1]) and args[0].is_floating_point():
            self._latest = result, values == 0
        elif values is not None and name == "any" and result.dim() == 0:
            self._latest = result, np.array(values.any())


def _is_list_of_numbers(data: object) -> bool:
    return isinstance(data, list | tuple) and all(isinstance(item, int | float) for item in data)


def _is_zero(value: object) -> bool:
    return isinstance(value, int) and value == 0
