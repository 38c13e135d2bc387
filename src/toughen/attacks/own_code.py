"""A user's own attack or loss: how it is loaded, what it is called, and how an edit to it is noticed."""

import ast
import inspect
import re
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from toughen.models import digest
from toughen.utils.code_digest import code_digest
from toughen.utils.errors import ToughenError
from toughen.utils.plugins import definition_in
from toughen.utils.settings import parse_number

_WITH_OPTIONS = re.compile(r"(?P<name>.+?\.py:[^:]*)(?P<options>(:.*)?)")
_PLAIN_TYPES = (bool, int, float, str)


@dataclass(frozen=True)
class OwnFunction:
    """A function that a user has passed or named.

    Attributes:
        function: Any callable.
        name: Its name in a result, such as "attacks.py:bpda" or "bpda:steps=50".
        version: A figure that depends on the function is used again only while this stays the same.
    """

    function: Callable[..., Any]
    name: str
    version: str

    @classmethod
    def given(cls, function: Callable[..., Any]) -> OwnFunction:
        """Take a function from Python. It may depend on anything in the process, so its version is always new."""
        settings = [f"{key}={value}" for key, value in _plain_values(getattr(function, "keywords", {})).items()]
        return cls(function, ":".join([function_name(function), *settings]), secrets.token_hex())

    @classmethod
    def named(cls, spec: str, allow_code: bool) -> OwnFunction:
        """Run the file in `file.py:name`, which any number of :OPTION=VALUE may follow."""
        if not allow_code:
            raise ToughenError(f"A setting never makes toughen run code; name {spec} in the --attacks of evaluate.")
        function = load_definition(spec)
        file = Path(spec.partition(".py:")[0] + ".py").expanduser()
        return cls(function, spec, digest(file.read_bytes(), function_digest(function)))


def load_definition(spec: str) -> Callable[..., Any]:
    """Return what `file.py:name` names. Each :OPTION=VALUE after that is bound to it as a keyword argument."""
    match = _WITH_OPTIONS.fullmatch(spec)
    if match is None or not match["options"]:
        return definition_in(spec)
    keywords = {}
    for assignment in match["options"].removeprefix(":").split(":"):
        key, _, value = assignment.partition("=")
        if not value.strip():
            raise ToughenError(f"An option in {spec} has no value; write it like {match['name']}:steps=50.")
        keywords[key.strip()] = _parse_value(value.strip())
    return partial(definition_in(match["name"]), **keywords)


def function_name(function: Callable[..., Any]) -> str:
    """Return the name of a function, or of a callable object's class."""
    if isinstance(function, partial):
        return function_name(function.func)
    return getattr(function, "__name__", type(function).__name__).strip("<>")


def function_digest(function: Callable[..., Any]) -> str:
    """Return a hash of a callable's code, and of the numbers and strings that are bound to it."""
    if isinstance(function, partial):
        bound = dict(enumerate(function.args)) | function.keywords
        functions = [function_digest(value) for value in (function.func, *bound.values()) if callable(value)]
        return digest(*functions, _plain_values(bound))
    owner = getattr(function, "__self__", function)
    package = str(getattr(function, "__module__", "")).partition(".")[0]
    code = code_digest([function, type(owner)], own_packages=[package])
    return digest(code, _plain_values(getattr(owner, "__dict__", {})))


def require_arguments(function: Callable[..., Any], role: str, *arguments: str) -> None:
    """Raise a `ToughenError` unless `function` can be called with as many arguments as are named.

    Args:
        function: The user's callable.
        role: What it is meant to be, such as "attack".
        arguments: The names of the arguments that it will get.
    """
    call = f"{function_name(function)}({', '.join(arguments)})"
    if isinstance(function.func if isinstance(function, partial) else function, type):
        raise ToughenError(f"The {role} {function_name(function)} is a class; pass a function like {call}.")
    try:
        if isinstance(function, partial):
            inspect.signature(function.func).bind(*function.args, *arguments, **function.keywords)
        else:
            inspect.signature(function.forward if isinstance(function, nn.Module) else function).bind(*arguments)
    except TypeError as error:
        raise ToughenError(f"The {role} is called as {call}, which fails ({error}); mend its arguments.") from None


def _plain_values(values: Mapping[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in values.items() if isinstance(value, _PLAIN_TYPES)}


def _parse_value(text: str) -> Any:
    """Read a Python literal, true or false, or a fraction such as 2/255. Anything else stays text."""
    with suppress(ValueError, SyntaxError):
        return ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
    with suppress(ToughenError):
        return parse_number(text)
    return text
