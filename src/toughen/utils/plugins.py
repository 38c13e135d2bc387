"""A user's own function or class, named on the command line as `file.py:name`."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from toughen.utils.errors import ToughenError, unknown
from toughen.utils.random import derive_seed


def names_a_file(name: str) -> bool:
    """Return whether the name points into a Python file."""
    return ".py:" in name or name.endswith(".py")


@contextmanager
def imported(name: str) -> Iterator[Callable[..., Any]]:
    """Run the file, and yield what it defines under that name. An exception in the file keeps its traceback.

    Inside the context the file can import its neighbours, as it could if Python had run it.
    """
    if name.endswith(".py"):
        raise ToughenError(f"Name the function or class in that file, as in {name}:build.")
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ToughenError(f"The file {file} does not exist; check the path.")
    module = ModuleType(f"toughen_plugin_{derive_seed(str(path)):x}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.insert(0, str(path.parent))
    try:
        # Python's cache of bytecode would miss an edit of the same length within the same second.
        exec(compile(path.read_bytes(), path, "exec"), vars(module))
        definitions = {key: value for key, value in vars(module).items() if callable(value)}
        if attribute not in definitions:
            raise unknown(f"name in {file}:", attribute, definitions)
        yield definitions[attribute]
    finally:
        sys.path.remove(str(path.parent))


def definition_in(name: str) -> Callable[..., Any]:
    """Run the file, and return what it defines under that name."""
    with imported(name) as definition:
        return definition
