"""The progress bar of long commands."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def progress_bar(unit: str, count: Callable[[], int | None]) -> Iterator[Callable[[int], None]]:
    """Yield a function that takes the amount done. Off a terminal, nothing is counted or shown."""
    if not sys.stderr.isatty():
        yield lambda done: None
        return

    from rich import progress
    from rich.console import Console

    with progress.Progress(
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn(unit, markup=False),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        refresh_per_second=4,
        transient=True,
    ) as bar:
        task = bar.add_task("", total=count())
        yield lambda done: bar.update(task, completed=done)
