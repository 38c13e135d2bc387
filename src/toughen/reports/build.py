"""From run folders to their report."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from toughen.evaluation import EvaluationOptions
from toughen.models import run_folder
from toughen.reports.figures import Entry
from toughen.reports.measured_run import MeasuredRun
from toughen.reports.measurement import Measurement, TestProtocol
from toughen.reports.page import Page
from toughen.threats import Threat
from toughen.training import Run
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar, say

_MOST_RUNS = 1000

type _OneRun = Run | str | PathLike[str]
type Runs = _OneRun | Sequence[_OneRun] | Mapping[str, _OneRun]


def write_report(
    runs: Runs,
    out: Path,
    title: str,
    headline: Measurement,
    protocol: TestProtocol,
    options: EvaluationOptions,
    progress: bool,
) -> None:
    """Measure what the runs have not kept, and write their page. `toughen.report` documents the arguments."""
    entries = []
    for name, path in _named_paths(runs).items():
        run = MeasuredRun(path, protocol, options, progress=progress)
        run.stated_threat(headline)  # refuses a wrong radius before any run is measured
        entries.append(Entry(name, run, headline))
    trained_threats = [Threat(entry.run.config["norm"], entry.run.config["eps"]) for entry in entries]
    headline.threat.require_one_norm(trained_threats, "The runs")
    _prepare_destination(out)
    page = Page(title, entries)
    for entry in entries:
        _measure(page, entry, progress)
    page.write(out)


def _named_paths(runs: Runs) -> dict[str, Path]:
    if isinstance(runs, Run | str | PathLike):
        runs = [runs]
    if not 1 <= len(runs) <= _MOST_RUNS:
        raise ToughenError(f"A report takes 1 to {_MOST_RUNS:,} runs, not {len(runs):,}; name another number.")
    if isinstance(runs, Mapping):
        return {str(name): run_folder(run).path.resolve() for name, run in runs.items()}
    paths = [run_folder(run).path.resolve() for run in runs]
    return {_distinct_name(path, paths): path for path in paths}


def _distinct_name(path: Path, paths: Sequence[Path]) -> str:
    """Return the folder's name, with as many folders above it as set it apart from the others."""
    others = [other for other in paths if other != path]
    depth = 1
    while any(other.parts[-depth:] == path.parts[-depth:] for other in others):
        depth += 1
    return "/".join(path.parts[-depth:])


def _prepare_destination(out: Path) -> None:
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise ToughenError(f"{out} is not the name of an HTML file; write it like --out report.html.")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ToughenError(f"Cannot write to {out.parent} ({error.strerror}); choose another --out.") from None


def _measure(page: Page, entry: Entry, progress: bool) -> None:
    """Measure what the page shows of a run. If the run cannot be opened, fall back on what it has kept."""
    run = entry.run
    try:
        run.open()
    except ToughenError as error:
        run.display_only = True
        if run.kept(entry.headline) is None:
            raise
        page.notes.append(f"The figures of {entry.name} are kept ones, and were not checked again. {error}")
        return

    missing = [measurement for measurement in page.measurements(entry) if run.kept(measurement) is None]
    if missing:
        say(f"Measuring {entry.name} ...", progress)
    run.measure(entry.headline)
    analyses = [measurement for measurement in missing if measurement != entry.headline]
    with progress_bar(f"Analysing {entry.name}", len(analyses), progress and bool(analyses)) as advance:
        for measurement in analyses:
            try:
                run.measure(measurement)
            except ToughenError as error:
                page.notes.append(f"{entry.name} has no {measurement.kind} figure. {error}")
            advance(1)
    run.close()
