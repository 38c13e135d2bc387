"""Recipes: tables of settings, built in or in a user's TOML file. One may extend others."""

import tomllib
from collections.abc import Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from toughen.runs import require_known_format
from toughen.utils.errors import ToughenError, brief, unknown
from toughen.utils.settings import flatten

_SHARED = "_"  # starts the name of a table that only others extend
DESCRIBING_KEYS = ("extends", "summary", "published")


@cache
def _built_in() -> dict[str, dict[str, Any]]:
    files = sorted(Path(__file__).parent.glob("*.toml"))
    return {name: table for file in files for name, table in tomllib.loads(file.read_text("utf-8")).items()}


def recipe_names() -> list[str]:
    return [name for name in _built_in() if not name.startswith(_SHARED)]


def published(name: str) -> dict[str, float]:
    """The accuracies in percent that the recipe's paper reports."""
    return dict(_built_in()[name].get("published", {}))


def recipe_summary(name: str) -> str:
    figures = ", ".join(f"{key} {value:.2f}" for key, value in list(published(name).items())[:2])
    return f"{_built_in()[name]['summary']}" + f" (published: {figures})" * bool(figures)


def _resolved(table: Mapping[str, Any]) -> dict[str, Any]:
    """By dotted name. Later bases win over earlier ones, and the table over them all."""
    bases = table.get("extends", [])
    settings: dict[str, Any] = {}
    for base in map(str, bases if isinstance(bases, list) else [bases]):
        if base.lower() not in _built_in():
            raise unknown("recipe", base, recipe_names())
        settings |= _resolved(_built_in()[base.lower()])
    own = flatten({key: value for key, value in table.items() if key not in DESCRIBING_KEYS})
    return settings | own


def read_recipe(recipe: str | PathLike[str] | None) -> dict[str, Any]:
    if recipe is None:
        return {}
    path = Path(recipe).expanduser()
    if str(recipe).lower() in _built_in() or not (path.is_file() or path.suffix or len(path.parts) > 1):
        return _resolved({"extends": str(recipe)})
    if not path.is_file():
        raise ToughenError(f"The recipe file {recipe} does not exist; check the path.")
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ToughenError(f"The recipe {recipe} is not TOML in UTF-8 ({brief(error)}); correct it.") from None
    if "format" in tables:
        require_known_format(tables["format"], path)
    return _resolved(tables)
