"""From a study as it is written, and the caller's overrides, to the rows and runs of its tables."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import product
from typing import Any

from toughen.config import published_figures, recipe_names, setting_key
from toughen.models import model_label
from toughen.reports import data_label
from toughen.studies.baseline import assign_baselines
from toughen.studies.columns import Column
from toughen.studies.plan import RowPlan, StudyPlan, TablePlan
from toughen.studies.run_spec import RunSpec, is_given, make_given_spec, make_run_spec, require_code_allowed
from toughen.studies.scales import FULL, Scale
from toughen.studies.spec import MOST_RUNS, EvaluationSpec, RowSpec, StudySpec, TableSpec
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.settings import flatten

_EVALUATION = "evaluation."
_SOURCE_SEED = 1000  # a run that shared a row's seed would share its start, or be that very run


@dataclass(frozen=True)
class Overrides:
    """What the caller asks for, over what the study says."""

    scale: Scale = FULL
    data: str | Mapping[str, str] | None = None  # for every row, or in place of each named set
    seeds: Sequence[int] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    allow_code: bool = False

    @cached_property
    def dotted(self) -> dict[str, Any]:
        """All of `settings`, by dotted name."""
        return {setting_key(key): value for key, value in flatten(self.settings).items()}

    @property
    def training(self) -> dict[str, Any]:
        """The settings for training, but for the data."""
        return {key: value for key, value in self.dotted.items() if key != "data" and not _is_evaluation(key)}

    @property
    def evaluation(self) -> dict[str, Any]:
        """The settings for testing, without their prefix."""
        return {key.removeprefix(_EVALUATION): value for key, value in self.dotted.items() if _is_evaluation(key)}

    def describe(self, built_in: bool) -> str:
        """Return the scale and the changed settings in words. It is empty for a user's study as it is written."""
        sentences = []
        if self.scale.summary:
            sentences.append(self.scale.summary)
        elif built_in:
            sentences.append("The paper's scale.")
        if self.dotted:
            sentences.append(f"Changed: {', '.join(f'{key}={value}' for key, value in self.dotted.items())}.")
        return " ".join(sentences)


def plan_study(study: StudySpec, overrides: Overrides) -> StudyPlan:
    """Return the study's plan. Whatever can be refused without the data is refused here, before anything trains."""
    tables = [_TablePlanner(table, overrides, study.built_in).plan(name) for name, table in study.tables.items()]
    for table in tables:
        _require_attacks_fit(table, overrides.allow_code)
    runs = [run for table in tables for run in table.runs]
    _require_settings_used(study, overrides, runs)
    _require_data_named_apart(overrides, runs)
    return StudyPlan(study.title, overrides.describe(study.built_in), tables)


@dataclass(frozen=True)
class _GridPoint:
    """A written row, with one value for each key of its grid."""

    row: RowSpec
    values: dict[str, Any]


