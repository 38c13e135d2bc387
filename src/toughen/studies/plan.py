"""From a study as it is written, and the caller's changes, to its tables' rows and cells."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

from toughen.attacks import parse_attacks
from toughen.config.recipes import published, recipe_names
from toughen.data import source_name
from toughen.reports.measuring import Protocol, Question, data_label
from toughen.studies.columns import Column
from toughen.studies.run_spec import Cell, make_cell
from toughen.studies.scales import FULL, Scale
from toughen.studies.spec import MOST_CELLS, Evaluation, Row, Spec, TableSpec
from toughen.threats import Threat
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import format_number

_EVALUATION = "evaluation."
_SOURCE_SEED = 1000  # a run that shared a row's seed would share its start, or be that very run


@dataclass(frozen=True)
class Changes:
    """What the caller asks for, over what the study says."""

    scale: Scale = FULL
    data: str | Mapping[str, str] | None = None  # for every row, or in place of each named set
    seeds: Sequence[int] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    allow_code: bool = False

    def describe(self, built_in: bool) -> str:
        scale = self.scale.summary or ("The paper's scale." if built_in else "")
        changed = ", ".join(f"{key}={value}" for key, value in self.settings.items())
        return f"{scale} {f'Changed: {changed}.' * bool(changed)}".strip()


@dataclass
class Line:
    """A row of a table: a cell for each seed."""

    series: str  # the row as it was written
    point: dict[str, Any]  # its place in the grid
    cells: list[Cell]
    published: dict[str, float]

    @property
    def name(self) -> str:
        values = (f"{key}={format_number(it) if type(it) is float else it}" for key, it in self.point.items())
        return ", ".join([self.series, *values])


@dataclass
class TablePlan:
    name: str
    spec: TableSpec
    columns: list[Column]
    evaluation: Evaluation
    lines: list[Line]
    source: Cell | None
    notes: list[str]

    @property
    def protocol(self) -> Protocol:
        return Protocol(None, self.evaluation.limit, self.evaluation.seed, self.evaluation.checkpoint)

    @property
    def cells(self) -> list[Cell]:
        return [cell for line in self.lines for cell in line.cells]

    @cached_property
    def has_budgets(self) -> bool:
        return any(cell.config.minutes for cell in self.cells)

    @property
    def headline(self) -> Question:
        """What the report's finding rests on."""
        return Question("score", self.evaluation.attacks, self.evaluation.norm, self.evaluation.eps)

    def question(self, column: Column) -> Question | None:
        return column.question(self.evaluation, self.source.name if self.source else None)


@dataclass
class Plan:
    title: str
    scale: str  # in words; empty for a user's study as it is written
    tables: list[TablePlan]


def _written_data(table: TableSpec, row: Row, point: Mapping[str, Any], changes: Changes) -> str | None:
    """The data that a row has before the caller's changes."""
    try:
        return _cell(table, row, point, [], changes.allow_code).data
    except ToughenError:
        return None  # it is refused later, if the changes do not mend it


def _cell(
    table: TableSpec, row: Row, point: Mapping[str, Any], above: Sequence[Mapping[str, Any]], allow_code: bool
) -> Cell:
    settings = {key: value for key, value in point.items() if key != "recipe"}
    recipe = point.get("recipe") or row.recipe or table.shared.recipe
    return make_cell(recipe, [table.shared.settings, row.settings, settings, *above], allow_code)


def _points(table: TableSpec, seeds: int) -> Iterator[tuple[Row, dict[str, Any]]]:
    grids = [
        {key: it for key, it in table.shared.grid.items() if key not in row.settings} | row.grid
        for row in table.rows
    ]
    if seeds * sum(math.prod(map(len, grid.values())) for grid in grids) > MOST_CELLS:
        raise ToughenError(f"{table.title} is past the limit of {MOST_CELLS:,} runs; thin its grid or its seeds.")
    for row, grid in zip(table.rows, grids, strict=True):
        yield from ((row, dict(zip(grid, values, strict=True))) for values in product(*grid.values()))


