"""The progress bar of long commands, and the lines that they print on the way."""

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
        redirect_stdout=sys.stdout.isatty(),  # or what is piped would go to the terminal
    ) as bar:
        task = bar.add_task("", total=None, start=False)  # it pulses while the input is read
        bar.update(task, total=count())

        def update(done: int) -> None:
            bar.start_task(task)
            bar.update(task, completed=done)

        yield update


@contextmanager
def share_bar(unit: str = "%") -> Iterator[Callable[[float], None]]:
    """As `progress_bar`, for work that reports the share that is done."""
    with progress_bar(unit, lambda: 100) as progress:
        yield lambda share: progress(int(100 * share))


def say(line: str) -> None:
    """Print a line at once, also into a pipe."""
    print(line, flush=True)
