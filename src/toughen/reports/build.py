"""From runs and other models to their report."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Any

from toughen.audit import Advisor
from toughen.data import cache_folder, source_name
from toughen.evaluation import EvaluationOptions, ModelOptions
from toughen.models import Model, StoredRun, TrainedModel, digest, parse_model
from toughen.reports.figures import Entry
from toughen.reports.measured import Measured
from toughen.reports.measured_model import MeasuredModel
from toughen.reports.measured_run import MeasuredRun
from toughen.reports.measurement import Measurement, TestProtocol
from toughen.reports.measuring import measure_page
from toughen.reports.page import Page
from toughen.threats import Threat, ThreatChoice
from toughen.utils.errors import ToughenError
from toughen.utils.settings import format_number

_MOST_RUNS = 1000

type Runs = Model | Sequence[Model] | Mapping[str, Model]


def write_report(
    runs: Runs,
    out: Path,
    title: str,
    headline: Measurement,
    protocol: TestProtocol,
    options: EvaluationOptions,
    minutes: float | None,
    progress: bool,
) -> None:
    """Measure what is not kept of the models, and write their page. `toughen.report` documents the arguments."""
    if minutes is not None and not minutes > 0:
        raise ToughenError(f"--minutes {minutes:g} leaves no time; give a number above 0, or inf for no limit.")
    opened = _open_all(runs, protocol, options, progress)
    stored = [measured for _, measured in opened.values() if isinstance(measured, MeasuredRun)]
    for _, measured in opened.values():
        measured.stated_threat(headline)  # refuses a wrong radius before any run is measured
    trained = [Threat(run.config["norm"], run.config["eps"]) for run in stored]
    headline.threat.require_one_norm(trained, "The runs")
    _prepare_destination(out)
    if len(opened) == 2 and headline.threat == ThreatChoice():
        headline = replace(headline, threat=_threat_of_hardening([measured for _, measured in opened.values()]))

    entries = [
        Entry(name, measured, headline, advisor=_advisor(model, measured, headline.threat))
        for name, (model, measured) in opened.items()
    ]
    page = Page(title, entries, has_opening=True)
    measure_page(page, minutes, progress)
    page.write(out)


def _threat_of_hardening(pair: Sequence[Measured]) -> ThreatChoice:
    """Return the threat that one of two models was hardened against, if the other was not hardened at all."""
    try:
        for measured in pair:
            measured.open()
    except ToughenError:  # what it has kept is for its own threat
        return ThreatChoice()
    threats = [measured.hardened_against for measured in pair if measured.hardened_against is not None]
    return ThreatChoice(threats[0].norm, threats[0].eps) if len(threats) == 1 else ThreatChoice()


def _open_all(
    runs: Runs, protocol: TestProtocol, options: EvaluationOptions, progress: bool
) -> dict[str, tuple[Model, Measured]]:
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
        return dict(zip(map(str, runs), zip(models, opened, strict=True), strict=True))

    named: dict[str, tuple[Model, Measured]] = {}
    for number, (name, model, measured) in enumerate(zip(names, models, opened, strict=True), 1):
        is_taken = name in named and isinstance(measured, MeasuredModel)
        named[f"{name} ({number})" if is_taken else name] = (model, measured)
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


def _advisor(model: Model, measured: Measured, threat: ThreatChoice) -> Advisor:
    """Return an advisor whose commands name the model and its test as this report's caller did."""
    protocol = measured.protocol
    given: dict[str, Any] = {"norm": threat.norm, "eps": threat.eps and format_number(threat.eps)}
    given |= {"limit": protocol.limit, "checkpoint": None if protocol.checkpoint == "best" else "last"}
    given |= measured.options
    if isinstance(measured, MeasuredRun) and not measured.needs_module:
        given["model"] = None
    if protocol.data is not None or measured.moved_data is not None:
        given["data"] = source_name(measured.moved_data if protocol.data is None else protocol.data) or "IMAGES"
    flags = {
        "--" + key.replace("_", "-"): _as_word(key, value) for key, value in given.items() if value is not None
    }
    if isinstance(model, str | PathLike):
        return Advisor(str(model), flags)
    return Advisor(str(measured.path), flags) if isinstance(measured, MeasuredRun) else Advisor(options=flags)


def _as_word(key: str, value: object) -> str:
    """Return an option's value as a command line has it, or a placeholder for what only Python can pass."""
    if isinstance(value, list | tuple):
        return ",".join(map(str, value))
    return str(value) if isinstance(value, str | float | int | PathLike) else key.upper()
