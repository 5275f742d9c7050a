"""The steps' log records, shown on stderr, with a bar for those that carry progress."""

import logging
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from opledger.cli.output import log


class _Handler(logging.Handler):
    def __init__(self, bar: Progress, hide_repeats: bool) -> None:
        super().__init__()
        # How often each warning came, whatever its numbers were.
        self._hide_repeats, self._warnings = hide_repeats, Counter[str]()
        self._bar, self._task, self._tenths = bar, bar.add_task("starting", total=None), -1

    @property
    def hidden(self) -> int:
        return self._warnings.total() - len(self._warnings)

    def emit(self, record: logging.LogRecord) -> None:
        if self._hide_repeats and record.levelno == logging.WARNING:
            self._warnings[words := re.sub(r"\d+", "", record.getMessage())] += 1
            if self._warnings[words] > 1:
                return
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
def showing_progress(hide_repeats: bool = False) -> Iterator[None]:
    """`hide_repeats` shows each warning once. It is for a command that has `--verbose`."""
    columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    logger = logging.getLogger("opledger")
    with Progress(*columns, console=log, transient=True, disable=not log.is_terminal, refresh_per_second=2) as bar:
        handler = _Handler(bar, hide_repeats)
        logger.addHandler(handler)
        logger.setLevel(logging.DEBUG)
        logger.propagate = False
        try:
            yield
        finally:
            logger.removeHandler(handler)
            if handler.hidden:
                log.print(f"repeated warnings hidden: {handler.hidden}; --verbose shows them", style="yellow")
