"""A study as it is written: built in, or in a user's TOML file."""

import re
import tomllib
from collections.abc import Mapping
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, PositiveInt

from toughen.config import setting_names
from toughen.methods import PARTS
from toughen.reports import RUN_FIGURES, TABLE_FIGURES, attack_names
from toughen.runs import require_known_format
from toughen.studies.columns import Column, ThreatSettings
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import Settings, flatten
from toughen.utils.toml_files import read_toml

MOST_RUNS = 10_000  # in one table
_MOST_BYTES = 1_000_000
_TABLES_OF_USER_NAMES = ("tables", "published")
_NOT_INHERITED = ("title", "rows", "methods", "grid", "figures", "baseline")


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def parse_seeds(value: Any) -> Any:
    """Turn a count into that many seeds from 0. Any other value is returned as it is."""
    if isinstance(value, str) and value.strip().isdecimal():
        value = int(value)
    if type(value) is int:
        return list(range(min(value, MOST_RUNS + 1)))
    return value


class EvaluationSpec(ThreatSettings):
    """How all runs of a table are tested."""

    attacks: Annotated[str, AfterValidator(attack_names)] = "cascade"  # behind the report's finding
    limit: PositiveInt | None = None
    seed: int = 0
    checkpoint: Literal["best", "last"] = "best"


class RowSpec(Settings):
    """One entry of `rows` or `methods`. With a grid, it stands for several rows."""

    name: str | None = None
    recipe: str | None = None
    grid: dict[str, Annotated[list[Any], BeforeValidator(_as_list), Field(min_length=1)]] = Field(default={})
    published: dict[str, float] = Field(default={})
    settings: dict[str, Any] = Field(default={})  # every other key, by dotted name


class TableSpec(Settings):
    """One table, and the figures of its rows."""

    title: str
    note: str = ""
    seeds: Annotated[list[int], BeforeValidator(parse_seeds), Field(min_length=1)] | None = None
    columns: list[Column] = Field(min_length=1)
    figures: list[str]
    evaluation: EvaluationSpec = EvaluationSpec()
    source: RowSpec | None = None  # the run that transfer attacks are crafted on
    baseline: str | None = None  # the name of the row that the others are compared with
    shared: RowSpec = RowSpec()  # what every row starts from
    rows: list[RowSpec] = Field(min_length=1)


class StudySpec(Settings):
    """A study's tables, by the stem of their files."""

    title: str
    built_in: bool = False
    tables: dict[str, TableSpec]


_TABLE_KEYS = (*(key for key in TableSpec.model_fields if key != "shared"), "methods")


def slug(text: str) -> str:
    """Return a form of the text that is safe as a file's name on any system."""
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")[:60]


def read_study(study: str | PathLike[str], allow_code: bool = False) -> StudySpec:
    """Return a built-in study by its name, or the study in a TOML file.

    Args:
        study: The name or the path.
        allow_code: Whether the file may hold settings of the user's own parts, which cannot be checked yet.
    """
    name = str(study).lower().replace("_", "-")
    if name in built_in_studies():
        return built_in_studies()[name]
    path = Path(study).expanduser()
    if not path.is_file():
        if path.suffix or len(path.parts) > 1:
            raise ToughenError(f"The study file {study} does not exist; check the path.")
        raise unknown("study", str(study), built_in_studies())
    if path.stat().st_size > _MOST_BYTES:
        raise ToughenError(
            f"The study {study} is past the limit of {_MOST_BYTES:,} bytes; use a grid, or split it."
        )
    written = read_toml(path, "study")
    if "format" in written:
        require_known_format(written.pop("format"), path)
    return _parse_study(path.stem, written, allow_code)


@cache
def built_in_studies() -> dict[str, StudySpec]:
    """Return a study for each table of the papers, one for each paper, and one for both."""
    papers = {}
    tables: dict[str, TableSpec] = {}
    for file in sorted((Path(__file__).parent / "papers").glob("*.toml")):
        papers[file.stem] = _parse_study(file.stem, tomllib.loads(file.read_text("utf-8")), allow_code=False)
        tables |= papers[file.stem].tables
    studies = {name: StudySpec(title=table.title, tables={name: table}) for name, table in tables.items()}
    studies |= papers
    studies["papers"] = StudySpec(title="Every table and figure of FAAT and FAT", tables=tables)
    return {name: study.model_copy(update={"built_in": True}) for name, study in studies.items()}


