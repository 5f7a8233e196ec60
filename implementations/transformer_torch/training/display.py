"""What training shows on standard error."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn


class Display:
    """A bar at a terminal, with messages above it; elsewhere the messages alone."""

    def __init__(self, *, quiet: bool) -> None:
        console = Console(
            stderr=True, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        self._bar = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            "{task.description}",
            console=console,
            transient=True,
            refresh_per_second=1,
            disable=not console.is_terminal,
        )
        self._task = self._bar.add_task("", total=1)

    def say(self, message: str) -> None:
        self._bar.console.print(message)

    def advance(self, spent: float, status: str) -> None:
        self._bar.update(self._task, completed=spent, description=status)

    @contextmanager
    def showing_bar(self) -> Iterator[None]:
        with self._bar:
            yield
