"""Keeps a user's `torch.compile` away from the code that inspects and attacks their model.

That code runs a model in many ways, each of which would be compiled anew, and the compiler cannot trace it.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import wraps

import torch


def _compiler_is_loaded() -> bool:
    """Return whether anything can be compiled by now. To load the compiler would take over a second."""
    return "torch._dynamo" in sys.modules


def uncompiled() -> AbstractContextManager[None]:
    """Return a context in which compiled modules and functions run as they are written."""
    return torch.compiler.set_stance("force_eager") if _compiler_is_loaded() else nullcontext()


def never_traced[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Return `function`, which now runs as it is written even when compiled code calls it."""

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        untraced: Callable[P, R] = torch.compiler.disable(function) if _compiler_is_loaded() else function
        return untraced(*args, **kwargs)

    return run
