"""A capture's JSON files. Timelines reach gigabytes, so they are streamed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import ijson

from opledger.collectors.captures.sheets import Unreadable, require_content


def events(path: Path) -> Iterator[dict[str, Any]]:
    """Streams the events of a Chrome trace, which is a bare array or an object with `traceEvents`.

    Fractions are read as Decimal, so that a numeric `ts` keeps all of its digits.
    """
    require_content(path)
    with path.open("rb") as file:
        prefix = "traceEvents.item" if file.read(256).lstrip().startswith(b"{") else "item"
        file.seek(0)
        try:
            yield from (event for event in ijson.items(file, prefix) if isinstance(event, dict))
        except (ijson.JSONError, UnicodeDecodeError) as error:
            problem = str(error).splitlines()[0][:100]
            raise Unreadable(path, f"is truncated or not valid JSON ({problem}); export the capture again") from error


def read_json(path: Path | None) -> dict[str, Any]:
    """A small JSON object, or an empty one where the capture has no such file."""
    if path is None:
        return {}
    require_content(path)
    try:
        return mapping(json.loads(path.read_bytes()))
    except ValueError as error:
        raise Unreadable(path, f"is truncated or not valid JSON ({error})") from error


def mapping(value: object) -> dict[str, Any]:
    """Returns `value` if it is a JSON object, or else an empty one. Profiler versions differ in what they write."""
    return value if isinstance(value, dict) else {}
