"""Fill a planned table with what its runs have kept."""

from collections import defaultdict
from typing import Any

from toughen.evaluation import Result
from toughen.reports import HELD_OUT_BY_PEER, Measured, MeasuredModel, MeasuredRun, data_label
from toughen.studies.columns import Column
from toughen.studies.plan import RowPlan, TablePlan
from toughen.studies.results import StoredResults
from toughen.studies.run_spec import RunSpec
from toughen.studies.workers import workers_on_device
from toughen.tables import Heading, Row, Table, Value

_MOST_NAMED_ROWS = 6
_ROWS = "{rows}"  # stands in a note for the rows that it is about


def tabulate(plan: TablePlan, results: StoredResults, scale: str) -> Table:
    """Return the table as far as its runs have got. `scale` says in words how large the experiment is."""
    headings = []
    for column in plan.columns:
        headings.append(Heading(column.heading, column.metric.decimals, column.is_accuracy, not column.is_accuracy))
    builder = _TableBuilder(plan, results)
    rows = [builder.row(row) for row in plan.rows]
    return Table(plan.spec.title, scale, headings, rows, plan.notes + builder.notes())


class _TableBuilder:
    def __init__(self, plan: TablePlan, results: StoredResults) -> None:
        self._plan = plan
        self._results = results
        self._has_time_budget = any(run.config.minutes for run in plan.runs)
        self._has_several_data_sets = len({row.data for row in plan.rows}) > 1

    def row(self, row: RowPlan) -> Row:
        values = [self._value(row, column) for column in self._plan.columns]
        point = {key: str(value) for key, value in row.point.items()}
        return Row(row.name, values, len(row.runs), self._conditions(row), row.series, point)

    def notes(self) -> list[str]:
        """Return each warning, failure and machine once, with the rows that it is about."""
        names_by_note: dict[str, list[str]] = defaultdict(list)
        names_by_gap: dict[str, list[str]] = defaultdict(list)
        for row in self._plan.rows:
            name = f"{row.name} on {data_label(row.data)}" if self._has_several_data_sets else row.name
            for run in row.runs:
                for note in self._warnings(run) + self._machine_notes(run):
                    names_by_note[note].append(name)
                gap = self._gap(run)
                if gap is not None:
                    names_by_gap[gap].append(name if run.is_given else f"{name} (seed {run.config.seed})")

        notes = []
        for note, names in names_by_note.items():
            is_about_all = len(set(names)) == len(self._plan.rows) > 1
            notes.append(note.replace(_ROWS, "all rows" if is_about_all else _listed(names), 1))
        return notes + [gap.replace(_ROWS, _listed(names), 1) for gap, names in names_by_gap.items()]

    def _finished(self, run: RunSpec) -> Measured | None:
        return self._results.finished(run, self._plan.protocol)

    def _result(self, run: RunSpec, column: Column) -> Any:
        """Return what a column's figure is read from, or None if that is not there yet."""
        measurement = self._plan.measurement(column)
        if measurement is None:
            return None if run.is_given else self._finished(run)
        return self._results.kept(run, self._plan.protocol, measurement)

    def _value(self, row: RowPlan, column: Column) -> Value:
        results = [self._result(run, column) for run in row.runs]
        samples = tuple(column.metric.read(result) for result in results if result is not None)
        return Value(samples, row.published.get(column.published_as or ""))

    def _conditions(self, row: RowPlan) -> dict[str, str]:
        conditions = {"Data": data_label(row.data)}
        finished = [stored for stored in map(self._finished, row.runs) if stored is not None]
        if (
            self._has_time_budget and finished and not row.runs[0].is_given
        ):  # the clock may choose otherwise for each row and seed
            conditions["Trained"] = " or ".join(dict.fromkeys(map(_model_and_method, finished)))
        for stored in finished:
            results = [stored.kept(measurement) for measurement in self._plan.measurements()]
            image_counts = [result.n for result in results if result is not None]
            if not image_counts:
                continue
            if "image_size" in stored.config or any(map(_is_resized, results)):
                conditions["Data"] = f"{data_label(row.data)} at {stored.image_size}"
            conditions["Test images"] = f"{max(image_counts):,}"
            if any(column.uses_tables_threat for column in self._plan.columns):
                conditions["Threat"] = str(stored.threat(self._plan.headline))
        return conditions

    def _warnings(self, run: RunSpec) -> list[str]:
        """Return a note for each warning. One that holds for only some accuracies names their columns."""
        stored = self._finished(run)
        if stored is None:
            return []
        accuracies = 0
        headings_by_warning: dict[str, list[str]] = {warning: [] for warning in stored.warnings}
        for column in self._plan.columns:
            result = self._result(run, column)
            if isinstance(result, Result):
                accuracies += 1
                for warning in result.warnings:
                    headings_by_warning.setdefault(warning, []).append(column.heading)
        notes = [f"Warning for {_ROWS}: {caveat}" for caveat in stored.caveats]
        if isinstance(stored, MeasuredModel) and stored.held_out:
            notes.append(f"Warning for {_ROWS}: {HELD_OUT_BY_PEER}")
        for message, headings in headings_by_warning.items():
            where = f", under {' and '.join(headings)}" if 0 < len(headings) < accuracies else ""
            notes.append(f"Warning for {_ROWS}{where}: {message}")
        return notes

    def _machine_notes(self, run: RunSpec) -> list[str]:
        stored = self._finished(run)
        shows_seconds = any("seconds" in column.show for column in self._plan.columns)
        if not shows_seconds or not isinstance(stored, MeasuredRun) or not stored.metadata.machine:
            return []
        # Mended here, as a run that resumes compares the stored text with its own.
        machine = stored.metadata.machine.replace(", 1 cores", ", 1 core")
        workers = workers_on_device(stored.path)
        if workers > 1:
            machine += f", shared by {workers} workers"
        return [f"The seconds of {_ROWS} are from {machine}."]

    def _gap(self, run: RunSpec) -> str | None:
        """Return why a run's figures are missing, if they are."""
        if run.name in self._results.failures:
            return f"Failed: {_ROWS}. {self._results.failures[run.name]}"
        if self._finished(run) is None:
            return f"Not finished: {_ROWS}."
        return None


def _is_resized(result: object) -> bool:
    return isinstance(result, Result) and result.preprocessing is not None and result.preprocessing.resized


def _model_and_method(run: Measured) -> str:
    parts = [part for part in run.config["method"].split("+") if part != "ce"]  # the default goes without saying
    return f"{run.config['model']}, {'+'.join(parts)}"


def _listed(names: list[str]) -> str:
    names = list(dict.fromkeys(names))
    text = "; ".join(names[:_MOST_NAMED_ROWS])
    if len(names) > _MOST_NAMED_ROWS:
        text += f" and {len(names) - _MOST_NAMED_ROWS} more"
    return text
