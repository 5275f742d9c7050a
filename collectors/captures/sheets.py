"""A profiler's CSV file, read by column name in blocks that parse in parallel."""

import csv
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pacsv

from opledger.core.errors import InputError

# How much of a file one thread reads at a time. Memory use grows with this times the number of threads.
BLOCK_BYTES = 16 * 2**20
MISSING = ("", "N/A", "NA", "n/a")

_MAX_THREADS = 8
# Parsing is twice as quick in pieces that fit the processor's cache.
_PARSE_BYTES = 2**19
# How many lines at the start of a file are searched for its header.
_MAX_TITLE_LINES = 20
_NUMBER = r"^[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?$"
_SYNONYMS = {
    "opname": "name",
    "optype": "type",
    "tasktype": "acceleratorcore",
    "taskstarttime(us)": "starttime(us)",
    "taskduration(us)": "duration(us)",
    "taskwaittime(us)": "waittime(us)",
    "blockdim": "blocknum",
    "mixblockdim": "mixblocknum",
}
_Result = TypeVar("_Result")


class Unreadable(InputError):
    """A file of a capture is damaged. An import stops at it, and a check reports it and goes on."""

    def __init__(self, path: Path, cause: str, line: int | None = None) -> None:
        self.place = f"{path}, line {line}" if line else str(path)
        self.cause = cause
        super().__init__(f"{self.place}: {cause}")


def require_content(path: Path) -> None:
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise Unreadable(path, f"cannot be read: {error.strerror}") from error
    if not start:
        raise Unreadable(path, "the file is empty; export the capture again")
    if start.startswith(b"version https://git-lfs"):
        raise Unreadable(path, "is a Git LFS pointer, not the data; run `git lfs pull`")


@lru_cache(maxsize=1024)
def column_key(header: str) -> str:
    """Normalises a header, so that a column has the same key in every dialect, letter case and spacing."""
    key = re.sub(r"[\s_]", "", header).lower()
    return _SYNONYMS.get(key, key)


def to_numbers(cells: pa.Array) -> pa.Array:
    """Text as float64: null where a value is missing, and NaN where it is not a number."""
    try:
        return pc.cast(cells, pa.float64())
    except pa.ArrowInvalid:
        cells = pc.utf8_trim_whitespace(cells)
        numbers = pc.cast(pc.if_else(pc.match_substring_regex(cells, _NUMBER), cells, "nan"), pa.float64())
        return pc.if_else(pc.is_in(cells, pa.array(MISSING)), None, numbers)


@dataclass(frozen=True)
class Sheet:
    """A CSV file whose header has been read. Its rows begin at the byte `body_offset`."""

    path: Path
    headers: tuple[str, ...]
    delimiter: str
    body_offset: int

    @classmethod
    def open(cls, path: Path, wanted: Iterable[str] = ()) -> "Sheet":
        """Finds a file's delimiter and header: the first line that has a `wanted` column, or else its first line."""
        require_content(path)
        keys = {column_key(name) for name in wanted}
        candidates, offset = [], 0
        try:
            with path.open(encoding="utf-8", newline="") as file:
                for _ in range(_MAX_TITLE_LINES):
                    line = file.readline(2**16)
                    offset += len(line.encode())
                    for delimiter in ",;\t|":
                        cells = next(csv.reader([line.removeprefix("\ufeff")], delimiter=delimiter), [])
                        candidates.append(cls(path, tuple(cell.strip() for cell in cells), delimiter, offset))
        except (UnicodeDecodeError, csv.Error) as error:
            raise Unreadable(
                path, "is not CSV text in UTF-8; use the profiler's file or save it as CSV UTF-8"
            ) from error
        return next((sheet for sheet in candidates if keys & set(map(column_key, sheet.headers))), candidates[0])

    def find(self, name: str) -> str | None:
        """This file's spelling of a column, or None if it has no such column."""
        found = [header for header in self.headers if column_key(header) == column_key(name)]
        if len(found) > 1:
            raise Unreadable(self.path, f"columns {' and '.join(found)} mean the same; remove one")
        return found[0] if found else None

    def blocks(self) -> Iterator["Block"]:
        size, start = self.path.stat().st_size, self.body_offset
        with self.path.open("rb") as file:
            while start < size:
                file.seek(start + BLOCK_BYTES)
                file.readline()
                end = min(file.tell(), size)
                yield Block(self, start, end)
                start = end


