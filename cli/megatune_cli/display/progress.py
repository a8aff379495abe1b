"""Progress bars."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress

from megatune_cli.display import units
from megatune_cli.display.console import err, note


@contextmanager
def transfer_bar(doing: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the bytes done so far. A log file gets one line in place of the bar."""
    note(f"{doing} ({units.size(total)})", "dim")
    bar = progress.Progress(
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(),
        console=err,
        transient=True,
        redirect_stdout=False,
        disable=not err.is_interactive,
    )
    task = bar.add_task(doing, total=total)
    with bar:
        yield lambda done: bar.update(task, completed=done)
