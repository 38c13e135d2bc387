"""From runs and other models to their report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from toughen.data import cache_folder
from toughen.evaluation import EvaluationOptions, ModelOptions
from toughen.models import Model, StoredRun, TrainedModel, digest, parse_model
from toughen.reports.figures import Entry
from toughen.reports.measured import Measured
from toughen.reports.measured_model import MeasuredModel
from toughen.reports.measured_run import MeasuredRun
from toughen.reports.measurement import Measurement, TestProtocol
from toughen.reports.page import Page
from toughen.threats import Threat
from toughen.utils.errors import ToughenError
from toughen.utils.progress import progress_bar, say

_MOST_RUNS = 1000

type Runs = Model | Sequence[Model] | Mapping[str, Model]


def write_report(
    runs: Runs,
    out: Path,
    title: str,
    headline: Measurement,
    protocol: TestProtocol,
    options: EvaluationOptions,
    progress: bool,
) -> None:
    """Measure what is not kept of the models, and write their page. `toughen.report` documents the arguments."""
    entries = []
    for name, measured in _open_all(runs, protocol, options, progress).items():
        measured.stated_threat(headline)  # refuses a wrong radius before any run is measured
        entries.append(Entry(name, measured, headline))
    trained = [
        Threat(entry.run.config["norm"], entry.run.config["eps"])
        for entry in entries
        if isinstance(entry.run, MeasuredRun)
    ]
    headline.threat.require_one_norm(trained, "The runs")
    _prepare_destination(out)
    page = Page(title, entries)
    for entry in entries:
        _measure(page, entry, progress)
    page.write(out)


def _open_all(
    runs: Runs, protocol: TestProtocol, options: EvaluationOptions, progress: bool
) -> dict[str, Measured]:
    """Return each model under its name. Those that are not runs take the first run's test images and threat."""
    if isinstance(runs, str) or not isinstance(runs, Sequence | Mapping):
        runs = [runs]
    if not 1 <= len(runs) <= _MOST_RUNS:
        raise ToughenError(f"A report takes 1 to {_MOST_RUNS:,} runs, not {len(runs):,}; name another number.")
    models = list(runs.values() if isinstance(runs, Mapping) else runs)
    paths = [_run_path(model) for model in models]
    _require_options_used(options, other_models=paths.count(None))

    run_options = EvaluationOptions(device=options.get("device"), model=options.get("model"))
    stored = {path: MeasuredRun(path, protocol, run_options, progress=progress) for path in filter(None, paths)}
    peer = next(iter(stored.values()), None)
    opened: list[Measured] = []
    names = []
    for model, path in zip(models, paths, strict=True):
        if path is None:
            other = _other_model(model, peer, protocol, options | {"model": None}, progress)
            opened.append(other)
            names.append(other.name)
        else:
            opened.append(replace(stored[path]))
            names.append(_distinct_name(path, list(stored)))
    if isinstance(runs, Mapping):
        return dict(zip(map(str, runs), opened, strict=True))

    named: dict[str, Measured] = {}
    for number, (name, measured) in enumerate(zip(names, opened, strict=True), 1):
        is_taken = name in named and isinstance(measured, MeasuredModel)
        named[f"{name} ({number})" if is_taken else name] = measured
    return named


def _run_path(model: Model) -> Path | None:
    """Return the folder of a run, or None for any other model."""
    spec = parse_model(model)
    if isinstance(spec, TrainedModel):
        return spec.folder().path.resolve()
    return spec.folder.path.resolve() if isinstance(spec, StoredRun) else None


def _require_options_used(options: EvaluationOptions, other_models: int) -> None:
    given = sorted(
        key for key, value in options.items() if key in ModelOptions.__optional_keys__ and value is not None
    )
    if given and other_models == 0:
        flag = "--" + given[0].replace("_", "-")
        raise ToughenError(f"A run holds its own weights, classes and preprocessing; drop {flag}.")
    if "weights" in given and other_models > 1:
        raise ToughenError("It is unclear which model --weights is for; name only one that is not a run.")


def _other_model(
    model: Model, peer: MeasuredRun | None, protocol: TestProtocol, options: EvaluationOptions, progress: bool
) -> MeasuredModel:
    """Return a model that has no folder of its own, so that its figures are kept in the cache."""
    location = (str(model), Path.cwd()) if isinstance(model, str | PathLike) else type(model)
    key = digest(location, sorted((key, str(value)) for key, value in options.items() if key != "device"))
    with cache_folder("measured", key) as folder:
        measured = MeasuredModel(folder, protocol, options, progress=progress, model=model)
    if peer is None:
        return measured
    return replace(measured, moved_data=peer.config.get("data"), peer=peer.path)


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
