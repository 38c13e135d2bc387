"""What the commands print."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import mean

from rich import box
from rich.console import Console
from rich.table import Table

from toughen.attacks import ATTACKS
from toughen.data import NAMED_SETS
from toughen.evaluation import Result
from toughen.methods import KINDS, PARTS
from toughen.models import MODELS
from toughen.studies import Outcome, built_in_studies
from toughen.studies.demo import Demo
from toughen.tables import as_markdown
from toughen.training import recipe_names, recipe_summary, setting_names

_console = Console(markup=False, highlight=False, emoji=False)


def _print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(header[0], box=box.SIMPLE_HEAD)
    for title in header[1:]:
        table.add_column(title, justify="right")
    for row in rows:
        table.add_row(*row)
    _console.print(table)


def print_result(result: Result) -> None:
    scores = ((name, f"{s.robust_accuracy:.2%}", f"{s.seconds:.1f}") for name, s in result.attacks.items())
    _print_table(("Attack", "Accuracy", "Seconds"), [("none (clean)", f"{result.clean_accuracy:.2%}", ""), *scores])
    low, high = result.interval
    print(
        f"Robust accuracy {result.robust_accuracy:.2%} against {result.threat}, on {result.n:,} images "
        f"(95% interval {low:.1%} to {high:.1%})."
    )
    _print_warnings(result.warnings)


def _print_warnings(warnings: Iterable[str]) -> None:
    for warning in dict.fromkeys(warnings):
        print(f"Warning: {warning}")


def print_sweep(results: Sequence[Result]) -> None:
    rows = (
        (str(it.threat), f"{it.robust_accuracy:.2%}", "{:.1%} to {:.1%}".format(*it.interval), f"{it.seconds:.1f}")
        for it in results
    )
    _print_table(
        ("Threat", "Accuracy", "95% interval", "Seconds"),
        [("none (clean)", f"{results[0].clean_accuracy:.2%}"), *rows],
    )
    print(f"{results[0].n:,} images, attacked by {' and '.join(results[0].attacks)}.")
    _print_warnings(warning for result in results for warning in result.warnings)


def print_demo(demo: Demo) -> None:
    _print_table(
        ("Method", "Clean", "Under attack", "Backward passes", "Seconds"),
        (
            (
                method,
                f"{result.clean_accuracy:.1%}",
                f"{result.robust_accuracy:.1%}",
                f"{mean(line['backward_passes'] for line in run.history):.1f}",
                f"{sum(line['seconds'] for line in run.history):.1f}",
            )
            for method, run, result in demo.rows
        ),
    )
    result = demo.rows[0].score
    print(f"{result.n} test digits, attacked by {' and '.join(result.attacks)} at {result.threat}.")
    print("Backward passes are the training attack's steps for each image.")
    print(f"Open the report in a browser: {demo.report}")


def print_outcome(outcome: Outcome) -> None:
    for table in outcome.tables.values():
        print(as_markdown(table))
    if outcome.files:
        forms = ", ".join(dict.fromkeys(file.suffix for file in outcome.files))
        print(f"Wrote {len(outcome.files)} files ({forms}) to {outcome.files[0].parent}.")
    if count := len(outcome.failures):
        print(f"{count} run{'s' * (count > 1)} failed; the same command tries again.")
    for run, reason in outcome.failures.items():
        print(f"{run}: {reason}")


def print_studies() -> None:
    """Each table and figure of the papers, beside the study that makes it."""
    _print_names("Studies", {name: spec.title for name, spec in built_in_studies().items()})


def _print_names(title: str, summaries: Mapping[str, str]) -> None:
    grid = Table.grid(padding=(0, 2), pad_edge=True)
    grid.add_column(min_width=15, no_wrap=True)
    for row in summaries.items():
        grid.add_row(*row)
    _console.print(title, style="bold")
    _console.print(grid, "")


def print_catalog() -> None:
    for kind, base in KINDS.items():
        parts = {
            name: (part.__doc__ or "").splitlines()[0] for name, part in PARTS.items() if issubclass(part, base)
        }
        _print_names(f"Method parts: {kind}", parts)
    _print_names("Models", MODELS)
    _print_names("Attacks", {name + "-N" * kind.has_steps: kind.summary for name, kind in ATTACKS.items()})
    _print_names("Recipes", {name: recipe_summary(name) for name in recipe_names()})
    print_studies()
    _print_names("Data sets", NAMED_SETS)
    groups = defaultdict(list)
    for group, dot, name in (name.rpartition(".") for name in setting_names()):
        groups[group + dot].append(name)
    _print_names("Settings", {group: ", ".join(names) for group, names in groups.items()})
