"""A user's own function or class, named on the command line as `file.py:name`."""

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from toughen.utils.errors import ToughenError, brief, unknown


def names_a_file(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


@contextmanager
def running(name: str) -> Iterator[Callable[..., Any]]:
    """Run the file and yield what it defines under that name. A failure inside becomes a sentence."""
    if name.endswith(".py"):
        raise ToughenError(f"Name the function or class in that file, as in {name}:build.")
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ToughenError(f"The file {file} does not exist; check the path.")
    spec = importlib.util.spec_from_file_location(f"toughen_own_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when Python runs the file, so that it finds its neighbours
    try:
        spec.loader.exec_module(source)
        callables = {key: value for key, value in vars(source).items() if callable(value)}
        if attribute not in callables:
            raise unknown(f"name in {file}:", attribute, callables)
        yield callables[attribute]
    except ToughenError:
        raise
    except Exception as error:
        raise ToughenError(f"{name} failed with {type(error).__name__}: {brief(error)}.") from error
    finally:
        sys.path.remove(str(path.parent))


def definition_in(name: str) -> Callable[..., Any]:
    with running(name) as definition:
        return definition
