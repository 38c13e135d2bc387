"""The program: its commands, its global options, and how it treats the process and mistakes."""

import io
import sys
import traceback
from typing import Annotated, NoReturn

import typer
from typer import Option

import toughen
from toughen.cli.demo import demo
from toughen.cli.evaluate import evaluate
from toughen.cli.export import export
from toughen.cli.list_names import list_names
from toughen.cli.predict import predict
from toughen.cli.report import report
from toughen.cli.study import study
from toughen.cli.sweep import sweep
from toughen.cli.train import train
from toughen.utils.errors import ToughenError
from toughen.utils.process import take_over_process

_EXIT_STATUS_OF_MISTAKES = 2
_FULL_GPU = "The GPU has too little free memory for this model; free some, or use smaller images or --device cpu."

app = typer.Typer(
    help="Train image classifiers that resist adversarial examples, and measure them honestly.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (demo, train, evaluate, sweep, predict, export, report, study):
    app.command()(command)
app.command("list")(list_names)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"toughen {toughen.__version__}")
        raise typer.Exit


@app.callback()
def _global_options(
    context: typer.Context,
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
    debug: Annotated[
        bool, Option("--debug", help="Show the traceback of every error, and the warnings of other libraries.")
    ] = False,
) -> None:
    context.ensure_object(dict)["debug"] = debug
    take_over_process(debug)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output on Windows has a code page, which lacks the letters of many files and classes.
        sys.stdout.reconfigure(errors="backslashreplace")


def main() -> None:
    """Run the command line. A user's mistake is one sentence; any other error keeps its traceback."""
    options = {"debug": False}
    try:
        app(prog_name="toughen", obj=options)
    except ToughenError as error:
        _end_with(str(error), error, options["debug"])
    except RuntimeError as error:
        from toughen.utils.mps import is_out_of_memory  # it imports torch

        if not is_out_of_memory(error):
            raise
        _end_with(_FULL_GPU, error, options["debug"])


def _end_with(sentence: str, error: Exception, debug: bool) -> NoReturn:
    if debug:
        error.__suppress_context__ = False
        traceback.print_exception(error)
    else:
        print(sentence, file=sys.stderr)
    sys.exit(_EXIT_STATUS_OF_MISTAKES)
