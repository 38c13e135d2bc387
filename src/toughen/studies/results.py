"""A study's tables, from what its runs have kept. No weights and no data are needed."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from toughen import api
from toughen.analysis import Record, Score
from toughen.reports.measuring import Measured, Protocol, Question, data_label, read_kept
from toughen.runs import RunFolder
from toughen.studies.columns import Column
from toughen.studies.plan import Line, TablePlan
from toughen.studies.run_spec import Cell, measured
from toughen.studies.workers import SHARING, Job
from toughen.tables import Heading, Row, Table, Value
from toughen.utils.errors import ToughenError

_NAMED_ROWS = 6
Asked = tuple[Protocol, Question]


def _machine(run: Measured) -> str:
    sharers = read_kept(run.path / SHARING).get("runs_at_once")
    return run.facts.machine + f", shared by {sharers} workers" * bool(sharers)


@dataclass
class Results:
    out: Path
    failures: dict[str, str] = field(default_factory=dict)  # by the run's name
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
        return self._finished.get((cell, protocol))

    def answer(self, cell: Cell, protocol: Protocol, question: Question) -> Record | None:
        return run.kept(question) if (run := self.run(cell, protocol)) else None

    def jobs(self, wanted: Mapping[Cell, Iterable[Asked]]) -> list[Job]:
        """For the cells that lack something and have not failed."""
        jobs = []
        for cell, asked in wanted.items():
            trains = self.run(cell, Protocol()) is None
            missing = [it for it in dict.fromkeys(asked) if not self.answer(cell, *it)]
            if (trains or missing) and cell.name not in self.failures:
                jobs.append(Job(cell.run(self.out), cell.settings, trains, missing))
        return jobs

    def require_same_images(self, wanted: Mapping[Cell, Iterable[Asked]], device: str) -> None:
        """A run's name holds only its data's name. One finished run vouches for all that had the same images."""
        witnesses: dict[tuple[str, str], tuple[Cell, list[Asked]]] = {}
        for cell, asked in wanted.items():
            if (run := self.run(cell, Protocol())) and run.has_weights:
                answered = [it for it in asked if self.answer(cell, *it)]
                witnesses.setdefault((cell.data, run.facts.data_fingerprint), (cell, answered[:1]))
        for cell, answered in witnesses.values():
            api.train(settings=cell.settings, out=cell.run(self.out), device=device, progress=False)
            for protocol, question in answered:
                again = measured(cell.run(self.out), cell.settings, protocol, device)
                if again.analysis and not again.kept(question):
                    raise ToughenError(
                        f"The test images of {cell.data} differ from those that {self.out} was scored on; "
                        "choose a new folder for --out."
                    )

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
        if plan.has_budgets:  # the clock may choose otherwise for each row and seed
            runs = [run.config for cell in line.cells if (run := self.run(cell, plan.protocol))]
            if chosen := dict.fromkeys(f"{it['model']}, {it['method'].replace('+ce', '')}" for it in runs):
                about["Trained"] = " or ".join(chosen)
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