def _sources(written: Sequence[str | None], changes: Changes) -> dict[str | None, str | None]:
    """What each of a table's data sets is read from. One source for all keeps the rows of one set only."""
    sets, data = list(dict.fromkeys(written)), changes.data or changes.settings.get("data")
    if isinstance(data, Mapping):
        moved = {data_label(name): source for name, source in data.items()}
        return {name: name and moved.get(data_label(name), name) for name in sets}
    if not (data := data or changes.scale.data):
        return dict(zip(sets, sets, strict=True))
    label = data_label(data).lower().replace("cifar-", "cifar")
    named = [name for name in sets if name and label.startswith(data_label(name).lower())]
    return {max(named, key=len) if named else sets[0]: data}


def _line(
    table: TableSpec, row: Row, point: dict[str, Any], cells: list[Cell], replaced: Collection[str], built_in: bool
) -> Line:
    point = {key: value for key, value in point.items() if cells[0].takes(key)}
    recipe = str(point.get("recipe") or row.recipe or table.shared.recipe or "").lower()
    changed = table.shared.settings.keys() - {"data"} or table.evaluation.eps not in (None, cells[0].config.eps)
    as_published = recipe in recipe_names() and not row.settings and point.keys() <= {"recipe"}
    as_published &= built_in or not changed
    figures = (published(recipe) if as_published else {}) | table.shared.published | row.published
    varied = [str(point.pop(key)) for key in ("recipe", "method") if key in point]
    if row.name:
        return Line(", ".join([row.name, *varied]), point, cells, figures)
    method = [row.recipe, row.settings.get("method"), *varied]
    own = [f"{key}={value}" for key, value in row.settings.items() if key not in ("method", *replaced)]
    names = [str(it) for it in method if it] or [str(cells[0].settings.get("method", "default"))]
    return Line(", ".join([*names, *own]), point, cells, figures)


def _require_distinct(table: TableSpec, lines: Iterable[Line]) -> None:
    for (name, _), count in Counter((line.name, line.cells[0].data) for line in lines).items():
        if count > 1:
            raise ToughenError(f"Two rows of {table.title} are called {name}; give each a name of its own.")


