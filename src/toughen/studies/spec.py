"""A study as it is written: built in, or in a user's TOML file."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from toughen.methods import PARTS
from toughen.reports.figures import RUN_FIGURES, TABLE_FIGURES
from toughen.reports.measuring import attack_names
from toughen.runs import require_known_format
from toughen.studies.columns import Column, ThreatChoice
from toughen.training import setting_names
from toughen.utils.errors import ToughenError, brief, unknown
from toughen.utils.settings import Settings, flatten

MOST_CELLS = 10_000
_MOST_BYTES = 1_000_000
_NAMED_BY_USERS = ("tables", "published")
_OWN_TO_A_TABLE = ("title", "rows", "methods", "grid", "figures")


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def parse_seeds(value: Any) -> Any:
    """A count stands for the seeds from 0."""
    value = int(value) if isinstance(value, str) and value.strip().isdecimal() else value
    return list(range(min(value, MOST_CELLS + 1))) if type(value) is int else value


class Evaluation(ThreatChoice):
    attacks: Annotated[str, AfterValidator(attack_names)] = "cascade"  # behind the report's finding
    limit: PositiveInt | None = None
    seed: int = 0
    checkpoint: Literal["best", "last"] = "best"


class Row(Settings):
    name: str | None = None
    recipe: str | None = None
    grid: dict[str, Annotated[list[Any], BeforeValidator(_listed), Field(min_length=1)]] = Field(default={})
    published: dict[str, float] = Field(default={})
    settings: dict[str, Any] = Field(default={})  # every other key, by dotted name


class TableSpec(Settings):
    """One table, and the figures of its rows."""

    title: str
    note: str = ""
    seeds: Annotated[list[int], BeforeValidator(parse_seeds), Field(min_length=1)] | None = None
    columns: list[Column] = Field(min_length=1)
    figures: list[str]
    evaluation: Evaluation = Evaluation()
    source: Row | None = None  # the run that transfer attacks are crafted on
    shared: Row = Row()  # what every row starts from
    rows: list[Row] = Field(min_length=1)


class Spec(Settings):
    title: str
    built_in: bool = False
    tables: dict[str, TableSpec]


def slug(text: str) -> str:
    """Safe as a file's name on any system."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]


def _lowered(value: Any, named: bool = False) -> Any:
    """Keys in any case, with - or _. Names that a user chose stay as they are."""
    if isinstance(value, list):
        return list(map(_lowered, value))
    if not isinstance(value, dict):
        return value
    keys = [key if named else key.strip().lower().replace("-", "_") for key in value]
    for key in keys if len(set(keys)) < len(keys) else ():
        if keys.count(key) > 1:
            raise ToughenError(f"The study sets {key} twice, in two spellings; keep one.")
    return {key: _lowered(it, key in _NAMED_BY_USERS) for key, it in zip(keys, value.values(), strict=True)}


def _table_of(written: Any, what: str) -> dict[str, Any]:
    if not isinstance(written, dict):
        raise ToughenError(f"{what} cannot be {written!r}; write it as a TOML table, as in docs/studies.md.")
    return dict(written)


def _row(written: Any, own_parts: bool, other_keys: tuple[str, ...] = ()) -> Row:
    values = {"method": written} if isinstance(written, str) else _table_of(written, "A row")
    own = {key: values.pop(key) for key in Row.model_fields if key in values}
    settings = flatten(_table_of(own.get("settings", {}), "settings") | values)
    grid = flatten(_table_of(own.get("grid", {}), "A grid"))
    roots = dict.fromkeys([*(name.split(".")[0] for name in setting_names()), *PARTS])
    for key in [*settings, *(grid.keys() - {"recipe"})]:
        if key in TableSpec.model_fields and not other_keys:
            raise ToughenError(f"{key} is inside a row or a grid; move it above the first line in [brackets].")
        if key.split(".")[0] not in roots and not (own_parts and "." in key):
            raise unknown("key", key, [*other_keys, *Row.model_fields, *roots])
    return Row.parse(own | {"settings": settings, "grid": grid})


