"""Recipes: tables of settings, built in or in a user's TOML file. One may extend others."""

import tomllib
from collections.abc import Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any

from toughen.runs import require_known_format
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.toml_files import read_toml

DESCRIBING_KEYS = ("extends", "summary", "published")
_BASE_PREFIX = "_"  # starts the name of a table that only others extend


@cache
def _built_in() -> dict[str, dict[str, Any]]:
    recipes: dict[str, dict[str, Any]] = {}
    for file in sorted(Path(__file__).parent.glob("*.toml")):
        recipes |= tomllib.loads(file.read_text("utf-8"))
    return recipes


def recipe_names() -> list[str]:
    """Return the names of the built-in recipes."""
    return [name for name in _built_in() if not name.startswith(_BASE_PREFIX)]


def published_figures(name: str) -> dict[str, float]:
    """Return the accuracies in percent that the recipe's paper reports."""
    return dict(_built_in()[name].get("published", {}))


def recipe_summary(name: str) -> str:
    """Return one line on a built-in recipe, with its first published figures."""
    summary: str = _built_in()[name]["summary"]
    figures = [f"{key} {value:.2f}" for key, value in published_figures(name).items()]
    if figures:
        summary += f" (published: {', '.join(figures[:2])})"
    return summary


def read_recipe(recipe: str | PathLike[str] | None) -> list[dict[str, Any]]:
    """Return the recipe's layers of settings: those of the recipes that it extends, then its own."""
    built_in, own = read_recipe_by_author(recipe)
    return [*built_in, own] if own else built_in


def read_recipe_by_author(recipe: str | PathLike[str] | None) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Return the layers of the built-in recipes that `recipe` is or extends, and the settings of a user's file."""
    if recipe is None:
        return [], {}
    path = Path(recipe).expanduser()
    looks_like_a_file = path.is_file() or path.suffix or len(path.parts) > 1
    if str(recipe).lower() in _built_in() or not looks_like_a_file:
        return _built_in_layers(str(recipe)), {}
    if not path.is_file():
        raise ToughenError(f"The recipe file {recipe} does not exist; check the path.")
    table = read_toml(path, "recipe")
    if "format" in table:
        require_known_format(table["format"], path)
    *built_in, own = _layers(table)
    return built_in, own


def _built_in_layers(name: str) -> list[dict[str, Any]]:
    if name.lower() not in _built_in():
        raise unknown("recipe", name, recipe_names(), listed_by="toughen list recipes")
    return _layers(_built_in()[name.lower()])


def _layers(table: Mapping[str, Any]) -> list[dict[str, Any]]:
    bases = table.get("extends", [])
    layers = []
    for base in bases if isinstance(bases, list) else [bases]:
        layers += _built_in_layers(str(base))
    return [*layers, {key: value for key, value in table.items() if key not in DESCRIBING_KEYS}]
