"""The commands that compare runs."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import toughen
from toughen.cli.commands import (
    Assignments,
    Attacks,
    Checkpoint,
    Data,
    Device,
    Eps,
    Limit,
    Norm,
    OwnModel,
    app,
    parse_assignments,
)
from toughen.utils.errors import ToughenError

__all__ = ["app"]


def _data(given: list[str]) -> str | dict[str, str] | None:
    """One source, or any number of NAME=SOURCE."""
    pairs = [text.partition("=") for text in given if "=" in text and not Path(text).exists()]
    if len(given) > 1 and len(pairs) < len(given):
        raise ToughenError("Several --data need the sets that they replace; write each like --data cifar10=FOLDER.")
    return {name: source for name, _, source in pairs} or next(iter(given), None)


def _seeds(text: str | None) -> int | list[int] | None:
    numbers = [] if text is None else text.replace(",", " ").split()
    if text is not None and not (numbers and all(map(str.isdecimal, numbers)) and text.strip() != "0"):
        raise ToughenError(f"--seeds {text} names no seeds; write a count such as 3, or a list such as 0,1,2.")
    return None if text is None else int(text) if text.strip().isdecimal() else list(map(int, numbers))


@app.command()
def report(
    runs: Annotated[list[Path], Argument(metavar="RUN...", help="The --out folders of train commands.")],
    out: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("report.html"),
    data: Data = None,
    attacks: Attacks = "cascade",
    norm: Norm = None,
    eps: Eps = None,
    limit: Limit = None,
    seed: int = 0,
    device: Device = None,
    model: OwnModel = None,
    checkpoint: Checkpoint = "best",
    title: str = "Robustness report",
) -> None:
    """Write one HTML page: the finding, a comparison, figures and settings. What it measures is kept."""
    print(f"Wrote {typer.format_filename(toughen.report(**locals()))}.")


@app.command()
def study(
    name: Annotated[
        str | None, Argument(metavar="NAME|FILE.toml", help="Without one, the built-in studies are listed.")
    ] = None,
    out: Annotated[Path | None, Option(metavar="DIR", help="Studies in one folder share their runs.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Other data; or NAME=SOURCE for one set, which may repeat.")
    ] = None,
    scale: Annotated[str, Option(help="full (the paper's), small or tiny.")] = "full",
    seeds: Annotated[str | None, Option(help="A count, or a list such as 0,1,2.")] = None,
    devices: Annotated[
        str, Option("--devices", "--device", help="A worker for each entry, such as cuda:0,cuda:0,cuda:1.")
    ] = "auto",
    assignments: Assignments = None,
    report: Annotated[bool, Option(help="After the tables, make the figures and the report.")] = True,
    estimate: Annotated[bool, Option(help="First time a few updates, and say how long it will take.")] = True,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the runs, estimate the time, and stop.")] = False,
    rebuild: Annotated[bool, Option("--rebuild", help="Only write the files again, from what is kept.")] = False,
    allow_code: Annotated[bool, Option("--allow-code", help="Let the study name file.py:name.")] = False,
) -> None:
    """Train and score a grid of runs, and write its tables, figures and report. The same command resumes it."""
    from toughen.cli.tables import print_outcome, print_studies

    if name is None:
        print_studies()
        return
    if out is None:
        raise ToughenError("The study needs a folder for its runs and tables; add --out DIR.")
    outcome = toughen.study(
        name,
        out,
        data=_data(data or []),
        scale=scale,
        seeds=_seeds(seeds),
        settings=parse_assignments(assignments),
        devices=devices,
        report=report,
        estimate=estimate,
        dry_run=dry_run,
        rebuild=rebuild,
        allow_code=allow_code,
    )
    print_outcome(outcome)
    if outcome.failures:
        raise typer.Exit(1)
