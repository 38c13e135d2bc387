"""What the user sees while waiting. All of it goes to standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_SECONDS_BETWEEN_LOG_LINES = 60.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(line: str, shown: bool = True) -> None:
    """Print `line` to standard error, if `shown`."""
    if shown:
        console.print(line)


@contextmanager
def progress_bar(title: str, total: float, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Show a progress bar, and yield a function that advances it. A log file gets a line a minute in its place.

    Args:
        title: The words before the bar.
        total: The amount of work, in the units that the function is given.
        shown: If false, nothing is printed.
    """
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeRemainingColumn(),
        TextColumn("left"),
        console=console,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=600,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal),
    ) as bar:
        task = bar.add_task(title, total=total)
        logged_at = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal logged_at
            bar.advance(task, amount)
            if console.is_terminal or time.monotonic() - logged_at <= _SECONDS_BETWEEN_LOG_LINES:
                return
            logged_at = time.monotonic()
            state = bar.tasks[0]
            if state.time_remaining:
                left = timedelta(seconds=state.time_remaining)
                say(f"{title}: {state.percentage:.0f}%, {left} left", shown)

        yield advance
