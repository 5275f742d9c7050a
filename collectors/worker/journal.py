"""The worker's journal: a line for each event, which the agent relays to the supervisor."""

import json
import re
from pathlib import Path
from typing import Any

FILE_NAME = "journal.jsonl"
OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|MemoryError|bad_alloc", re.IGNORECASE)


class Journal:
    def __init__(self, directory: Path) -> None:
        self._path = directory / FILE_NAME

    def report(self, event: str, **facts: Any) -> None:
        with self._path.open("a", encoding="utf-8") as file:
            file.write(json.dumps({"event": event, **facts}) + "\n")
