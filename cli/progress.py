"""The steps' log records, shown on stderr, with a bar for those that carry progress."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opledger.cli.output import log


class _Handler(logging.Handler):
    def __init__(self, bar: Progress) -> None:
        super().__init__()
        self._bar, self._task, self._tenths = bar, bar.add_task("starting", total=None), -1

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "progress"):
            log.print(record.getMessage())
            return
        done, total = record.progress
        self._bar.update(self._task, description=record.getMessage(), completed=done, total=total)
        # A log file gets a line for each tenth instead of a bar.
        if not log.is_terminal and (tenths := 10 * done // max(total, 1)) > self._tenths:
            self._tenths = tenths
            log.print(f"{record.getMessage()} {done}/{total}")


@contextmanager
def showing_progress() -> Iterator[None]:
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    logger = logging.getLogger("opledger")
    with Progress(*columns, console=log, transient=True, disable=not log.is_terminal, refresh_per_second=2) as bar:
        handler = _Handler(bar)
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(handler)
