"""A user's own model, named on the command line as `file.py:factory`."""

import importlib.util
import sys
from pathlib import Path

from torch import nn

from toughen.errors import ToughenError, brief, unknown


def is_factory(name: str) -> bool:
    return ".py:" in name or name.endswith(".py")


def call_factory(name: str) -> nn.Module:
    """Run the file and call the function or class without arguments."""
    if name.endswith(".py"):
        raise ToughenError(f"Name the function or class that builds the model, as in {name}:build.")
    file, _, attribute = name.rpartition(":")
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise ToughenError(f"The model file {file} does not exist; check the path.")
    spec = importlib.util.spec_from_file_location(f"toughen_model_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    source = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # as when Python runs the file, so that it finds its neighbours
    try:
        spec.loader.exec_module(source)
        callables = {key: value for key, value in vars(source).items() if callable(value)}
        if attribute not in callables:
            raise unknown(f"factory in {file}:", attribute, callables)
        module = callables[attribute]()
    except ToughenError:
        raise
    except Exception as error:
        raise ToughenError(f"{name} failed with {type(error).__name__}: {brief(error)}.") from error
    finally:
        sys.path.remove(str(path.parent))
    if not isinstance(module, nn.Module):
        raise ToughenError(f"{name} returned a {type(module).__name__}; it must return a torch.nn.Module.")
    return module
