"""Pickles read as data: nothing that they name is imported or called.

The opcodes are carried out here and not by `pickle.Unpickler`, which even with a restricted `find_class` hashes
keys of any depth, sizes its memo as the file says, and applies BUILD to whatever it was handed.
"""

import pickletools
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pickle import UnpicklingError
from typing import Any, BinaryIO, cast

_MAX_OPCODES = 10_000_000  # a tensor takes about 30
_MAX_KEY_LENGTH = 1000
_MAX_NUMBER_KEYS = 4096
_MAX_NAME_LENGTH = 100
_MAX_SHORT_FIELD = 4096

_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_LENGTHS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}

type Builders = Mapping[str, Callable[..., object]]


@dataclass(eq=False, slots=True)
class Inert:
    """A placeholder for a class or function that a pickle names, or for the object that calling it would make."""

    name: str
    # Left out of the repr, because they may nest without end.
    arguments: tuple[object, ...] = field(default=(), repr=False)
    state: object = field(default=None, repr=False)
    entries: dict[object, object] = field(default_factory=dict, repr=False)


def as_dict(value: object) -> dict[object, object] | None:
    """Return the entries of a dict or of a placeholder for a dict subclass, or None if `value` is neither."""
    if isinstance(value, dict):
        return value
    if not isinstance(value, Inert):
        return None
    if value.entries:
        return value.entries
    if len(value.arguments) == 1 and isinstance(value.arguments[0], dict):  # pickled as `Subclass(entries)`
        return value.arguments[0]
    if isinstance(value.state, dict) and isinstance(value.state.get("data"), dict):  # a UserDict
        return as_dict(value.state["data"])
    return None


def read_pickle(
    stream: BinaryIO, size: int, builders: Builders, load_persistent: Callable[[Any], object]
) -> object:
    """Return the next pickle of `stream`, with an `Inert` for all but dicts, lists, tuples and plain values.

    Args:
        stream: Left just after the pickle.
        size: The number of bytes in the whole stream.
        builders: Our own functions, by the dotted name that each stands in for. They must check their arguments.
        load_persistent: Returns the object for a persistent id.

    Raises:
        EOFError: The stream ends inside the pickle.
        UnpicklingError: The pickle is malformed.
    """
    machine = _Machine(size, builders, load_persistent)
    opcodes = pickletools.genops(cast(BinaryIO, _BoundedStream(stream, size)))
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # bad escapes in damaged text
            for count, (opcode, argument, _) in enumerate(opcodes):
                if count > _MAX_OPCODES:
                    raise OverflowError(f"more than {_MAX_OPCODES:,} pickle instructions")
                machine.step(opcode.name, argument)
        return machine.stack.pop()
    except (ValueError, LookupError, TypeError) as error:
        raise UnpicklingError("its pickle is malformed") from error


@dataclass
class _BoundedStream:
    """A stream that checks a length before reading, since a file's `read` allocates all that it is asked for."""

    stream: BinaryIO
    size: int

    def read(self, count: int) -> bytes:
        if count > _MAX_SHORT_FIELD and count > self.size - self.stream.tell():
            # Not an EOFError: a wrong length explains this as well as a missing end does.
            raise UnpicklingError("a value in it claims more bytes than are left")
        content = self.stream.read(count)
        if len(content) < count:
            raise EOFError
        return content

    def readline(self) -> bytes:
        line = self.stream.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        return line