def _table(name: str, table: TableSpec, changes: Changes, built_in: bool) -> TablePlan:
    scale, asked = changes.scale, changes.settings
    training = {key: it for key, it in asked.items() if not key.startswith(_EVALUATION) and key != "data"}
    seeds: Sequence[int | None] = changes.seeds or (table.seeds or [])[: scale.seeds]
    seeds = seeds or [None]
    points = list(_points(table, len(seeds)))
    replaced = {*scale.settings, *training}
    for key in replaced & {"method", *(key for _, point in points for key in point)}:
        raise ToughenError(
            f"{key} is what sets the rows of {table.title} apart; change it in a study file instead."
        )
    written = [_written_data(table, row, point, changes) for row, point in points]
    sources = _sources(written, changes)

    def cell(row: Row, point: Mapping[str, Any], data: str | None, seed: int | None) -> Cell:
        own_seed = "seed" in row.settings or "seed" in point
        chosen = {"data": data, "seed": None if own_seed else seed}
        above = [{key: value for key, value in chosen.items() if value is not None}, scale.settings, training]
        return _cell(table, row, point, above, changes.allow_code)

    lines: dict[object, Line] = {}
    for (row, point), data in zip(points, written, strict=True):
        if data in sources:
            cells = list(dict.fromkeys(cell(row, point, sources[data], seed) for seed in seeds))
            for key in (key for key in [*row.settings, *row.grid] if not cells[0].takes(key)):
                if "method" not in row.grid | table.shared.grid:
                    raise ToughenError(f"{key} has no effect in a row whose method lacks that part; drop it.")
            line = _line(table, row, point, cells, replaced, built_in)
            lines.setdefault((line.name, *cells), line)

    _require_distinct(table, lines.values())
    notes = [table.note] * bool(table.note)
    if left_out := [data_label(data) for data in dict.fromkeys(written) if data and data not in sources]:
        notes.append(f"The rows for {' and '.join(left_out)} are left out; --data NAME=SOURCE keeps them.")
    for data, source in sources.items():
        if data and source and data_label(data) != data_label(source):
            notes.append(f"{data_label(source)} stands in for {data_label(data)}.")
    columns = []
    for column in table.columns:
        if column.is_attack and (attacks := scale.attacks(column.show)) != column.show:
            notes.append(f"At this scale, {attacks} stands in for {column.show}.")
            stand_in = {"show": attacks, "title": f"{column.heading} (stand-in)", "published": column.published_as}
            column = column.model_copy(update=stand_in)
        columns.append(column)
    evaluation = table.evaluation.model_dump(exclude_none=True)
    if "attacks" not in table.evaluation.model_fields_set and "autoattack" in (it.show for it in table.columns):
        evaluation["attacks"] = "autoattack"
    evaluation["attacks"] = scale.attacks(evaluation["attacks"])
    if scale.test_images:
        evaluation["limit"] = min(scale.test_images, evaluation.get("limit", scale.test_images))
    evaluation |= {key.removeprefix(_EVALUATION): it for key, it in asked.items() if key.startswith(_EVALUATION)}
    planned = list(lines.values())
    source_cell = cell(table.source, {}, planned[0].cells[0].data, _SOURCE_SEED) if table.source else None
    if any(source_cell in line.cells for line in planned):
        raise ToughenError(f"The source of {table.title} is one of its own runs; give the source another seed.")
    return TablePlan(name, table, columns, Evaluation.parse(evaluation, _EVALUATION), planned, source_cell, notes)


def _require_fit(table: TablePlan) -> None:
    """Of each attack to its threat, which may follow from the row."""
    questions = [*filter(None, map(table.question, table.columns)), table.headline]
    for question, config in product(questions, (line.cells[0].config for line in table.lines)):
        threat = Threat(question.norm or config.norm, config.eps if question.eps is None else question.eps)
        for attack in parse_attacks(question.attacks) if question.attacks else ():
            attack.require_fit(threat)
    if len({line.cells[0].config.norm for line in table.lines}) > 1 and any(
        question.eps is not None and not question.norm for question in questions
    ):
        raise ToughenError(f"The rows of {table.spec.title} differ in norm, so a radius needs its own; add norm.")


def _require_effect(spec: Spec, tables: Sequence[TablePlan], changes: Changes) -> None:
    cells = [cell for table in tables for cell in table.cells]
    shared = [key for table in spec.tables.values() for key in table.shared.settings | table.shared.grid]
    for key in [*changes.settings, *shared]:
        if not (key.startswith(_EVALUATION) or any(cell.takes(key) for cell in cells)):
            raise ToughenError(f"{key} has no effect, as no method of the study has that part; drop it.")
    sources: dict[str, str | None] = {}
    for cell in cells:
        if sources.setdefault(data_label(cell.data), source := source_name(cell.data)) != source:
            raise ToughenError(f"Two of the study's data sets are called {data_label(cell.data)}; rename one.")
    if isinstance(changes.data, Mapping):
        for name, source in changes.data.items():
            if data_label(source) not in sources:
                raise unknown("data set of this study", name, sources)


def plan_study(spec: Spec, changes: Changes) -> Plan:
    """Whatever can be refused without the data is refused here, before anything trains."""
    tables = [_table(name, table, changes, spec.built_in) for name, table in spec.tables.items()]
    for table in tables:
        _require_fit(table)
    _require_effect(spec, tables, changes)
    return Plan(spec.title, changes.describe(spec.built_in), tables)
