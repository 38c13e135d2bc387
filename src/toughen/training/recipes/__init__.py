"""Recipes: TOML files of settings, built in or the user's own."""

import tomllib
from os import PathLike
from pathlib import Path
from typing import Any

from toughen.errors import ToughenError, brief, unknown
from toughen.runs import require_known_format

RECIPES = {path.stem: path for path in sorted(Path(__file__).parent.glob("*.toml"))}


def recipe_summary(name: str) -> str:
    return RECIPES[name].read_text(encoding="utf-8").splitlines()[0].removeprefix("# ")


def read_recipe(recipe: str | PathLike[str] | None) -> dict[str, Any]:
    if recipe is None:
        return {}
    path = RECIPES.get(str(recipe).lower()) or Path(recipe).expanduser()
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise ToughenError(f"The recipe file {recipe} does not exist; check the path.")
        raise unknown("recipe", str(recipe), RECIPES)
    try:
        tables = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ToughenError(f"The recipe {recipe} is not TOML in UTF-8 ({brief(error)}); correct it.") from None
    if "format" in tables:
        require_known_format(tables["format"], path)
    return tables
