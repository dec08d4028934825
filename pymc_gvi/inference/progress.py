"""A progress bar like PyMC's, which appears only once a fit has taken a while."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import monotonic

from pymc.progress_bar import default_progress_theme
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.theme import Theme

DELAY_SECONDS = 1.0


@contextmanager
def progress_bar(
    title: str, enabled: bool, theme: Theme | None = None
) -> Iterator[Callable[[str], None]]:
    """Give a function to call after each step, with a note on it."""
    started = monotonic()
    progress = Progress(
        TextColumn(title),
        BarColumn(),
        TextColumn("step {task.completed}, {task.fields[note]}"),
        TimeElapsedColumn(),
        console=Console(theme=theme or default_progress_theme),
    )
    task = progress.add_task("", total=None, note="")

    with ExitStack() as stack:

        def advance(note: str) -> None:
            progress.update(task, advance=1, note=note)
            if enabled and not progress.live.is_started and monotonic() - started > DELAY_SECONDS:
                stack.enter_context(progress)

        yield advance
        progress.update(task, total=progress.tasks[0].completed)
