"""Carry a study out: train and score its cells, and write its tables after each one."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from toughen.engine import resolve_device
from toughen.reports.measuring import keep, read_kept
from toughen.studies.estimate import estimate, in_words
from toughen.studies.figures import Illustration, likely_questions
from toughen.studies.plan import Changes, Plan, plan_study
from toughen.studies.results import Asked, Results
from toughen.studies.run_spec import Cell
from toughen.studies.scales import scale_named
from toughen.studies.spec import parse_seeds, read_study
from toughen.studies.workers import Job, Workers
from toughen.tables import Table, as_csv, as_latex, as_markdown
from toughen.utils.atomic_io import locked, write_text
from toughen.utils.errors import ToughenError, brief
from toughen.utils.progress import say
from toughen.utils.settings import flatten

_MARK, _LOCK = "study.json", ".lock"
_FORMS = {".md": as_markdown, ".csv": as_csv, ".tex": as_latex}


@dataclass
class Outcome:
    tables: dict[str, Table] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    failures: dict[str, str] = field(default_factory=dict)  # why, by the run's name


def _table_questions(plan: Plan) -> dict[Cell, list[Asked]]:
    """Every row's first seed comes before any second, so that a study that is cut short still has whole tables."""
    wanted: dict[Cell, list[Asked]] = defaultdict(list)
    places = [(rank, cell, it) for it in plan.tables for line in it.lines for rank, cell in enumerate(line.cells)]
    for _, cell, table in sorted(places, key=lambda place: place[0]):
        wanted[cell] += [(table.protocol, it) for it in map(table.question, table.columns) if it]
    return wanted


@contextmanager
def _claimed(out: Path) -> Iterator[None]:
    """Other studies' files may be there, and those of nobody else: the tables would overwrite them."""
    if out.is_file() or (not read_kept(out / _MARK) and {it.name for it in out.glob("*")} - {_LOCK, "runs"}):
        raise ToughenError(f"{out} already holds other files; choose a new folder for --out.")
    with locked(out / _LOCK, "Another study is running"):
        keep(out / _MARK, {})
        yield


def _write_tables(plan: Plan, results: Results, outcome: Outcome) -> None:
    for planned in plan.tables:
        table = results.table(planned, plan.scale)
        if table != outcome.tables.get(planned.name):
            outcome.tables[planned.name] = table
            for suffix, form in _FORMS.items():
                write_text(results.out / f"{planned.name}{suffix}", form(table))


def _announce(jobs: Sequence[Job], cells: Mapping[str, Cell], devices: Sequence[torch.device]) -> None:
    try:
        say(f"Roughly {in_words(estimate(jobs, cells, devices))}, judged from a few updates.")
    except Exception as error:  # the cells that it concerns will fail for themselves
        say(f"The time cannot be estimated ({brief(error)}).")


def study(
    name: str | PathLike[str],
    out: str | PathLike[str],
    *,
    data: str | PathLike[str] | Mapping[str, str] | None = None,
    scale: str = "full",
    seeds: int | Sequence[int] | None = None,
    settings: Mapping[str, Any] | None = None,
    devices: str | Sequence[str] = "auto",
    report: bool = True,
    estimate: bool = True,
    dry_run: bool = False,
    rebuild: bool = False,
    allow_code: bool = False,
    progress: bool = True,
) -> Outcome:
    """Run a built-in study or a TOML file in the folder `out`. The same call resumes it.

    With several `devices` each entry gets a process, so a script needs `if __name__ == "__main__":`.
    `report=False` stops after the tables, and `rebuild` only writes the files again from what is kept.
    """
    asked = {key.lower().replace("-", "_"): value for key, value in flatten(settings or {}).items()}
    source = str(data) if isinstance(data, PathLike) else data
    changes = Changes(scale_named(scale), source, parse_seeds(seeds), asked, allow_code)
    plan = plan_study(read_study(name, allow_code), changes)
    listed = devices.split(",") if isinstance(devices, str) else devices
    places = [resolve_device(str(device).strip()) for device in listed or ["auto"]]
    results, wanted = Results(Path(out).expanduser()), _table_questions(plan)
    sources = {table.source: wanted.get(table.source, []) for table in plan.tables if table.source}
    cells = {cell.name: cell for cell in [*sources, *wanted]}
    outcome = Outcome(failures=results.failures)

    def carry_out(workers: Workers, jobs: Sequence[Job]) -> None:
        for number, (job, failure) in enumerate(workers.each(jobs), 1):
            if failure:
                results.failures[job.run.name] = failure.reason
            state = f"failed: {failure.reason}" if failure else "is done."
            say(f"[{number}/{len(jobs)}] {job.run.name} {state}", progress or bool(failure))
            _write_tables(plan, results, outcome)

    later = likely_questions(plan) if report else {}
    pending = results.jobs({cell: wanted.get(cell, []) + later.get(cell, []) for cell in cells.values()})
    say(f"{plan.title}\n{plan.scale}".strip(), progress)
    say(f"{len(cells)} runs, of which {sum(job.trains for job in pending)} are still to train.", progress)
    if dry_run:
        if estimate:
            _announce(pending, cells, places)
        return outcome
    with _claimed(results.out), Workers(places, progress) as workers:
        if not rebuild:
            results.require_same_images(wanted, str(places[0]))
        if pending and estimate and progress and not rebuild:
            _announce(pending, cells, places)
        _write_tables(plan, results, outcome)
        outcome.files += [results.out / f"{table.name}{suffix}" for table in plan.tables for suffix in _FORMS]
        if not rebuild:
            carry_out(workers, results.jobs({cell: [] for cell in sources}))
            carry_out(workers, results.jobs(wanted))
        if report:
            illustration = Illustration(plan, results)
            if not rebuild and (jobs := results.jobs(illustration.questions())):
                say("The tables are written. Measuring for the figures and the report ...", progress)
                carry_out(workers, jobs)
            outcome.files += illustration.write(outcome.tables)
    return outcome
