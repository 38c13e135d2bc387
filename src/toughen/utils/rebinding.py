"""A deep copy whose functions refer to the copy.

`copy.deepcopy` shares functions with the original, so a hook such as `lambda m, i, o: o + self.adapter(o)` would go
on running the original's layer. Here such a function is made anew, around the copies of what it refers to.
"""

import copy
import dis
import io
import logging
import sys
import threading
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

# Loggers, streams and threads belong to the process, and through it they may lead to anything.
_LEAVES = (type(None), int, float, str, bytes, type, ModuleType, logging.Logger, io.IOBase, threading.Thread)
_LIBRARIES = {"torch", *sys.stdlib_module_names}  # whose global variables hold nothing of a user's


class Copier:
    """Makes deep copies that share one memo, so that each object is copied once."""

    def __init__(self) -> None:
        self._memo: dict[int, Any] = {}  # the copies, by the id of their original
        self._copy_ids: set[int] = set()
        self._rebound: dict[int, tuple[Any, Any]] = {}  # each visited object and what takes its place

    def copy[T](self, original: T, shared: Iterable[Any] = ()) -> T:
        """Return a deep copy of `original`, in which no function refers to anything that has been copied.

        The objects in `shared` are not copied.
        """
        kept = {id(value): value for value in shared if id(value) not in self._memo}
        self._memo.update(kept)
        clone = copy.deepcopy(original, self._memo)
        for key in kept:
            del self._memo[key]
        self._copy_ids = {id(value) for value in self._memo.values()}
        rebound: T = self._rebind(clone)
        return rebound

    def follow[T](self, value: T) -> T:
        """Return `value` with copies of just those parts that lead to anything that has been copied."""
        if not self._leads_to_original(value):
            return value
        return self.copy(value, shared=self._unrelated_parts(value))

    def _unrelated_parts(self, start: Any) -> list[Any]:
        """Return what `start` holds, at any depth, that does not lead to anything that has been copied."""
        unrelated = []
        seen = {}
        waiting = [start]
        while waiting:
            value = waiting.pop()
            if id(value) in seen or id(value) in self._memo:
                continue
            seen[id(value)] = value
            if self._leads_to_original(value):
                waiting.extend(_referents(value))
            else:
                unrelated.append(value)
        return unrelated

    def _rebind(self, value: Any) -> Any:
        """Return what takes the place of `value` inside a copy. Containers and objects are mended in place."""
        if isinstance(value, _LEAVES):
            return value
        if id(value) not in self._rebound:
            self._rebound[id(value)] = (value, value)
            self._rebound[id(value)] = (value, self._replacement(value))
        return self._rebound[id(value)][1]

    def _replacement(self, value: Any) -> Any:
        if isinstance(value, FunctionType):
            return self._copy_function(value) if self._leads_to_original(value) else value
        if isinstance(value, MethodType):
            return MethodType(self._rebind(value.__func__), self._rebind(value.__self__))
        if isinstance(value, BuiltinMethodType) and id(value.__self__) in self._memo:
            return getattr(self._memo[id(value.__self__)], value.__name__)
        if isinstance(value, weakref.WeakMethod) and self._leads_to_original(value):
            return weakref.WeakMethod(self.follow(value()))
        if isinstance(value, weakref.ref) and id(value()) in self._memo:
            return weakref.ref(self._memo[id(value())])
        if type(value) is tuple:
            return tuple(self._rebind(item) for item in value)
        if id(value) not in self._copy_ids:  # it is shared with the original, so it must not change
            return value
        if type(value) is partial:
            rebuilt = partial(self._rebind(value.func), *self._rebind(value.args), **value.keywords)
            self._rebind_items(rebuilt.keywords)
            vars(rebuilt).update(vars(value))
            value = rebuilt
        if isinstance(value, dict | list):
            self._rebind_items(value)
        self._rebind_items(_attributes(value))
        return value

    def _rebind_items(self, container: Any) -> None:
        entries = container.items() if isinstance(container, dict) else enumerate(container)
        for key, item in list(entries):
            rebound = self._rebind(item)
            if rebound is not item:
                container[key] = rebound

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Return a function with the same code, whose variables hold the copies."""
        old_cells = function.__closure__ or ()
        cells = []
        new_cells = []
        for cell in old_cells:
            if id(cell) not in self._memo and self._leads_to_original(cell):
                self._memo[id(cell)] = CellType()
                new_cells.append(cell)
            cells.append(self._memo.get(id(cell), cell))
        moved_globals = {name: value for name, value in _used_globals(function) if self._leads_to_original(value)}
        namespace = dict(function.__globals__) if moved_globals else function.__globals__
        clone = FunctionType(function.__code__, namespace, function.__name__, closure=tuple(cells))
        clone.__qualname__ = function.__qualname__
        clone.__module__ = function.__module__

        # Its variables are filled only now, as they may lead back to the function.
        self._rebound[id(function)] = (function, clone)
        self._rebound[id(clone)] = (clone, clone)
        for cell in new_cells:
            self._memo[id(cell)].cell_contents = self.follow(cell.cell_contents)
        for name, value in moved_globals.items():
            namespace[name] = self.follow(value)
        clone.__defaults__ = tuple(self.follow(value) for value in function.__defaults__ or ())
        clone.__kwdefaults__ = {name: self.follow(value) for name, value in (function.__kwdefaults__ or {}).items()}
        vars(clone).update({name: self.follow(value) for name, value in vars(function).items()})
        return clone

    def _leads_to_original(self, start: Any) -> bool:
        seen = {}
        waiting = [start]
        while waiting:
            value = waiting.pop()
            if isinstance(value, _LEAVES) or id(value) in seen or id(value) in self._copy_ids:
                continue
            if id(value) in self._memo:
                return True
            seen[id(value)] = value
            waiting.extend(_referents(value))
        return False


def _attributes(value: Any) -> dict[str, Any]:
    attributes = getattr(value, "__dict__", None)
    return attributes if isinstance(attributes, dict) else {}


def _referents(value: Any) -> Iterator[Any]:
    """Yield the objects that `value` holds directly."""
    yield from _attributes(value).values()
    if isinstance(value, dict):
        yield from value.values()
    elif isinstance(value, list | tuple | set | frozenset):
        yield from value
    elif isinstance(value, CellType):
        with suppress(ValueError):  # its variable has no value yet
            yield value.cell_contents
    elif isinstance(value, FunctionType):
        yield from (value.__closure__, value.__defaults__, value.__kwdefaults__)
        yield from (used for _, used in _used_globals(value))
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, BuiltinMethodType):
        yield value.__self__
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, weakref.ref):
        yield value()


def _used_globals(function: FunctionType) -> list[tuple[str, Any]]:
    """Return the names and values of the global variables that a user's function reads."""
    namespace = function.__globals__
    if namespace.get("__name__", "").partition(".")[0] in _LIBRARIES:
        return []
    return [(name, namespace[name]) for name in _global_names(function.__code__) if name in namespace]


def _global_names(code: CodeType) -> Iterator[str]:
    for instruction in dis.get_instructions(code):
        if instruction.opname == "LOAD_GLOBAL":
            yield instruction.argval
        elif isinstance(instruction.argval, CodeType):
            yield from _global_names(instruction.argval)
