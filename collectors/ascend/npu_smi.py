"""The output of `npu-smi info`, read by its headers, which differ between chips and releases.

It has a table of chips, with two lines for each, and then a table of processes.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

# One cell of a header holds several labels. They end at a unit, or at two spaces.
_BETWEEN_LABELS = re.compile(r"(?<=\))\s+|\s{2,}")


@dataclass(frozen=True)
class Chip:
    """One device. `physical_id` is its number on the host, which a container's own numbering does not change.

    `memory_mb` is what is in use and the total, if the table gives them.
    """

    card: int
    number: int
    physical_id: int
    health: str
    memory_mb: tuple[int, int] | None


@dataclass(frozen=True)
class Process:
    """`chip` is its number on the card, or None where a card is not divided."""

    card: int
    chip: int | None
    id: str
    name: str


def chips_in(text: str) -> list[Chip]:
    """The chips in the order of their logical ids. There are none if any cannot be read."""
    lines = _lines(text.partition("Process id")[0].rpartition("\n")[0] if "Process id" in text else text)
    start = next((at for at, cells in enumerate(lines) if "Health" in cells), len(lines))
    header, body = lines[start : start + 2], lines[start + 2 :]
    try:
        pairs = zip(body[::2], body[1::2], strict=True)
        rows = [_named(header[0], first) | _named(header[1], second) for first, second in pairs]
        places = [(int(row["NPU"]), int(row.get("Chip", 0))) for row in rows]
        on_a_card = 1 + max((number for _, number in places), default=0)
        return [
            Chip(card, number, int(row.get("Phy-ID", card * on_a_card + number)), row["Health"], _memory_mb(row))
            for row, (card, number) in zip(rows, places, strict=True)
        ]
    except (KeyError, ValueError):
        return []


def processes_in(text: str) -> list[Process] | None:
    """The processes that use the chips, or None if their table is absent or cannot be read."""
    lines = _lines(text)
    start = next((at for at, cells in enumerate(lines) if "Process id" in cells), len(lines))
    if not (body := lines[start + 1 :]):
        return None
    try:
        rows = [_named(lines[start], cells) for cells in body if not cells[0].startswith("No running processes")]
        return [
            Process(
                int(row["NPU"]), int(row["Chip"]) if "Chip" in row else None, row["Process id"], row["Process name"]
            )
            for row in rows
        ]
    except (KeyError, ValueError):
        return None


def idle_cards(text: str) -> set[int]:
    """The cards of which the table of processes says that they have none."""
    return set(map(int, re.findall(r"No running processes found in NPU\s+(\d+)", text)))


def _lines(text: str) -> list[list[str]]:
    rows = (line.strip() for line in text.splitlines() if line.lstrip().startswith("|"))
    return [[cell.strip() for cell in row[1:].removesuffix("|").split("|")] for row in rows]


def _named(header: Sequence[str], cells: Sequence[str]) -> dict[str, str]:
    """A line's values by their labels. A cell whose values do not match its labels one for one gives none."""
    named: dict[str, str] = {}
    for heading, cell in zip(header, cells, strict=True):
        labels = _BETWEEN_LABELS.split(heading.replace("NPU ID", "NPU"))
        values = re.sub(r"\s*/\s*", "/", cell).split() if labels[1:] else [cell]
        named |= zip(labels, values, strict=True) if len(labels) == len(values) else ()
    return named


def _memory_mb(row: dict[str, str]) -> tuple[int, int] | None:
    """A chip with HBM shows 0/0 as its other memory."""
    found = re.fullmatch(r"(\d+)\s*/\s*([1-9]\d*)", row.get("HBM-Usage(MB)") or row.get("Memory-Usage(MB)", ""))
    return (int(found[1]), int(found[2])) if found else None
