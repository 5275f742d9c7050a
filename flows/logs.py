"""The steps' log lines, sent to the Prefect run in which they are written."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from prefect.context import FlowRunContext
from prefect.logging.handlers import APILogHandler


class _Handler(APILogHandler):
    """Sends log records to Prefect. Progress is logged after every case, and sent only at each tenth of the total."""

    _tenths = -1

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress"):
            done, total = record.progress
            if (tenths := 10 * done // max(total, 1)) != self._tenths:
                self._tenths, message = tenths, f"{record.getMessage()} {done}/{total}"
                record = logging.LogRecord(record.name, logging.INFO, record.pathname, record.lineno, message, (), None)
        if record.levelno >= logging.INFO and FlowRunContext.get():
            super().emit(record)


@contextmanager
def run_logs() -> Iterator[None]:
    logger, handler = logging.getLogger("opledger"), _Handler()
    logger.setLevel(logging.DEBUG)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