@dataclass(frozen=True)
class _TablePlanner:
    table: TableSpec
    overrides: Overrides
    built_in: bool

    def plan(self, name: str) -> TablePlan:
        points = self._grid_points()
        self._require_rows_stay_apart(points)
        written_data = [self._written_data(point) for point in points]
        data_sets = list(dict.fromkeys(written_data))
        sources = self._data_sources(data_sets)

        distinct_rows: dict[object, RowPlan] = {}
        for point, data in zip(points, written_data, strict=True):
            if data in sources:
                row = self._row(point, sources[data])
                distinct_rows.setdefault((row.name, *row.runs), row)  # a grid's key may mean nothing to a method
        rows = list(distinct_rows.values())
        self._require_distinct_names(rows)
        if self.table.baseline is not None:
            assign_baselines(rows, self.table.baseline, self.table.title)

        notes = [self.table.note] if self.table.note else []
        notes += _data_notes(data_sets, sources)
        columns, column_notes = self._columns()
        source = self._source(rows)
        return TablePlan(name, self.table, columns, self._evaluation(), rows, source, notes + column_notes)

    @property
    def _seeds(self) -> Sequence[int | None]:
        """The seed of each run of a row. None leaves it to the settings."""
        if self.overrides.seeds:
            return self.overrides.seeds
        if self.table.seeds:
            return self.table.seeds[: self.overrides.scale.seeds]
        return [None]

    @property
    def _overridden(self) -> set[str]:
        return {*self.overrides.scale.settings, *self.overrides.training}

    def _grid_points(self) -> list[_GridPoint]:
        grids = []
        for row in self.table.rows:
            shared = {key: values for key, values in self.table.shared.grid.items() if key not in row.settings}
            grids.append(shared | row.grid)
        rows = sum(math.prod(map(len, grid.values())) for grid in grids)
        if rows * len(self._seeds) > MOST_RUNS:
            raise ToughenError(
                f"{self.table.title} is past the limit of {MOST_RUNS:,} runs; thin its grid or its seeds."
            )
        points = []
        for row, grid in zip(self.table.rows, grids, strict=True):
            for values in product(*grid.values()):
                points.append(_GridPoint(row, dict(zip(grid, values, strict=True))))
        return points

    def _require_rows_stay_apart(self, points: Sequence[_GridPoint]) -> None:
        trained = [point for point in points if not is_given(self._written_layers(point))]
        varied = {"method", *(key for point in trained for key in point.values)}
        clashes = sorted(self._overridden & set(map(setting_key, varied)))
        if clashes:
            raise ToughenError(
                f"{clashes[0]} is what sets the rows of {self.table.title} apart; "
                "change it in a study file instead."
            )

    def _recipe(self, point: _GridPoint) -> str | None:
        return point.values.get("recipe") or point.row.recipe or self.table.shared.recipe

    def _written_layers(self, point: _GridPoint) -> list[dict[str, Any]]:
        from_grid = {key: value for key, value in point.values.items() if key != "recipe"}
        return [self.table.shared.settings, point.row.settings, from_grid]

    def _written_data(self, point: _GridPoint) -> str | None:
        """Return the data that a row has before the caller's overrides."""
        try:
            if is_given(self._written_layers(point)):
                return self._given(point, {}).data
            return make_run_spec(self._recipe(point), self._written_layers(point), self.overrides.allow_code).data
        except ToughenError:
            return None  # it is refused later, if the overrides do not mend it

    def _data_sources(self, data_sets: Sequence[str | None]) -> dict[str | None, str | None]:
        """Return where each of the table's data sets is read from. One source for all keeps only one set."""
        data = self.overrides.data or self.overrides.dotted.get("data") or self.overrides.scale.data
        if not data:
            return {name: name for name in data_sets}
        if isinstance(data, Mapping):
            moved = {data_label(name): source for name, source in data.items()}
            return {name: moved.get(data_label(name), name) if name else None for name in data_sets}
        label = data_label(data).lower().replace("cifar-", "cifar")
        namesakes = [name for name in data_sets if name and label.startswith(data_label(name).lower())]
        kept = max(namesakes, key=len) if namesakes else data_sets[0]
        return {kept: data}

    def _given(self, point: _GridPoint, overrides: Mapping[str, Any]) -> RunSpec:
        own_values = {key: value for key, value in point.values.items() if key in point.row.grid}
        of_model = {key: value for key, value in point.values.items() if key in ("model", "weights")}
        shared = self.table.shared.settings | point.values
        own = point.row.settings | own_values | of_model
        return make_given_spec(shared, own, overrides, self.overrides.allow_code)

    def _run(self, point: _GridPoint, data: str | None, seed: int | None) -> RunSpec:
        if is_given(self._written_layers(point)):
            return self._given(point, {"data": data} | self.overrides.training)
        if "seed" in point.row.settings or "seed" in point.values:
            seed = None
        layers = self._written_layers(point)
        layers += [{"data": data, "seed": seed}, self.overrides.scale.settings, self.overrides.training]
        return make_run_spec(self._recipe(point), layers, self.overrides.allow_code)

    def _row(self, point: _GridPoint, data: str | None) -> RowPlan:
        runs = list(dict.fromkeys(self._run(point, data, seed) for seed in self._seeds))
        self._require_row_settings_used(point.row, runs[0])
        values = {key: value for key, value in point.values.items() if runs[0].uses(key)}
        published = self._published(_GridPoint(point.row, values), runs[0])
        naming_keys = ("model",) if runs[0].is_given else ("recipe", "method")
        varied = [str(values.pop(key)) for key in naming_keys if key in values]
        return RowPlan(self._series_name(point.row, varied, runs[0]), values, runs, published)

    def _require_row_settings_used(self, row: RowSpec, run: RunSpec) -> None:
        if "method" in row.grid or "method" in self.table.shared.grid:
            return
        for key in [*row.settings, *row.grid]:
            if not run.uses(key):
                raise ToughenError(f"{key} has no effect in a row whose method lacks that part; drop it.")

    def _series_name(self, row: RowSpec, varied: Sequence[str], run: RunSpec) -> str:
        """Return a row's name, with the recipe and the method that its grid has `varied`."""
        if row.name:
            return ", ".join([row.name, *varied])
        if run.is_given:
            return ", ".join(model_label(name) for name in (run.config.model, run.config.weights) if name)
        words = [str(word) for word in (row.recipe, row.settings.get("method"), *varied) if word]
        if not words:
            words = [str(run.own_method or run.request.chosen.get("method", "default"))]
        for key, value in row.settings.items():
            if key != "method" and setting_key(key) not in self._overridden:
                words.append(f"{key}={value}")
        return ", ".join(words)

    def _published(self, point: _GridPoint, run: RunSpec) -> dict[str, float]:
        """Return the figures that the study states, over those of a built-in recipe that it leaves unchanged."""
        recipe = str(self._recipe(point)).lower()
        row_changes_recipe = bool(point.row.settings or point.values.keys() - {"recipe"})
        table_changes_recipe = bool(self.table.shared.settings.keys() - {"data"})
        is_tested_otherwise = self.table.evaluation.eps not in (None, run.config.eps)
        is_papers_experiment = self.built_in or not (table_changes_recipe or is_tested_otherwise)
        figures = {}
        if not run.is_given and recipe in recipe_names() and is_papers_experiment and not row_changes_recipe:
            figures = published_figures(recipe)
        return figures | self.table.shared.published | point.row.published

    def _require_distinct_names(self, rows: Sequence[RowPlan]) -> None:
        for (name, _), count in Counter((row.name, row.data) for row in rows).items():
            if count > 1:
                raise ToughenError(
                    f"Two rows of {self.table.title} are called {name}; give each a name of its own."
                )

    def _columns(self) -> tuple[list[Column], list[str]]:
        """Return the columns with the scale's stand-ins for slow attacks, and a note on each of those."""
        columns = []
        notes = []
        for column in self.table.columns:
            shown = self.overrides.scale.attacks(column.show)
            if shown == column.show:
                columns.append(column)
                continue
            stand_in = {"show": shown, "title": f"{column.heading} (stand-in)", "published": column.published_as}
            columns.append(column.model_copy(update=stand_in))
            notes.append(f"At this scale, {shown} stands in for {column.show}.")
        return columns, notes

    def _evaluation(self) -> EvaluationSpec:
        scale = self.overrides.scale
        evaluation = self.table.evaluation.model_dump(exclude_none=True)
        has_autoattack = any(column.show == "autoattack" for column in self.table.columns)
        if has_autoattack and "attacks" not in self.table.evaluation.model_fields_set:
            evaluation["attacks"] = "autoattack"
        evaluation["attacks"] = scale.attacks(evaluation["attacks"])
        if scale.test_images:
            evaluation["limit"] = min(scale.test_images, evaluation.get("limit", scale.test_images))
        return EvaluationSpec.parse(evaluation | self.overrides.evaluation, _EVALUATION)

    def _source(self, rows: Sequence[RowPlan]) -> RunSpec | None:
        if self.table.source is None:
            return None
        source = self._run(_GridPoint(self.table.source, {}), rows[0].data, _SOURCE_SEED)
        if source.is_given:
            raise ToughenError(f"The source of {self.table.title} must be a row that is trained; drop epochs = 0.")
        if any(source in row.runs for row in rows):
            raise ToughenError(
                f"The source of {self.table.title} is one of its own runs; give the source another seed."
            )
        return source


