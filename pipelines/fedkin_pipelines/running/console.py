"""Progress and notices, on stderr."""

import sys
import time
from typing import Any, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)

LINE_SECONDS = 5.0


class Reporter:
    """Bars on a terminal; in a log, a line now and then. A notice is given once."""

    def __init__(self, quiet: bool = False) -> None:
        self.console = Console(
            file=sys.stderr, quiet=quiet, markup=False, highlight=False, emoji=False, soft_wrap=True
        )
        columns = (
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
        )
        self._bars = Progress(
            *columns,
            TimeRemainingColumn(),
            console=self.console,
            transient=True,
            refresh_per_second=4,
        )
        self._tasks: dict[str, TaskID] = {}
        self._said: set[str] = set()
        self._last_line = time.monotonic()

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self._bars.start()
        return self

    def __exit__(self, *_: Any) -> None:
        if self.console.is_terminal:
            self._bars.stop()

    def say(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.console.print(text)

    def note(self, notice: str) -> None:
        self.say(f"Note: {notice}")

    def progress(self, run: str, done: int, total: int) -> None:
        if run not in self._tasks:
            self._tasks[run] = self._bars.add_task(run, total=total)
        self._bars.update(self._tasks[run], completed=done)
        if (
            done
            and not self.console.is_terminal
            and time.monotonic() - self._last_line > LINE_SECONDS
        ):
            self._last_line = time.monotonic()
            self.console.print(f"{run}: round {done} of {total}")

    def end(self, run: str, text: str) -> None:
        if run in self._tasks:
            self._bars.remove_task(self._tasks.pop(run))
        self.say(f"{run}: {text}")
