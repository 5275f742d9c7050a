"""What a worker and its agent tell each other, as JSON lines in files of the worker's directory.

The worker reports events in its journal, which the agent relays to the supervisor. The agent hands it orders, which are
batches of cases. Neither ever waits for the other to read, and files also reach a worker that a profiler has started.
"""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

JOURNAL_FILE = "journal.jsonl"
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|MemoryError|bad_alloc", re.IGNORECASE)
# A byte in the named pipe announces each order, so that a waiting worker uses no processor time.
_ORDERS_FILE, _ORDERS_PIPE = "orders.jsonl", "orders.pipe"


class Journal:
    def __init__(self, directory: Path) -> None:
        self._path = directory / JOURNAL_FILE

    def report(self, event: str, **facts: Any) -> None:
        _append(self._path, {"event": event, **facts})


class OrderSender:
    def __init__(self, directory: Path) -> None:
        self._path = directory / _ORDERS_FILE
        self._path.touch()
        os.mkfifo(directory / _ORDERS_PIPE, 0o600)
        # Opening it for reading too keeps this from waiting for the worker.
        self._pipe = os.open(directory / _ORDERS_PIPE, os.O_RDWR)

    def send(self, order: Any) -> None:
        """The order None tells the worker to end."""
        _append(self._path, order)
        os.write(self._pipe, b".")

    def close(self) -> None:
        os.close(self._pipe)


def orders_in(directory: Path) -> Iterator[dict[str, Any]]:
    """The worker's orders, each as it arrives, until it is told to end."""
    with (directory / _ORDERS_PIPE).open("rb", buffering=0) as pipe, (directory / _ORDERS_FILE).open("rb") as file:
        while pipe.read(1) and (order := json.loads(file.readline())):
            yield order


def _append(path: Path, message: Any) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps(message) + "\n")
