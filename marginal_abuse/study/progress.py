"""How far a study has come: a bar on a terminal, and a line for each run anywhere."""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

logger = logging.getLogger(__name__)


class Tally:
    """Counts runs. The time left is at the pace of those that this call has trained."""

    def __init__(self, bar: Progress, total: int) -> None:
        self._bar, self._task = bar, bar.add_task("", total=total)
        self._total, self._done, self._trained = total, 0, 0
        self._started = time.monotonic()

    def skip(self, count: int) -> None:
        """Count runs that need no training."""
        self._done += count
        self._bar.update(self._task, completed=self._done)

    def add(self, message: str, failed: bool) -> None:
        self._trained += 1
        self.skip(1)
        seconds = (time.monotonic() - self._started) / self._trained * (self._total - self._done)
        left = f"about {timedelta(seconds=round(seconds))} left"
        self._bar.update(self._task, description=left)
        level = logging.WARNING if failed else logging.INFO
        logger.log(level, "[%d/%d, %s] %s", self._done, self._total, left, message)


@contextmanager
def tallying(total: int) -> Iterator[Tally]:
    with Progress(
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TextColumn("{task.description}"),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        transient=True,
        refresh_per_second=1,
    ) as bar:
        yield Tally(bar, total)
