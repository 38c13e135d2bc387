"""What the user sees while waiting. All of it goes to standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

_SECONDS_TO_FIRST_LOG_LINE = 5.0
_MOST_SECONDS_BETWEEN_LOG_LINES = 60.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(line: str, shown: bool = True) -> None:
    """Print `line` to standard error, if `shown`."""
    if shown:
        console.print(line)


@contextmanager
def progress_bar(title: str, total: float, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Show a progress bar with the time left, and yield a function that advances it.

    A log file gets lines in its place: the first after 5 seconds, and then ever fewer, down to one a minute.

    Args:
        title: The words before the bar.
        total: The amount of work, in the units that the function is given.
        shown: If false, nothing is printed.
    """
    with Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TextColumn("{task.fields[left]} left"),
        console=console,
        transient=True,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=not (shown and console.is_terminal),
    ) as bar:
        task = bar.add_task(title, total=total, left="-:--:--")
        time_left = _TimeLeft(total)
        pause = _SECONDS_TO_FIRST_LOG_LINE
        logged_at = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal pause, logged_at
            bar.advance(task, amount)
            left = time_left.at(bar.tasks[0].completed)
            if left is None:
                return
            bar.update(task, left=left)
            if left and not console.is_terminal and time.monotonic() - logged_at >= pause:
                say(f"{title}: {bar.tasks[0].percentage:.0f}%, {left} left", shown)
                pause = min(2 * pause, _MOST_SECONDS_BETWEEN_LOG_LINES)
                logged_at = time.monotonic()

        yield advance


class _TimeLeft:
    """Extrapolates from all the work but its first piece, which includes warming up.

    rich looks only at the last minutes, which misleads if the work done is an estimate that gets corrected.
    """

    def __init__(self, total: float) -> None:
        self._total = total
        self._first: tuple[float, float] | None = None  # the time, and the work done by then

    def at(self, done: float) -> timedelta | None:
        """Return the time left now that `done` is done, or None if it cannot be told yet."""
        now = time.monotonic()
        self._first = self._first or (now, done)
        started_at, done_at_start = self._first
        if done <= done_at_start:
            return None
        seconds = (now - started_at) * max(self._total - done, 0) / (done - done_at_start)
        return timedelta(seconds=round(seconds))