@dataclass(frozen=True)
class Block:
    """A byte range of a sheet that holds whole lines, and so can be parsed on its own."""

    sheet: Sheet
    start: int
    end: int

    def read(self, types: Mapping[str, pa.DataType]) -> dict[str, pa.Array]:
        """Parses the columns named in `types`. In a float64 column, a missing value is null and other text is NaN."""
        try:
            return self._parse(types)
        except pa.ArrowInvalid:
            numeric = [name for name, kind in types.items() if kind == pa.float64()]
        try:
            columns = self._parse({**types, **dict.fromkeys(numeric, pa.string())}, lenient=True)
        except pa.ArrowInvalid as error:
            raise self._diagnose(error) from error
        return columns | {name: to_numbers(columns[name]) for name in numeric}

    def ends_mid_line(self) -> bool:
        with self.sheet.path.open("rb") as file:
            file.seek(self.end - 1)
            return file.read(1) not in b"\r\n"

    def line_of(self, row: int) -> int:
        return [number for number, _ in self._lines()][row]

    def _parse(self, types: Mapping[str, pa.DataType], lenient: bool = False) -> dict[str, pa.Array]:
        with pa.OSFile(os.fsencode(self.sheet.path)) as file:
            file.seek(self.start)
            content = file.read_buffer(self.end - self.start)
        table = pacsv.read_csv(
            pa.BufferReader(content),
            pacsv.ReadOptions(column_names=self.sheet.headers, use_threads=False, block_size=_PARSE_BYTES),
            pacsv.ParseOptions(delimiter=self.sheet.delimiter, invalid_row_handler=_skip_blank if lenient else None),
            pacsv.ConvertOptions(column_types=types, include_columns=list(types), null_values=MISSING),
        )
        return {name: table[name].combine_chunks() for name in types}

    def _lines(self) -> Iterator[tuple[int, bytes]]:
        """The lines that are not empty, with their numbers in the file."""
        with self.sheet.path.open("rb") as file:
            before = sum(file.read(min(2**20, self.start - at)).count(b"\n") for at in range(0, self.start, 2**20))
            lines = file.read(self.end - self.start).splitlines()
        return ((number, line) for number, line in enumerate(lines, before + 1) if line.strip(b" "))

    def _diagnose(self, error: pa.ArrowInvalid) -> Unreadable:
        path, width = self.sheet.path, len(self.sheet.headers)
        for number, line in self._lines():
            try:
                count = len(next(csv.reader([line.decode()], delimiter=self.sheet.delimiter)))
            except (UnicodeDecodeError, csv.Error):
                return Unreadable(path, "is not CSV text in UTF-8; the file is damaged or in another encoding", number)
            if count != width:
                cause = "the file is truncated or was edited" if count < width else "a cell holds an unquoted separator"
                return Unreadable(path, f"has {count} of the header's {width} columns: {cause}", number)
        return Unreadable(path, f"is not valid CSV: {error}")


def _skip_blank(row: pacsv.InvalidRow) -> str:
    return "error" if row.text.strip(" ") else "skip"


def map_blocks(work: Callable[[Block], _Result], sheets: Sequence[Sheet]) -> Iterator[_Result]:
    """Applies `work` to every block in a thread pool, and yields the results in order.

    Only a few blocks are in memory at a time.
    """
    threads = min(pa.cpu_count(), _MAX_THREADS)
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[_Result]] = deque()
        for block in (block for sheet in sheets for block in sheet.blocks()):
            pending.append(pool.submit(work, block))
            if len(pending) > threads:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
