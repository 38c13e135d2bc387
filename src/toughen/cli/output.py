"""What the commands print. Under torchrun, only the leader does."""

import json
import re
import shlex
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
from toughen.audit import Advisor, plain_sentence
from toughen.cli.catalog import names_by_topic, sections_of
from toughen.studies import StudyResult
from toughen.utils.distributed import is_leader
from toughen.utils.plugins import names_a_file
from toughen.utils.progress import say

_SHOWN_CLASSES = 5

_console = Console(markup=False, highlight=False, emoji=False)


def print_run(run: Run, out: Path, model: str | None) -> None:
    """Say where a trained model is, and what to do next. `model` is what --model named."""
    if not is_leader():
        return
    command = ["toughen", "evaluate", out.as_posix()]
    if model is not None and names_a_file(model):  # a run stores no code
        command += ["--model", model]
    print(f"{out} holds the model of epoch {run.best_epoch}. Measure it with: {shlex.join(command)}")


def print_json_result(result: Result) -> None:
    """Print the result for a program, and on standard error its gate for whoever reads the log."""
    if not is_leader():
        return
    print(json.dumps(result.to_dict()))
    if result.gate is not None:
        say(str(result.gate))


def print_result(result: Result, advisor: Advisor) -> None:
    """Print the accuracies, the warnings and the gate, and then what they mean and what to do next."""
    if not is_leader():
        return
    rows = [["none (clean)", f"{result.clean_accuracy:.2%}"]]
    for name, attack in result.attacks.items():
        rows.append([name, f"{attack.robust_accuracy:.2%}", f"{attack.seconds:.1f}"])
    _print_table(["Attack", "Accuracy", "Seconds"], rows)
    _print_classes(result)
    print(
        f"Robust accuracy {result.robust_accuracy:.2%} against {result.threat}, on {result.n:,} images "
        f"(95% interval {_interval(result)})."
    )
    print(f"Input: {result.preprocessing}.")
    _print_warnings([result])
    if result.gate is not None:
        print(f"\n{result.gate}")
    print(f"\n{plain_sentence(result)}\n{advisor.next_step(result)}")


def _print_classes(result: Result) -> None:
    """Print the weakest classes, and the balanced accuracies if the classes are uneven."""
    rows = []
    for name in result.weakest_classes[:_SHOWN_CLASSES]:
        one = result.per_class[name]
        rows.append([_as_one_cell(name), f"{one.n:,}", f"{one.clean_accuracy:.2%}", f"{one.robust_accuracy:.2%}"])
    title = "Class" if len(rows) == len(result.per_class) else f"Weakest of {len(result.per_class):,} classes"
    if result.has_uneven_classes:
        balanced = (result.balanced_clean_accuracy, result.balanced_robust_accuracy)
        rows.append(["balanced", "", *(f"{accuracy:.2%}" for accuracy in balanced)])
    _print_table([title, "Images", "Clean", "Robust"], rows)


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
    """Print each method's accuracy and cost, what they show, and what to do next."""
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
    natural = results["natural"]
    hardened = results["faat"]
    print(
        f"\nWhen an attacker may {result.threat.describe()}, ordinary training falls from "
        f"{natural.clean_accuracy:.0%} to {natural.robust_accuracy:.0%}, and the hardened model keeps "
        f"{hardened.robust_accuracy:.0%}."
    )
    print("Test a model of your own: toughen evaluate MODEL --data FOLDER")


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


def print_topics() -> None:
    """Print the names of every topic."""
    _print_names("Topics", names_by_topic())
    print("For what the names mean, give a topic: toughen list attacks")


def print_topic(topic: str) -> None:
    """Print each name of a topic beside its summary."""
    for title, summaries in sections_of(topic).items():
        _print_names(title, summaries)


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