def _parse_study(name: str, written: dict[str, Any], allow_code: bool) -> StudySpec:
    top = _with_plain_keys(written)
    further_tables = _as_dict(top.pop("tables", {}), "tables")
    tables = []
    if not further_tables or top.keys() & {"rows", "methods", "grid"}:
        tables.append((slug(name) or "study", _parse_table(name, top, allow_code)))
    for key, value in further_tables.items():
        table = _inheriting(top, _as_dict(value, f"tables.{key}"))
        tables.append((slug(key) or "table", _parse_table(key, table, allow_code)))
    if len(dict(tables)) < len(tables):
        raise ToughenError(
            "Two tables would be written to one file; name each apart from the others and from the study's file."
        )
    return StudySpec.parse({"title": top.get("title", name), "tables": dict(tables)})


def _with_plain_keys(value: Any, keep_names: bool = False) -> Any:
    """Return the value with every key in lower case and with underscores, but for names that a user chose."""
    if isinstance(value, list):
        return [_with_plain_keys(item) for item in value]
    if not isinstance(value, dict):
        return value
    plain = {}
    for written_key, item in value.items():
        key = written_key if keep_names else written_key.strip().lower().replace("-", "_")
        if key in plain:
            raise ToughenError(f"The study sets {key} twice, in two spellings; keep one.")
        plain[key] = _with_plain_keys(item, keep_names=key in _TABLES_OF_USER_NAMES)
    return plain


def _inheriting(top: Mapping[str, Any], table: Mapping[str, Any]) -> dict[str, Any]:
    """Return a further table's keys, over those at the top of the file."""
    merged = {key: value for key, value in top.items() if key not in _NOT_INHERITED}
    for key, value in table.items():
        if isinstance(value, dict) and isinstance(merged.get(key), dict):
            merged[key] = merged[key] | value
        else:
            merged[key] = value
    return merged


def _parse_table(name: str, written: Mapping[str, Any], allow_code: bool) -> TableSpec:
    own = {key: value for key, value in written.items() if key in _TABLE_KEYS}
    others = {key: value for key, value in written.items() if key not in _TABLE_KEYS}
    shared = _parse_row(others, allow_code, is_shared=True)
    written_rows = _as_list(own.pop("methods", [])) + _as_list(own.pop("rows", []))
    rows = [_parse_row(row, allow_code) for row in written_rows]
    if not (rows or shared.grid or shared.recipe or "method" in shared.settings):
        raise ToughenError(f'The study {name} has nothing to compare; add a line like methods = ["pgd", "faat"].')
    parsed = {
        "shared": shared,
        "rows": rows or [RowSpec()],
        "columns": [Column.read(column) for column in _as_list(own.get("columns", ["clean", "cascade"]))],
        "figures": [_parse_figure(figure) for figure in _as_list(own.get("figures", "bars"))],
        "evaluation": EvaluationSpec.parse(_as_dict(own.get("evaluation", {}), "evaluation"), "evaluation."),
        "source": _parse_row(own["source"], allow_code) if "source" in own else None,
    }
    table = TableSpec.parse({"title": name} | own | parsed)
    if table.source is None and any(column.transfer for column in table.columns):
        raise ToughenError(f'{name} has a transfer column but no source; add source = {{ method = "pgd" }}.')
    return table


def _parse_figure(written: object) -> str:
    figure = str(written).strip().lower().replace("_", "-")
    known = [*TABLE_FIGURES, *RUN_FIGURES]
    if figure not in known:
        raise unknown("figure", figure, known)
    return figure


def _parse_row(written: Any, allow_code: bool, is_shared: bool = False) -> RowSpec:
    """Read a row, or with `is_shared` the keys of a table that are for all of its rows."""
    values = {"method": written} if isinstance(written, str) else _as_dict(written, "A row")
    own = {key: values.pop(key) for key in RowSpec.model_fields if key in values}
    settings = flatten(_as_dict(own.get("settings", {}), "settings") | values)
    grid = flatten(_as_dict(own.get("grid", {}), "A grid"))

    groups = dict.fromkeys([*(name.split(".")[0] for name in setting_names()), *PARTS])
    table_keys = [*_TABLE_KEYS, "tables"] if is_shared else []
    for key in [*settings, *(grid.keys() - {"recipe"})]:
        if key in TableSpec.model_fields and not is_shared:
            raise ToughenError(f"{key} is inside a row or a grid; move it above the first line in [brackets].")
        may_be_for_own_part = allow_code and "." in key
        if key.split(".")[0] not in groups and not may_be_for_own_part:
            raise unknown("key", key, [*table_keys, *RowSpec.model_fields, *groups])
    return RowSpec.parse(own | {"settings": settings, "grid": grid})


def _as_dict(written: Any, what: str) -> dict[str, Any]:
    if not isinstance(written, dict):
        raise ToughenError(
            f"{what} cannot be {written!r}; write it as a TOML table; see docs/reference/studies.md."
        )
    return dict(written)
