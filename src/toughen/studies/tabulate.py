"""Fill a planned table with what its runs have kept."""

from collections import defaultdict

from toughen.evaluation import Result, has_learned
from toughen.reports import HELD_OUT_BY_PEER, Measured, MeasuredModel, MeasuredRun, data_label
from toughen.studies.cells import Cells, NotComparable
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
    headings = [_heading(column, has_baseline=plan.spec.baseline is not None) for column in plan.columns]
    builder = _TableBuilder(plan, results)
    rows = [builder.row(row) for row in plan.rows]
    return Table(plan.spec.title, scale, headings, rows, plan.notes + builder.notes(), plan.name)


def _heading(column: Column, has_baseline: bool) -> Heading:
    is_percent = column.is_accuracy and not column.is_gap
    return Heading(
        column.heading,
        column.metric.decimals,
        percent=is_percent,
        cost=not is_percent,
        ranked=column.metric.ranked,
        follows_threat=column.uses_tables_threat,
        compared=has_baseline and column.is_accuracy,
    )


class _TableBuilder:
    def __init__(self, plan: TablePlan, results: StoredResults) -> None:
        self._plan = plan
        self._results = results
        self._cells = Cells(plan, results)
        self._uncompared: dict[str, list[str]] = defaultdict(list)  # the rows' names, by the reason
        trained = [run for run in plan.runs if not run.is_given]
        self._is_planned = any(run.config.minutes or run.request.leaves_method_open for run in trained)
        self._has_several_data_sets = len({row.data for row in plan.rows}) > 1

    def row(self, row: RowPlan) -> Row:
        values = [self._value(row, column) for column in self._plan.columns]
        point = {key: str(value) for key, value in row.point.items()}
        scores = [score for run in row.runs for column in self._plan.columns for score in self._scores(run, column)]
        return Row(
            row.name,
            values,
            len(row.runs),
            self._conditions(row),
            row.series,
            point,
            has_learned=all(has_learned(score.warnings) for score in scores),
            is_baseline=row.baseline is row,
        )

    def notes(self) -> list[str]:
        """Return each warning, failure and machine once, with the rows that it is about."""
        names_by_note: dict[str, list[str]] = defaultdict(list)
        names_by_lack: dict[str, list[str]] = defaultdict(list)
        for row in self._plan.rows:
            name = self._name(row)
            for run in row.runs:
                for note in self._warnings(run) + self._machine_notes(run) + self._checkpoint_notes(run):
                    names_by_note[note].append(name)
                lack = self._why_missing(run)
                if lack is not None:
                    names_by_lack[lack].append(name if run.is_given else f"{name} (seed {run.config.seed})")

        notes = []
        for note, names in names_by_note.items():
            is_about_all = len(set(names)) == len(self._plan.rows) > 1
            notes.append(note.replace(_ROWS, "all rows" if is_about_all else _listed(names), 1))
        for reason, names in self._uncompared.items():
            notes.append(f"Some figures of {_listed(names)} are not compared with the baseline, as {reason}.")
        return notes + [lack.replace(_ROWS, _listed(names), 1) for lack, names in names_by_lack.items()]

    def _name(self, row: RowPlan) -> str:
        return f"{row.name} on {data_label(row.data)}" if self._has_several_data_sets else row.name

    def _finished(self, run: RunSpec) -> Measured | None:
        return self._results.finished(run, self._plan.protocol)

    def _checkpoints(self, run: RunSpec) -> list[Measured]:
        """Return the stored run once for each checkpoint that a column is measured on."""
        protocols = dict.fromkeys(protocol for protocol, _ in self._plan.all_tests())
        checkpoints = [self._results.finished(run, protocol) for protocol in protocols]
        return [stored for stored in checkpoints if stored is not None]

    def _scores(self, run: RunSpec, column: Column) -> list[Result]:
        return [result for result in self._cells.results(run, column) if isinstance(result, Result)]

    def _value(self, row: RowPlan, column: Column) -> Value:
        figures = [self._cells.figure(run, column) for run in row.runs]
        samples = tuple(figure for figure in figures if figure is not None)
        difference = None
        if column.is_accuracy and row.baseline is not None and row.baseline is not row:
            try:
                difference = self._cells.difference(row, row.baseline, column)
            except NotComparable as reason:
                self._uncompared[str(reason)].append(self._name(row))
        return Value(samples, row.published.get(column.published_as or ""), difference)

    def _conditions(self, row: RowPlan) -> dict[str, str]:
        conditions = {"Data": data_label(row.data)}
        finished = [stored for stored in map(self._finished, row.runs) if stored is not None]
        if self._is_planned and finished and not row.runs[0].is_given:  # the choice may differ by row and by seed
            conditions["Trained"] = " or ".join(dict.fromkeys(map(_model_and_method, finished)))
        tests = self._plan.all_tests()
        for stored in (checkpoint for run in row.runs for checkpoint in self._checkpoints(run)):
            results = [stored.kept(measurement) for protocol, measurement in tests if protocol == stored.protocol]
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
            scores = self._scores(run, column)
            if scores:
                accuracies += 1
            for warning in dict.fromkeys(warning for score in scores for warning in score.warnings):
                headings_by_warning.setdefault(warning, []).append(column.heading)
        caveats = dict.fromkeys(caveat for checkpoint in self._checkpoints(run) for caveat in checkpoint.caveats)
        notes = [f"Warning for {_ROWS}: {caveat}" for caveat in caveats]
        if isinstance(stored, MeasuredModel) and stored.held_out:
            notes.append(f"Warning for {_ROWS}: {HELD_OUT_BY_PEER}")
        for message, headings in headings_by_warning.items():
            where = f", under {_listed(headings)}" if 0 < len(headings) < accuracies else ""
            notes.append(f"Warning for {_ROWS}{where}: {message}")
        return notes

    def _checkpoint_notes(self, run: RunSpec) -> list[str]:
        shows_best = any(column.checkpoint in ("best", "gap") for column in self._plan.columns)
        if not shows_best or self._finished(run) is None or self._cells.chose_an_epoch(run):
            return []
        note = f"No validation chose an epoch of {_ROWS}, so best and last are one model and have no gap"
        return [f"{note}." if run.is_given else f"{note}; set validation = 0.05."]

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

    def _why_missing(self, run: RunSpec) -> str | None:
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
