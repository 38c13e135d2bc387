"""Settings for a whole process. Only the processes that toughen owns apply them, never a library call."""

import logging
import os
import sysconfig
import traceback
import warnings
from functools import cache
from pathlib import Path
from typing import Any

_TOUGHEN_AND_PYTHON = (str(Path(__file__).parents[1]) + os.sep, sysconfig.get_path("stdlib") + os.sep)
_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_DAY_SECONDS = 24 * 60 * 60


def is_library_file(filename: str) -> bool:
    """Return whether the file belongs to Python, to an installed package or to toughen, and not to the user."""
    is_generated = filename.startswith("<")
    is_installed = not _PACKAGE_FOLDERS.isdisjoint(Path(filename).parts)
    return is_generated or is_installed or filename.startswith(_TOUGHEN_AND_PYTHON)


def location_in_user_code(error: Exception) -> str | None:
    """Return "file:line" of the user's last statement on the way to `error`, or None if there is none."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not is_library_file(frame.filename):
            return f"{frame.filename}:{frame.lineno}"
    return None


class _QuietLogger(logging.Logger):
    """A logger that drops what other libraries log below the level of an error."""

    def handle(self, record: logging.LogRecord) -> None:
        is_ours = self.name == "toughen"
        if is_ours or record.levelno >= logging.ERROR or not is_library_file(record.pathname):
            super().handle(record)


def take_over_process(debug: bool = False) -> None:
    """Set up a process that toughen owns: the command line's, or a study's worker."""
    limit_hub_timeout()
    if not debug:
        _hide_library_warnings()


def limit_hub_timeout() -> None:
    """Shorten a timeout of the Hub's client that stands for "never". Past 24 days, each new connection overflows.

    Call it before huggingface_hub is imported, because that is when it reads the variable.
    """
    seconds = os.environ.get("HF_HUB_ETAG_TIMEOUT", "")
    if seconds.isdecimal() and int(seconds) > _DAY_SECONDS:
        os.environ["HF_HUB_ETAG_TIMEOUT"] = str(_DAY_SECONDS)


@cache
def _hide_library_warnings() -> None:
    """Hide the warnings of libraries, which a user cannot act on. Those about the user's own code still show.

    Call it before the libraries are imported, because that is when they make their loggers.
    """
    show_warning = warnings.showwarning

    def show_unless_from_library(message: Any, category: Any, filename: str, *location: Any) -> None:
        if not is_library_file(filename):
            show_warning(message, category, filename, *location)

    warnings.showwarning = show_unless_from_library  # type: ignore[assignment]
    logging.setLoggerClass(_QuietLogger)
