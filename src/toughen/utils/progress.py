"""What the user sees while waiting. All of it goes to standard error."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn

_LOG_FILE_INTERVAL = 60.0

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def say(line: str, shown: bool = True) -> None:
    if shown:
        console.print(line)


@contextmanager
def progress_bar(title: str, total: float, shown: bool = True) -> Iterator[Callable[[float], None]]:
    """Yield a function that advances the bar. A log file gets a line a minute in its place."""
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    with Progress(
        *columns,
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
        logged = time.monotonic()

        def advance(amount: float) -> None:
            nonlocal logged
            bar.advance(task, amount)
            if not console.is_terminal and time.monotonic() - logged > _LOG_FILE_INTERVAL:
                logged, state = time.monotonic(), bar.tasks[0]
                if state.time_remaining:
                    left = timedelta(seconds=state.time_remaining)
                    say(f"{title}: {state.percentage:.0f}%, {left} left", shown)

        yield advance
