"""A study's tables, from what its runs have kept. No weights and no data are needed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from toughen.analysis import Record, Score
from toughen.data import source_name
from toughen.errors import ToughenError
from toughen.reports.measuring import Measured, Protocol, Question, data_label, read_kept
from toughen.reports.tables import Heading, Row, Table, Value
from toughen.runs import RunFolder
from toughen.studies.cells import Cell, measured
from toughen.studies.columns import Column
from toughen.studies.plan import Line, TablePlan
from toughen.studies.workers import SHARING, Job

_NAMED_ROWS = 6
Asked = tuple[Protocol, Question]


def _machine(run: Measured) -> str:
    sharers = read_kept(run.path / SHARING).get("runs_at_once")
    return run.facts.machine + f", shared by {sharers} workers" * bool(sharers)


@dataclass
class Results:
    out: Path
    failures: dict[str, str] = field(default_factory=dict)  # by the run's name
    checked: set[str] = field(default_factory=set)  # runs whose data training has just found to be the same
    _finished: dict[tuple[Cell, Protocol], Measured] = field(default_factory=dict)

    def run(self, cell: Cell, protocol: Protocol) -> Measured | None:
        """Once it has finished training."""
        if (cell, protocol) not in self._finished and RunFolder(cell.run(self.out)).is_run():
            run = measured(cell.run(self.out), cell.settings, protocol)
            try:
                if run.facts.finished and run.config and run.history:
                    self._finished[cell, protocol] = run
            except ToughenError as error:
                self.failures[cell.name] = str(error)
        known = self._finished.get((cell, protocol))
        # A failure of a run whose data is elsewhere may be that the data is another.
        return None if known and cell.name in self.failures and self._moved(cell, known) else known

    def answer(self, cell: Cell, protocol: Protocol, question: Question) -> Record | None:
        return run.kept(question) if (run := self.run(cell, protocol)) else None

    def jobs(self, wanted: Mapping[Cell, Iterable[Asked]]) -> list[Job]:
        """For the cells that lack something and have not failed. Training checks data that has moved."""
        jobs = []
        for cell, asked in wanted.items():
            run = self.run(cell, Protocol())
            missing = [it for it in dict.fromkeys(asked) if not self.answer(cell, *it)]
            trains = run is None or self._moved(cell, run)
            if (trains or missing) and cell.name not in self.failures:
                jobs.append(Job(cell.run(self.out), cell.settings, trains, missing))
        return jobs

    def table(self, plan: TablePlan, scale: str) -> Table:
        headings = [
            Heading(it.heading, it.measure.decimals, it.measure.kind == "score", cost=it.measure.kind != "score")
            for it in plan.columns
        ]
        rows = [
            Row(
                line.name,
                [self._value(plan, line, column) for column in plan.columns],
                len(line.cells),
                self._about(plan, line),
                line.series,
                {key: str(value) for key, value in line.point.items()},
            )
            for line in plan.lines
        ]
        return Table(plan.spec.title, scale, headings, rows, plan.notes + self._notes(plan))

    def _moved(self, cell: Cell, run: Measured) -> bool:
        return (
            run.has_weights and cell.name not in self.checked and run.config.get("data") != source_name(cell.data)
        )

    def _value(self, plan: TablePlan, line: Line, column: Column) -> Value:
        question = plan.question(column)
        found = (
            self.answer(cell, plan.protocol, question) if question else self.run(cell, plan.protocol)
            for cell in line.cells
        )
        samples = tuple(column.measure.read(it) for it in found if it)
        return Value(samples, line.published.get(column.published_as or ""))

    def _records(self, plan: TablePlan, cell: Cell) -> list[Record]:
        questions = filter(None, map(plan.question, plan.columns))
        return [record for question in questions if (record := self.answer(cell, plan.protocol, question))]

    def _about(self, plan: TablePlan, line: Line) -> dict[str, str]:
        about = {"Data": data_label(line.cells[0].data)}
        for cell in line.cells:
            if (run := self.run(cell, plan.protocol)) and (records := self._records(plan, cell)):
                if "image_size" in run.config:
                    about["Data"] = f"{data_label(cell.data)} at {'x'.join(map(str, run.facts.shape[1:]))}"
                about["Test images"] = f"{max(record.n for record in records):,}"
                if any(it.eps is None and it.measure.kind and it.show != "clean" for it in plan.columns):
                    about["Threat"] = str(run.threat(plan.headline))
        return about

    def _notes(self, plan: TablePlan) -> list[str]:
        rows: dict[str, list[str]] = defaultdict(list)  # that each note is about
        timed = any("seconds" in column.show for column in plan.columns)
        for line in plan.lines:
            name = line.name + f" on {data_label(line.cells[0].data)}" * (len(set(map(self._data, plan.lines))) > 1)
            for cell in line.cells:
                run = self.run(cell, plan.protocol)
                scores = [record for record in self._records(plan, cell) if isinstance(record, Score)]
                warnings = [warning for score in scores for warning in score.warnings]
                warnings += [epoch["warning"] for epoch in (run.history if run else ()) if "warning" in epoch]
                for warning in dict.fromkeys(warnings):
                    rows[f"Warning for {{rows}}: {warning}"].append(name)
                if cell.name in self.failures or not run:
                    reason = self.failures.get(cell.name)
                    note = f"Failed: {{rows}}. {reason}" if reason else "Not finished: {rows}."
                    rows[note].append(f"{name} (seed {cell.config.seed})")
                elif timed and run.facts.machine:
                    rows[f"The seconds of {{rows}} are from {_machine(run)}."].append(name)
        return [note.replace("{rows}", self._listed(names, len(plan.lines)), 1) for note, names in rows.items()]

    @staticmethod
    def _data(line: Line) -> str:
        return line.cells[0].data

    @staticmethod
    def _listed(names: list[str], rows: int) -> str:
        names = list(dict.fromkeys(names))
        if len(names) == rows > 1 and "(seed" not in names[0]:
            return "all rows"
        return "; ".join(names[:_NAMED_ROWS]) + f" and {len(names) - _NAMED_ROWS} more" * (len(names) > _NAMED_ROWS)