def _table(name: str, written: Mapping[str, Any], own_parts: bool) -> TableSpec:
    keys = (*(key for key in TableSpec.model_fields if key != "shared"), "methods")
    own = {key: written[key] for key in keys if key in written}
    shared = _row({key: value for key, value in written.items() if key not in keys}, own_parts, (*keys, "tables"))
    rows = [_row(row, own_parts) for key in ("methods", "rows") for row in _listed(own.pop(key, []))]
    if not (rows or shared.grid or shared.recipe or "method" in shared.settings):
        raise ToughenError(f'The study {name} has nothing to compare; add a line like methods = ["pgd", "faat"].')
    evaluation = _table_of(own.get("evaluation", {}), "evaluation")
    parsed = {
        "shared": shared,
        "rows": rows or [Row()],
        "columns": [Column.read(column) for column in _listed(own.get("columns", ["clean", "cascade"]))],
        "evaluation": Evaluation.parse(evaluation, "evaluation."),
        "source": _row(own["source"], own_parts) if "source" in own else None,
    }
    figures = [str(figure).strip().lower().replace("_", "-") for figure in _listed(own.get("figures", "bars"))]
    for figure in set(figures) - {*TABLE_FIGURES, *RUN_FIGURES}:
        raise unknown("figure", figure, [*TABLE_FIGURES, *RUN_FIGURES])
    table = TableSpec.parse({"title": name} | own | parsed | {"figures": figures})
    if table.source is None and any(column.transfer for column in table.columns):
        raise ToughenError(f'{name} has a transfer column but no source; add source = {{ method = "pgd" }}.')
    return table


def _spec(name: str, written: Mapping[str, Any], own_parts: bool = False) -> Spec:
    """Each of `tables` starts from the keys above it."""
    top = _lowered(dict(written))
    tables = []
    for key, value in _table_of(top.pop("tables", {}), "tables").items():
        table = _table_of(value, f"tables.{key}")
        inherited = {key: value for key, value in top.items() if key not in _OWN_TO_A_TABLE}
        both = {key: top[key] | it for key, it in table.items() if type(it) is type(inherited.get(key)) is dict}
        tables.append((slug(key) or "table", _table(key, inherited | table | both, own_parts)))
    if not tables or any(key in top for key in ("rows", "methods", "grid")):
        tables.insert(0, (slug(name) or "study", _table(name, top, own_parts)))
    if len(dict(tables)) < len(tables):
        raise ToughenError(
            "Two tables would be written to one file; name each apart from the others and from the study's file."
        )
    return Spec.parse({"title": top.get("title", name), "tables": dict(tables)})


@cache
def built_in_studies() -> dict[str, Spec]:
    """Each table of each paper, each paper, and both."""
    files = sorted((Path(__file__).parent / "papers").glob("*.toml"))
    papers = {file.stem: _spec(file.stem, tomllib.loads(file.read_text("utf-8"))) for file in files}
    tables = {name: table for paper in papers.values() for name, table in paper.tables.items()}
    studies = {name: Spec(title=table.title, tables={name: table}) for name, table in tables.items()}
    studies |= papers | {"papers": Spec(title="Every table and figure of FAAT and FAT", tables=tables)}
    return {name: spec.model_copy(update={"built_in": True}) for name, spec in studies.items()}


def read_study(study: str | PathLike[str], own_parts: bool = False) -> Spec:
    path, name = Path(study).expanduser(), str(study).lower().replace("_", "-")
    if name in built_in_studies():
        return built_in_studies()[name]
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise ToughenError(f"The study file {study} does not exist; check the path.")
        raise unknown("study", str(study), built_in_studies())
    if path.stat().st_size > _MOST_BYTES:
        raise ToughenError(
            f"The study {study} is past the limit of {_MOST_BYTES:,} bytes; use a grid, or split it."
        )
    try:
        written = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise ToughenError(f"The study {study} is not TOML in UTF-8 ({brief(error)}); correct it.") from None
    if "format" in written:
        require_known_format(written.pop("format"), path)
    return _spec(path.stem, written, own_parts)
