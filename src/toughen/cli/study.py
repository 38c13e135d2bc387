"""`toughen study`."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

import toughen
from toughen.cli import options
from toughen.utils.errors import ToughenError


def study(
    name: Annotated[
        str | None,
        Argument(
            metavar="NAME|FILE.toml",
            help="A built-in study, or your own. Without one, the built-in ones are listed.",
        ),
    ] = None,
    out: Annotated[
        Path | None,
        Option(metavar="DIR", help="The folder for the runs and tables. Studies in one folder share their runs."),
    ] = None,
    data: Annotated[
        list[str] | None,
        Option(
            metavar="SOURCE", help="Other data for every row. NAME=SOURCE replaces only that set, and may repeat."
        ),
    ] = None,
    scale: Annotated[
        str, Option(metavar="NAME", help="full runs the study as written. small and tiny shrink it, for a trial.")
    ] = "full",
    seeds: Annotated[
        str | None, Option(metavar="N|LIST", help="A count of seeds, or a list such as 0,1,2.")
    ] = None,
    devices: Annotated[
        str,
        Option(
            "--devices",
            "--device",
            metavar="LIST",
            help="One worker process for each entry, such as cuda:0,cuda:0,cuda:1.",
        ),
    ] = "auto",
    assignments: options.Assignments = None,
    report: Annotated[bool, Option(help="After the tables, make the figures and the report.")] = True,
    estimate: Annotated[bool, Option(help="First time a few passes, and say how long it will take.")] = True,
    dry_run: Annotated[bool, Option("--dry-run", help="Count the runs, estimate the time, and stop.")] = False,
    rebuild: Annotated[bool, Option("--rebuild", help="Only write the files again, from what is kept.")] = False,
    allow_code: Annotated[
        bool, Option("--allow-code", help="Let the study run the Python files that it names.")
    ] = False,
) -> None:
    """Compare methods, or make a paper's table.

    It trains and scores a grid of runs, and writes tables in Markdown, CSV and LaTeX, figures and a report. If
    the study is interrupted, the same command resumes it.

    \b
    toughen study comparison.toml --seeds 3 --out comparison
    """
    from toughen.cli import output

    if name is None:
        output.print_topic("studies")
        return
    if out is None:
        raise ToughenError("The study needs a folder for its runs and tables; add --out DIR.")
    result = toughen.study(
        name,
        out,
        data=_parse_data(data or []),
        scale=scale,
        seeds=_parse_seeds(seeds),
        settings=options.parse_assignments(assignments),
        devices=devices,
        report=report,
        estimate=estimate,
        dry_run=dry_run,
        rebuild=rebuild,
        allow_code=allow_code,
    )
    output.print_study(result)
    if result.failures:
        raise typer.Exit(1)


def _parse_data(given: list[str]) -> str | dict[str, str] | None:
    """Return one source, or a source for each name from any number of NAME=SOURCE."""
    pairs = [text.split("=", 1) for text in given if "=" in text and not Path(text).exists()]
    if len(given) > 1 and len(pairs) < len(given):
        raise ToughenError("Several --data need the sets that they replace; write each like --data cifar10=FOLDER.")
    if pairs:
        return dict(pairs)
    return given[0] if given else None


def _parse_seeds(text: str | None) -> int | list[int] | None:
    """Return a count of seeds, or their list."""
    if text is None:
        return None
    numbers = text.replace(",", " ").split()
    if not numbers or not all(number.isdecimal() for number in numbers) or text.strip() == "0":
        raise ToughenError(f"--seeds {text} names no seeds; write a count such as 3, or a list such as 0,1,2.")
    if text.strip().isdecimal():
        return int(text)
    return [int(number) for number in numbers]