def _is_evaluation(setting: str) -> bool:
    return setting.startswith(_EVALUATION)


def _data_notes(data_sets: Sequence[str | None], sources: Mapping[str | None, str | None]) -> list[str]:
    notes = []
    left_out = [data_label(data) for data in data_sets if data and data not in sources]
    if left_out:
        notes.append(f"The rows for {' and '.join(left_out)} are left out; --data NAME=SOURCE keeps them.")
    for data, source in sources.items():
        if data and source and data_label(data) != data_label(source):
            notes.append(f"{data_label(source)} stands in for {data_label(data)}.")
    return notes


def _require_attacks_fit(table: TablePlan, allow_code: bool) -> None:
    """Refuse an attack that may not be run, or is not defined for its threat, which may follow from the row."""
    trained_threats = [run.config.threat for run in table.runs if not run.is_given or "eps" in run.request.chosen]
    for measurement in [*table.measurements(), table.headline]:
        choice = measurement.threat
        choice.require_one_norm(trained_threats, f"The rows of {table.spec.title}")
        require_code_allowed(measurement.attacks.split(","), allow_code)
        for attack, trained in product(measurement.load_attacks(), trained_threats):
            # No default radius is needed, as a study never names a norm without one.
            attack.require_fit(choice.resolve(trained, default_radius=lambda _: 0.0))


def _require_settings_used(study: StudySpec, overrides: Overrides, runs: Sequence[RunSpec]) -> None:
    settings = list(overrides.training)
    for table in study.tables.values():
        settings += [*table.shared.settings, *table.shared.grid]
    for key in settings:
        if not any(run.uses(key) for run in runs):
            raise ToughenError(f"{key} has no effect, as no method of the study has that part; drop it.")


def _require_data_named_apart(overrides: Overrides, runs: Sequence[RunSpec]) -> None:
    """Refuse two sets with one label, which is all that a run's name holds, and a NAME=SOURCE that fits none."""
    sources: dict[str, str] = {}
    for run in runs:
        label = data_label(run.data)
        if sources.setdefault(label, run.data) != run.data:
            raise ToughenError(f"Two of the study's data sets are called {label}; rename one.")
    if isinstance(overrides.data, Mapping):
        for name, source in overrides.data.items():
            if data_label(source) not in sources:
                raise unknown("data set of this study", name, sources)
