"""A user's own model, named on the command line as `file.py:factory`."""

from torch import nn

from toughen.utils.errors import ToughenError
from toughen.utils.plugins import names_a_file as is_factory
from toughen.utils.plugins import running

__all__ = ["call_factory", "is_factory"]


def call_factory(name: str) -> nn.Module:
    """Run the file and call the function or class without arguments."""
    with running(name) as factory:
        module = factory()
    if not isinstance(module, nn.Module):
        raise ToughenError(f"{name} returned a {type(module).__name__}; it must return a torch.nn.Module.")
    return module
