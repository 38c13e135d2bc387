"""What the commands print. Under torchrun, only the leader does."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import mean

import typer
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from toughen import tables
from toughen.api import Prediction, Result, Run
from toughen.attacks import ATTACKS
from toughen.config import PRESET_SUMMARIES, recipe_names, recipe_summary, setting_names
from toughen.data import NAMED_SETS
from toughen.methods import KINDS, PARTS
from toughen.models import MODEL_SUMMARIES
from toughen.studies import StudyResult, built_in_studies
from toughen.threats import EVERYDAY, NORMS
from toughen.utils.distributed import is_leader

_console = Console(markup=False, highlight=False, emoji=False)


def print_run(run: Run, out: Path) -> None:
    """Say where a trained model is, and what to do next."""
    if is_leader():
        print(f"{out} holds the model of epoch {run.best_epoch}. Measure it with: toughen evaluate {out}")


def print_result(result: Result, as_json: bool) -> None:
    """Print each attack's accuracy, the robust accuracy and the warnings."""
    if not is_leader():
        return
    if as_json:
        print(json.dumps(result.to_dict()))
        return
    rows = [["none (clean)", f"{result.clean_accuracy:.2%}"]]
    for name, attack in result.attacks.items():
        rows.append([name, f"{attack.robust_accuracy:.2%}", f"{attack.seconds:.1f}"])
    _print_table(["Attack", "Accuracy", "Seconds"], rows)
    print(
        f"Robust accuracy {result.robust_accuracy:.2%} against {result.threat}, on {result.n:,} images "
        f"(95% interval {_interval(result)})."
    )
    print(f"Input: {result.preprocessing}.")
    _print_warnings([result])


def print_sweep(results: Sequence[Result], as_json: bool) -> None:
    """Print the robust accuracy under each threat."""
    if not is_leader():
        return
    if as_json:
        print(json.dumps({"results": [result.to_dict() for result in results]}))
        return
    first = results[0]
    rows = [["none (clean)", f"{first.clean_accuracy:.2%}"]]
    for result in results:
        rows.append(
            [str(result.threat), f"{result.robust_accuracy:.2%}", _interval(result), f"{result.seconds:.1f}"]
        )
    _print_table(["Threat", "Accuracy", "95% interval", "Seconds"], rows)
    print(f"{first.n:,} images, attacked by {' and '.join(first.attacks)}.")
    print(f"Input: {first.preprocessing}.")
    _print_warnings(results)


def print_predictions(predictions: Sequence[Prediction], as_json: bool) -> None:
    """Print each image's path, class and confidence."""
    if as_json:
        print(json.dumps({"predictions": [asdict(prediction) for prediction in predictions]}))
        return
    for prediction in predictions:
        path = _as_one_cell(typer.format_filename(prediction.path))
        print(path, _as_one_cell(prediction.class_name), f"{prediction.confidence:.1%}", sep="\t")


def _as_one_cell(text: str) -> str:
    """Return the text with tabs, line breaks and other control characters as escape sequences."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", lambda match: repr(match[0])[1:-1], text)


def print_demo(runs: Mapping[str, Run], results: Mapping[str, Result], page: Path) -> None:
    """Print each method's accuracy and cost."""
    rows = []
    for method, run in runs.items():
        result = results[method]
        passes = mean(line["backward_passes"] for line in run.history)
        seconds = sum(line["seconds"] for line in run.history)
        rows.append(
            [
                method,
                f"{result.clean_accuracy:.1%}",
                f"{result.robust_accuracy:.1%}",
                f"{passes:.1f}",
                f"{seconds:.1f}",
            ]
        )
    _print_table(["Method", "Clean", "Under attack", "Backward passes", "Seconds"], rows)
    print(f"{result.n} test digits, attacked by {' and '.join(result.attacks)} at {result.threat}.")
    print("Backward passes are the training attack's steps for each image.")
    print(f"Open the report in a browser: {page}")


def print_study(result: StudyResult) -> None:
    """Print a study's tables, where its files are, and why any runs failed."""
    for table in result.tables.values():
        _print_study_table(table)
    if result.files:
        suffixes = ", ".join(dict.fromkeys(file.suffix for file in result.files))
        print(f"Wrote {len(result.files)} files ({suffixes}) to {result.files[0].parent}.")
    if result.failures:
        runs = "1 run" if len(result.failures) == 1 else f"{len(result.failures)} runs"
        print(f"{runs} failed; the same command tries again.")
    for run, reason in result.failures.items():
        print(f"{run}: {reason}")


def print_studies() -> None:
    """Print each table and figure of the papers, beside the study that makes it."""
    _print_names("Studies", {name: spec.title for name, spec in built_in_studies().items()})


def print_catalog() -> None:
    """Print every name that the options take."""
    for kind, base in KINDS.items():
        parts = {name: part for name, part in PARTS.items() if issubclass(part, base)}
        summaries = {name: (part.__doc__ or "").partition("\n")[0] for name, part in parts.items()}
        _print_names(f"Method parts: {kind}", summaries)
    _print_names("Models", MODEL_SUMMARIES)
    _print_names(
        "Attacks", {f"{name}-N" if attack.has_steps else name: attack.summary for name, attack in ATTACKS.items()}
    )
    _print_names("Norms", {name: "may " + norm.sentence.format("the radius") for name, norm in NORMS.items()})
    everyday = {name: "may " + kind.sentence.format(kind.usual_radius) for name, kind in EVERYDAY.items()}
    _print_names("Threats that are no norm, at their default sizes", everyday)
    _print_names("Presets", PRESET_SUMMARIES)
    _print_names("Recipes", {name: recipe_summary(name) for name in recipe_names()})
    print_studies()
    _print_names("Data sets", NAMED_SETS)
    settings_by_prefix = defaultdict(list)
    for setting in setting_names():
        group, dot, name = setting.rpartition(".")
        settings_by_prefix[group + dot].append(name)
    _print_names("Settings", {prefix: ", ".join(names) for prefix, names in settings_by_prefix.items()})


def _interval(result: Result) -> str:
    low, high = result.interval
    return f"{low:.1%} to {high:.1%}"


def _print_warnings(results: Iterable[Result]) -> None:
    for warning in dict.fromkeys(warning for result in results for warning in result.warnings):
        print(f"Warning: {warning} [{warning.code}]")


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(header[0], box=box.SIMPLE_HEAD)
    for title in header[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*row)
    _console.print(table)


def _print_study_table(table: tables.Table) -> None:
    """Print a table as aligned text. It is never narrowed to the console, which would cut figures off."""
    grid = [[Text(tables.one_line(text), "bold" if bold else "") for text, bold in row] for row in table.grid()]
    widths = [max(cell.cell_len for cell in column) for column in zip(*grid, strict=True)]
    grid.insert(1, [Text("-" * width) for width in widths])
    print(f"{table.title}\n{table.scale}".strip(), end="\n\n")
    for row in grid:
        for column, (cell, width) in enumerate(zip(row, widths, strict=True)):
            cell.align("left" if column < table.labels else "right", width)
        _console.print(Text("  ").join(row), soft_wrap=True)
    print("", *table.footnotes(), "", sep="\n")


def _print_names(title: str, summaries: Mapping[str, str]) -> None:
    grid = Table.grid(padding=(0, 2), pad_edge=True)
    grid.add_column(min_width=15, no_wrap=True)
    for name, summary in summaries.items():
        grid.add_row(name, summary)
    _console.print(title, style="bold")
    _console.print(grid, "")
