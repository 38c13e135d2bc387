"""Notices when the channels-last layout makes a module lose a write that it makes through a view."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from toughen.utils.modules import storage_address, tensor_arguments

# Each shares the memory of a contiguous float32 tensor, but may have to copy one of ours.
_VIEWS = {"contiguous", "flatten", "float", "ravel", "reshape", "reshape_as", "view"}
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__idiv__", "__itruediv__", "__ipow__"}


class LostWrites:
    """Follows the copies that stand in for views during one pass.

    A write to either side leaves the other one stale. Reading that raises, so the engine runs the plain module.
    """

    def __init__(self) -> None:
        self._pairs: list[tuple[Tensor, Tensor]] = []
        self._stale_addresses: set[int] = set()

    def clear(self) -> None:
        """Forget the pass that has ended."""
        self._pairs.clear()
        self._stale_addresses.clear()

    def note_result(self, name: str, args: Sequence[Any], result: Any) -> None:
        """Follow `result` if it is a copy where the plain module would have got a view."""
        if name not in _VIEWS or not args or torch.compiler.is_compiling():
            return
        source = args[0]
        if source.is_contiguous() and source.dtype not in (torch.bfloat16, torch.float16):
            return
        if storage_address(source) != storage_address(result):
            self._pairs.append((source, result))

    def check_call(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        """Raise if a call reads a stale tensor, and note what it writes to."""
        if not self._pairs:
            return
        arguments = tensor_arguments(args, kwargs)
        if self._stale_addresses and not self._stale_addresses.isdisjoint(map(storage_address, arguments)):
            raise RuntimeError("it writes to a tensor through a view")
        is_in_place = name.endswith("_") and not name.endswith("__")
        if isinstance(kwargs.get("out"), Tensor):
            self._note_write(storage_address(kwargs["out"]))
        elif arguments and (is_in_place or name in _ASSIGNMENTS or kwargs.get("inplace")):
            self._note_write(storage_address(arguments[0]))

    def _note_write(self, written: int) -> None:
        """Mark as stale all that would have shared the written memory, also through several views."""
        pairs = [set(map(storage_address, pair)) for pair in self._pairs]
        shared = {written}
        for pair in [*reversed(pairs), *pairs]:  # back to the first source, then on to all of its copies
            if pair & shared:
                shared |= pair
        self._stale_addresses |= shared - {written}
