"""From run folders to their report."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path

from torch import nn

from toughen.data import Data
from toughen.engine import resolve_device
from toughen.opening import Location, Options, checked_threat, stored_path
from toughen.reports.figures import Entry
from toughen.reports.measuring import WEIGHTS, Measured, Protocol, Question, attack_names
from toughen.reports.page import Page
from toughen.runs import RunFolder
from toughen.threats import Threat, norm_name
from toughen.training import Run
from toughen.utils.errors import ToughenError, unknown
from toughen.utils.progress import progress_bar, say
from toughen.utils.settings import parse_number

_MOST_RUNS = 1000


def _names(paths: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many folders above it as set it apart."""

    def tail(path: Path, depth: int) -> str:
        return "/".join(path.parts[-depth:])

    def name(path: Path) -> str:
        tails = ((tail(path, depth), depth) for depth in range(1, len(path.parts) + 1))
        return next(it for it, depth in tails if all(tail(other, depth) != it for other in paths if other != path))

    return list(map(name, paths))


def _destination(out: Location) -> Path:
    path = Path(out).expanduser()
    if path.is_dir() or path.suffix.lower() not in (".html", ".htm"):
        raise ToughenError(f"{out} is not the name of an HTML file; write it like --out report.html.")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ToughenError(f"Cannot write to {path.parent} ({error.strerror}); choose another --out.") from None
    return path


def _measure(page: Page, entry: Entry, progress: bool) -> None:
    run, questions = entry.run, page.questions(entry)
    try:
        _ = run.analysis  # from here on, a kept answer must be for these very images
    except ToughenError as error:
        if not run.kept(entry.headline):
            raise
        page.notes.append(f"The figures of {entry.name} are kept ones, and were not checked again. {error}")
        return
    missing = [question for question in questions[1:] if not run.kept(question)]
    say(f"Measuring {entry.name} ...", progress and bool(missing or not run.kept(entry.headline)))
    run.answer(entry.headline)
    with progress_bar(f"Analysing {entry.name}", len(missing), progress and bool(missing)) as advance:
        for question in missing:
            try:
                run.answer(question)
            except ToughenError as error:
                page.notes.append(f"{entry.name} has no {question.kind} figure. {error}")
            advance(1)
    run.close()


def report(
    runs: Run | Location | Sequence[Run | Location] | Mapping[str, Run | Location],
    out: Location = "report.html",
    *,
    data: Data | None = None,
    attacks: str | Sequence[str] = "cascade",
    threat: Threat | None = None,
    norm: str | None = None,
    eps: float | str | None = None,
    limit: int | None = None,
    seed: int = 0,
    device: str | None = None,
    model: nn.Module | str | None = None,
    checkpoint: str = "best",
    title: str = "Robustness report",
    progress: bool = True,
) -> Path:
    """Write one HTML page on stored runs. What is measured for it is kept in each run, and used again.

    Each run is tested on its own data and under its own threat, unless those are given. A mapping names the runs.
    """
    given = (
        [runs] if isinstance(runs, Run | str | PathLike) else runs.values() if isinstance(runs, Mapping) else runs
    )
    if not 1 <= len(given) <= _MOST_RUNS:
        raise ToughenError(f"A report takes 1 to {_MOST_RUNS:,} runs, not {len(given):,}; name another number.")
    if checkpoint not in WEIGHTS:
        raise unknown("checkpoint", checkpoint, WEIGHTS)
    resolve_device(device or "auto")
    paths = [RunFolder.existing(stored_path(run)).path.resolve() for run in given]
    if not isinstance(runs, Mapping):
        paths = list(dict.fromkeys(paths))
    if threat is not None:
        norm, eps = norm or checked_threat(threat).norm, threat.eps if eps is None else eps
    headline = Question("score", attack_names(attacks), norm and norm_name(norm), parse_number(eps))
    protocol, entries = Protocol(data, limit, seed, checkpoint), []
    for name, path in zip(map(str, runs) if isinstance(runs, Mapping) else _names(paths), paths, strict=True):
        run = Measured(path, protocol, Options(device=device), progress=progress)
        if run.needs_module:
            run.options["model"] = model
        run.threat(headline)
        entries.append(Entry(name, run, headline))
    page, destination = Page(title, entries), _destination(out)
    for entry in entries:
        _measure(page, entry, progress)
    page.write(destination)
    return destination
