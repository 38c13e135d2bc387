"""Carry a study out: train and measure its runs, and write its tables after each one."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path

import torch

from toughen.reports import MeasuredRun, data_label, in_words
from toughen.studies.estimate import estimate_seconds
from toughen.studies.figures import StudyReport, likely_tests
from toughen.studies.folder import StudyFolder
from toughen.studies.plan import StudyPlan
from toughen.studies.results import StoredResults
from toughen.studies.run_spec import RunSpec
from toughen.studies.tabulate import tabulate
from toughen.studies.workers import Task, Tests, Workers, open_run, train_run
from toughen.tables import Table, as_csv, as_latex, as_markdown
from toughen.utils.atomic_io import write_text
from toughen.utils.errors import ToughenError, brief
from toughen.utils.progress import say

_TABLE_WRITERS = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}


@dataclass
class StudyResult:
    """What a study has made.

    Attributes:
        tables: Each table, by the stem of its files.
        files: The tables, figures and report that were written.
        failures: Why each failed run did, by the run's name.
    """

    tables: dict[str, Table] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)


class StudyRunner:
    """Carries out a plan in a folder.

    Args:
        plan: Its runs are renamed to those that the folder already holds.
        out: The study's folder.
        devices: A worker for each entry.
        report: Whether the figures and the report follow the tables.
        progress: Whether to print.
    """

    def __init__(
        self,
        plan: StudyPlan,
        out: str | PathLike[str],
        devices: Sequence[torch.device],
        report: bool,
        progress: bool,
    ) -> None:
        self._folder = StudyFolder(out)
        plan.replace_runs(self._folder.locate(plan.runs))
        plan.pair_given_models()
        self._plan = plan
        self._devices = devices
        self._report = report
        self._progress = progress
        self._results = StoredResults(self._folder)
        self._tables: dict[str, Table] = {}

    def dry_run(self, estimate: bool) -> StudyResult:
        """Say how many runs are left and, with `estimate`, how long they will take. Nothing is written."""
        pending = self._announce()
        if estimate:
            self._say_estimate(pending)
        return StudyResult(failures=self._results.failures)

    def rebuild(self) -> StudyResult:
        """Write the files again from what the runs have kept."""
        self._results = StoredResults(self._folder, display_only=True)
        self._announce()
        with self._folder.claimed():
            return self._write_all()

    def run(self, estimate: bool) -> StudyResult:
        """Train and measure whatever is missing, and write the files. With `estimate`, first say how long."""
        pending = self._announce()
        with self._folder.claimed(), Workers(self._devices, self._progress) as workers:
            self._folder.record_code(self._plan.runs)
            self._require_same_inputs()
            if estimate and pending and self._progress:
                self._say_estimate(pending)
            self._write_tables()
            self._perform(workers, self._results.tasks({source: [] for source in self._plan.sources}))
            tests = self._table_tests()
            self._perform(workers, self._results.tasks({run: tests[run] for run in tests if not run.is_given}))
            self._results.forget_given_models()
            self._perform(workers, self._results.tasks({run: tests[run] for run in tests if run.is_given}))
            if self._report:
                tasks = self._results.tasks(StudyReport(self._plan, self._results).tests())
                if tasks:
                    say("The tables are written. Measuring for the figures and the report ...", self._progress)
                self._perform(workers, tasks)
            return self._write_all()

    def _table_tests(self) -> dict[RunSpec, Tests]:
        """Return what the tables need. First seeds come first, so that a study cut short still has whole tables."""
        rows = [(table, row) for table in self._plan.tables for row in table.rows]
        tests: dict[RunSpec, Tests] = defaultdict(list)
        for position in range(max(len(row.runs) for _, row in rows)):
            for table, row in rows:
                if position < len(row.runs):
                    tests[row.runs[position]] += table.all_tests()
        return dict(tests)

    def _announce(self) -> list[Task]:
        """Say what the study is and how far it has got, and return all that is likely left to do."""
        for_tables = self._table_tests()
        for_report = likely_tests(self._plan) if self._report else {}
        runs = self._plan.runs
        pending = self._results.tasks({run: for_tables.get(run, []) + for_report.get(run, []) for run in runs})
        say(f"{self._plan.title}\n{self._plan.scale}".strip(), self._progress)
        for name, reasons in self._folder.outdated.items():
            why = " and ".join(reasons)
            say(f"{name} starts afresh: an earlier run has its settings, but {why}. It is kept.", self._progress)
        untrained = sum(task.needs_training for task in pending)
        counted = "1 run" if len(runs) == 1 else f"{len(runs)} runs"
        say(f"{counted}, of which {untrained} {'is' if untrained == 1 else 'are'} still to train.", self._progress)
        return pending

    def _say_estimate(self, tasks: Sequence[Task]) -> None:
        try:
            seconds = estimate_seconds(tasks, self._devices)
        except Exception as error:  # the runs that it concerns will fail for themselves
            say(f"The time cannot be estimated ({brief(error)}).")
        else:
            say(f"Roughly {in_words(seconds)}, judged from the time of a few passes.")

    def _require_same_inputs(self) -> None:
        """Refuse other images or starting weights than the folder's runs had. Their names cannot tell."""
        checked = set()
        for run, tests in self._table_tests().items():
            stored = self._results.finished(run)
            if not isinstance(stored, MeasuredRun) or not stored.has_weights:
                continue
            inputs = (run.data, stored.metadata.data_fingerprint, run.config.model, run.config.weights)
            if inputs not in checked:  # one run is enough for all that had the same
                checked.add(inputs)
                train_run(run, self._folder.run(run), self._devices[0], progress=False)
                self._require_same_test_images(run, tests)

    def _require_same_test_images(self, run: RunSpec, tests: Tests) -> None:
        measured = [test for test in tests if self._results.kept(run, *test) is not None]
        if not measured:
            return
        protocol, measurement = measured[0]
        reopened = open_run(run, self._folder.run(run), protocol, str(self._devices[0]))
        reopened.open()  # from now on, it returns only what was measured on the present images
        if reopened.kept(measurement) is None:
            raise ToughenError(
                f"The test images of {data_label(run.data)} differ from those that {self._folder.path} was scored "
                "on; choose a new folder for --out."
            )

    def _perform(self, workers: Workers, tasks: Sequence[Task]) -> None:
        for number, (task, failure) in enumerate(workers.perform_all(tasks), 1):
            name = f"[{number}/{len(tasks)}] {task.run.name}"
            if failure is None:
                say(f"{name} is done.", self._progress)
            else:
                self._results.failures[task.run.name] = failure.reason
                say(f"{name} failed: {failure.reason}\n{failure.traceback}".strip())
            self._write_tables()

    def _write_tables(self) -> None:
        """Write each table that has changed."""
        for planned in self._plan.tables:
            table = tabulate(planned, self._results, self._plan.scale)
            if table == self._tables.get(planned.name):
                continue
            self._tables[planned.name] = table
            for suffix, as_text in _TABLE_WRITERS.items():
                write_text(self._folder.path / f"{planned.name}{suffix}", as_text(table))

    def _write_all(self) -> StudyResult:
        self._write_tables()
        files = [self._folder.path / f"{name}{suffix}" for name in self._tables for suffix in _TABLE_WRITERS]
        if self._report:
            files += StudyReport(self._plan, self._results).write(self._tables)
        return StudyResult(self._tables, files, self._results.failures)
