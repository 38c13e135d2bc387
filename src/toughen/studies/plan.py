"""A study with every choice made: its tables, their rows, and the runs behind them."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from toughen.reports import SCORE, Measurement, TestProtocol
from toughen.studies.columns import Column
from toughen.studies.run_spec import RunSpec
from toughen.studies.spec import EvaluationSpec, TableSpec
from toughen.utils.settings import format_number


@dataclass
class RowPlan:
    """A row of a table, with a run for each seed."""

    series: str  # the row as it was written
    point: dict[str, Any]  # its place in the grid
    runs: list[RunSpec]
    published: dict[str, float]
    baseline: RowPlan | None = field(default=None, repr=False, compare=False)  # it may be this very row

    @property
    def name(self) -> str:
        """The text of the row's first cell."""
        words = [self.series]
        for key, value in self.point.items():
            words.append(f"{key}={format_number(value) if type(value) is float else value}")
        return ", ".join(words)

    @property
    def data(self) -> str:
        """The data that its runs train on."""
        return self.runs[0].data


@dataclass
class TablePlan:
    """A table with every choice made."""

    name: str
    spec: TableSpec
    columns: list[Column]
    evaluation: EvaluationSpec
    rows: list[RowPlan]
    source: RunSpec | None  # on which transfer attacks are crafted
    notes: list[str]

    @property
    def protocol(self) -> TestProtocol:
        """What its measurements share, unless a column names another checkpoint."""
        return TestProtocol(None, self.evaluation.limit, self.evaluation.seed, self.evaluation.checkpoint)

    @property
    def runs(self) -> list[RunSpec]:
        """The runs of all rows."""
        return [run for row in self.rows for run in row.runs]

    @property
    def headline(self) -> Measurement:
        """The measurement that the report's finding rests on."""
        return Measurement(SCORE, self.evaluation.attacks, self.evaluation.threat)

    def measurement(self, column: Column) -> Measurement | None:
        """Return what a column needs measured, or None if it is read from the run's log."""
        return column.measurement(self.evaluation.threat, self.source.name if self.source else None)

    def tests(self, column: Column) -> list[tuple[TestProtocol, Measurement]]:
        """Return a column's measurement with each checkpoint that it is made on, the best one first."""
        measurement = self.measurement(column)
        if measurement is None:
            return []
        checkpoints = ["best", "last"] if column.is_gap else [column.checkpoint or self.evaluation.checkpoint]
        return [(replace(self.protocol, checkpoint=checkpoint), measurement) for checkpoint in checkpoints]

    def all_tests(self) -> list[tuple[TestProtocol, Measurement]]:
        """Return those of all columns."""
        return [test for column in self.columns for test in self.tests(column)]

    def measurements(self) -> list[Measurement]:
        """Return what all columns need measured."""
        return [measurement for measurement in map(self.measurement, self.columns) if measurement is not None]


@dataclass
class StudyPlan:
    """A study with every choice made."""

    title: str
    scale: str  # in words
    tables: list[TablePlan]

    @property
    def sources(self) -> list[RunSpec]:
        """The runs that transfer attacks are crafted on."""
        return [table.source for table in self.tables if table.source is not None]

    @property
    def runs(self) -> list[RunSpec]:
        """Every run, once."""
        return list(dict.fromkeys([*self.sources, *(run for table in self.tables for run in table.runs)]))

    def replace_runs(self, replacements: Mapping[RunSpec, RunSpec]) -> None:
        """Put another run in the place of each one."""
        for table in self.tables:
            if table.source is not None:
                table.source = replacements[table.source]
            for row in table.rows:
                row.runs = [replacements[run] for run in row.runs]

    def pair_given_models(self) -> None:
        """Give each model that is not trained the study's first run on the same data as its peer."""
        peers: dict[str, str] = {}
        for run in (run for table in self.tables for run in table.runs if not run.is_given):
            peers.setdefault(run.data, run.name)
        self.replace_runs(
            {run: replace(run, peer=peers.get(run.data)) if run.is_given else run for run in self.runs}
        )