class _Machine:
    """Pickle's stack machine."""

    def __init__(self, size: int, builders: Builders, load_persistent: Callable[[Any], object]) -> None:
        self.stack: list[Any] = []
        self._outer_stacks: list[list[Any]] = []
        self._memo: dict[int, object] = {}
        self._copies_left = size
        self._builders = builders
        self._load_persistent = load_persistent

    def step(self, opcode: str, argument: Any) -> None:
        """Carry out one opcode."""
        match opcode:
            case _ if opcode in _LITERALS:
                self._push(argument)
            case _ if opcode in _CONSTANTS:
                self._push(_CONSTANTS[opcode])
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._remember(argument)
            case "MEMOIZE":
                self._remember(len(self._memo))
            case "GET" | "BINGET" | "LONG_BINGET":
                self._push(self._memo[argument])
            case "MARK":
                self._outer_stacks.append(self.stack)
                self.stack = []
            case "TUPLE":
                self._push(tuple(self._pop_to_mark()))
            case _ if opcode in _TUPLE_LENGTHS:
                self._push(tuple(self._pop(_TUPLE_LENGTHS[opcode])))
            case "EMPTY_LIST":
                self._push([])
            case "APPEND":
                self._append(self._pop(1))
            case "APPENDS" | "ADDITEMS":
                self._append(self._pop_to_mark())
            case "EMPTY_DICT":
                self._push({})
            case "SETITEM":
                self._set_items(self._pop(2))
            case "SETITEMS":
                self._set_items(self._pop_to_mark())
            case "EMPTY_SET":
                self._push(Inert("builtins.set"))
            case "FROZENSET":
                self._pop_to_mark()
                self._push(Inert("builtins.frozenset"))
            case "GLOBAL":
                self._push(_global(*argument.split(" ", 1)))
            case "STACK_GLOBAL":
                self._push(_global(*self._pop(2)))
            case "EXT1" | "EXT2" | "EXT4":
                self._push(Inert("copyreg.extension"))
            case "REDUCE" | "NEWOBJ":
                self._push(self._call(*self._pop(2)))
            case "NEWOBJ_EX":
                function, arguments, _keywords = self._pop(3)
                self._push(self._call(function, arguments))
            case "OBJ" | "INST":  # Python 2's old-style classes
                self._pop_to_mark()
                self._push(Inert("builtins.object"))
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Inert):
                    self.stack[-1].state = state
            case "BINPERSID":
                self._push(self._load_persistent(self.stack.pop()))
            case "POP":
                self.stack.pop()
            case "POP_MARK":
                self._pop_to_mark()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise UnpicklingError(f"its pickle has the stray instruction {opcode}")

    def _push(self, value: object) -> None:
        self.stack.append(value)

    def _pop(self, count: int) -> list[Any]:
        values = [self.stack.pop() for _ in range(count)]
        return values[::-1]

    def _pop_to_mark(self) -> list[Any]:
        values = self.stack
        self.stack = self._outer_stacks.pop()
        return values

    def _remember(self, index: int) -> None:
        # Picklers count up from 0, or from 1 in Python 2. Free choice would let indices be picked to collide.
        if not 0 <= index <= len(self._memo) + 1:
            raise ValueError("memo index out of order")
        self._memo[index] = self.stack[-1]

    def _append(self, values: list[Any]) -> None:
        if isinstance(self.stack[-1], list):
            self.stack[-1].extend(values)
        elif not isinstance(self.stack[-1], Inert):
            raise TypeError("not a list")

    def _set_items(self, keys_and_values: list[Any]) -> None:
        target = self.stack[-1]
        entries = target.entries if isinstance(target, Inert) else target
        if not isinstance(entries, dict):
            raise TypeError("not a dict")
        _update(entries, zip(keys_and_values[::2], keys_and_values[1::2], strict=True))

    def _call(self, function: object, arguments: object) -> object:
        """Return our stand-in for `function(*arguments)`."""
        if not (isinstance(function, Inert) and isinstance(arguments, tuple)):
            raise TypeError("not a call")
        match function.name, arguments:
            case "collections.OrderedDict", ():
                return {}
            case "collections.OrderedDict", (list(pairs),):  # as Python 2 wrote it
                self._count_copies(len(pairs))
                entries: dict[object, object] = {}
                _update(entries, pairs)
                return entries
            case "_codecs.encode", (str(text), "latin1"):  # bytes, in protocol 2
                self._count_copies(len(text))
                return text.encode("latin1")
        if function.name in self._builders:
            return self._builders[function.name](*arguments)
        return Inert(function.name, arguments)

    def _count_copies(self, count: int) -> None:
        # Through the memo, five bytes can ask for one more copy of something large.
        self._copies_left -= count
        if self._copies_left < 0:
            raise UnpicklingError("its pickle copies more values than it holds")


def _global(module: object, name: object) -> Inert:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise TypeError("not a name")
    return Inert(f"{module[:_MAX_NAME_LENGTH]}.{name[:_MAX_NAME_LENGTH]}")


def _update(entries: dict[object, object], pairs: Iterable[Any]) -> None:
    """Add `pairs` to `entries`, with a placeholder for each key that could be slow to hash or to compare."""
    for pair in pairs:
        if not isinstance(pair, tuple | list):
            raise TypeError("not a pair")
        key, value = pair
        if not _is_cheap_key(key, len(entries)):
            key = Inert("builtins.object", (key,))
        entries[key] = value


def _is_cheap_key(key: object, entry_count: int) -> bool:
    if isinstance(key, str | bytes):
        return len(key) <= _MAX_KEY_LENGTH
    if isinstance(key, int) and key.bit_length() > 64:
        return False
    if isinstance(key, int | float):
        return entry_count < _MAX_NUMBER_KEYS  # their hashes have no salt, so they can be picked to collide
    return key is None or isinstance(key, Inert)
