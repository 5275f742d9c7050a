"""Reading any database directory the way the simulator does, into tables with the ledger's column names."""

import csv
import hashlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pydantic import ConfigDict, Field, PositiveInt

from opledger.core.collective import SIZES, TABLE_COLUMNS, is_collective
from opledger.core.errors import InputError
from opledger.documents.strict_yaml import Document, Schema
from opledger.simulators.tensorcast.database.kernel_tables import AVERAGE, CELL_COLUMNS, PROFILING_AVERAGE
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME, for_json
from opledger.simulators.tensorcast.mapping.readers import reading_of
from opledger.simulators.tensorcast.mapping.respelled import COPY, MEASURED, MEDIAN, copy_tables
from opledger.simulators.tensorcast.mapping.rules.builtin import Overheads
from opledger.simulators.tensorcast.mapping.rules.user import MappingEntry, Policy
from opledger.simulators.tensorcast.mapping.rules.vocabulary import POLICIES
from opledger.storage.snapshots import require_intact

# The simulator takes a row's time from the first of these columns that holds a positive number.
DURATIONS = [AVERAGE, PROFILING_AVERAGE, "Duration(us)"]
CUT_SHORT = "the last line lacks cells or a line ending, so the file may be truncated; if it is whole, end the line"
# The columns by which the simulator finds a collective's row. The older reader ignores the dtype.
COLLECTIVE_KEY = SIZES
# The columns of a kernel's table, other than a case's, that an import reads or that a publication writes anew.
_KNOWN_COLUMNS = re.compile(
    r"OP State|Accelerator Core|(Profiling Average|MicroBench|Average) .*|(Profiling (Median|Std) |Median |Measured )?"
    r"Duration\(us\)|Spread|Samples|Cache|Source|Run ID|Measured (Output )?Data Types|Launched Kernels|Respelled|"
    r"Engine Overhead\(us\)|Unnamed: \d+"
)
# `Runtime` columns that only describe a row: they say where it came from, or repeat its shapes.
_DESCRIPTIVE = re.compile(r"case_id|metadata_completeness|source_profile|.*_shape|.*_shapes_raw")
# `Runtime` columns that hold a list of integers, even where a cell has only one.
_LISTS = re.compile(r"_values$|_valid_blocks$|_shape$")


class NotFetched(InputError):
    """A table is a Git LFS pointer."""


class _Respelled(Schema):
    model_config = ConfigDict(extra="allow")

    sources: list[str] = Field(alias="from")
    total_us: float | None = None


class _MappingFile(Schema):
    model_config = ConfigDict(extra="allow")

    operator_mappings: dict[str, MappingEntry]
    communication_data_ref: str | None = None
    grid_shape: list[PositiveInt] | None = None
    torch_npu_reference: dict[str, dict[str, Any]] | None = None
    latency_policy: Policy | None = None
    query_selection_policy: Policy | None = None
    interpolation_policy: Policy | None = None
    dispatch_overhead_us: Overheads | None = None
    respelled: dict[str, _Respelled] | None = None
    withheld: list[str] | None = None


@dataclass(frozen=True)
class DatabaseDirectory:
    """One stack's directory, with the contents of its op_mapping.yaml."""

    directory: Path
    mapping: dict[str, Any]

    @classmethod
    def open(cls, directory: Path, edited_too: bool = False) -> "DatabaseDirectory":
        """Raises DamagedSnapshot if the directory is in a snapshot and differs from what was published."""
        if not edited_too:
            require_intact(directory)
        document = Document.read(directory / FILE_NAME)
        document.validate(_MappingFile)
        database = cls(directory, document.data)
        if not edited_too:
            require_intact(database.communication_directory)
        return database

    @property
    def communication_directory(self) -> Path:
        return self.directory / (self.mapping.get("communication_data_ref") or ".")

    def tables(self) -> dict[str, Path]:
        """The file of each kernel's measurements. Tables that hold only re-spelled copies are left out."""
        copies = copy_tables(self.mapping)
        beside = {path.stem: path for path in sorted(self.directory.glob("*.csv")) if path.stem not in copies}
        shared = sorted(self.communication_directory.glob("hcom_*.csv"))
        return beside | {path.stem: path.resolve() for path in shared}

    def sheet(self, path: Path) -> "Sheet":
        """Reads one of the `tables`. Under an unknown mode or key, it may do without the usual columns."""
        return Sheet.read(path, shapeless=bool(reading_of(self.mapping, path.stem).unknown))

    def answers_digest(self) -> str:
        """A checksum of all that decides the simulator's answers: the tables, the entries and the policies."""
        rules = {key: self.mapping.get(key) for key in ("operator_mappings", "grid_shape", *POLICIES)}
        # An adopted entry may have numbers beside text as keys, which can be sorted only once all are text.
        plain = json.loads(json.dumps(for_json(rules)))
        digest = hashlib.sha256(json.dumps(plain, sort_keys=True).encode())
        for path in self.tables().values():
            digest.update(path.read_bytes())
        return digest.hexdigest()[:12]


@dataclass(frozen=True)
class Sheet:
    """One CSV, with its cells as text.

    `latency` is the time in microseconds that the simulator takes from each row, or NaN if the row has none.
    `preference` is the index in DURATIONS of the column that it comes from. Among equal rows, the lowest wins.
    `respelled` marks the rows that answer only through copies. The copies themselves are left out of the sheet,
    and `copied_us` has their times.
    """

    path: Path
    cells: pd.DataFrame
    latency: np.ndarray
    preference: np.ndarray
    respelled: np.ndarray
    copied_us: np.ndarray

    @classmethod
    def read(cls, path: Path, shapeless: bool = False) -> "Sheet":
        try:
            cells = pd.read_csv(path, dtype=str, keep_default_na=False, skip_blank_lines=True).fillna("")
        except pd.errors.EmptyDataError:
            raise InputError(f"{path} is empty, and the simulator raises on it; delete it") from None
        except (pd.errors.ParserError, UnicodeDecodeError) as error:
            cause = " ".join(str(error).split())
            raise InputError(f"{path} is not the comma-separated UTF-8 that the simulator reads: {cause}") from None
        if cells.columns[0].startswith("version https://git-lfs"):
            raise NotFetched(f"{path} is a Git LFS pointer, not the table; run `git lfs pull`")
        tensors = () if shapeless else ("Input Shapes", "Input Data Types")
        needed = ("message_bytes", "num_devices") if is_collective(path.stem) else tensors
        absent = [name for name in needed if name not in cells] + [AVERAGE] * cells.columns.intersection(
            DURATIONS
        ).empty
        if absent:
            raise InputError(
                f"{path} has no column {absent[0]!r}: the simulator needs the exact names, separated by commas, "
                f"on the first line, which here starts with {cells.columns[0][:60]!r}"
            )
        copied_us = np.zeros(0)
        if COPY in cells:
            copied_us = np.fmax(numbers(cells, AVERAGE), numbers(cells, MEDIAN))[cells[COPY] != ""]
            cells = cells[cells[COPY] == ""].reset_index(drop=True)
        times = np.column_stack([numbers(cells, name) for name in DURATIONS])
        respelled = (numbers(cells, MEASURED) > 0) & ~(times > 0).any(axis=1)
        times[respelled, 0] = numbers(cells, MEASURED)[respelled]
        usable = np.isfinite(times) & (times > 0)
        preference = usable.argmax(axis=1)
        latency = np.where(usable.any(axis=1), times[np.arange(len(cells)), preference], np.nan)
        return cls(path, cells, latency, preference, respelled, copied_us)

    def cut_columns(self) -> list[str]:
        """The columns that the last row may have lost, if the file ends before that row does."""
        text = self.path.read_text(encoding="utf-8")
        last = next(csv.reader([text.rstrip().rpartition("\n")[2][: csv.field_size_limit()]]))
        whole = len(last) - (not text.endswith("\n"))
        return list(self.cells.columns[whole:]) if len(self.cells) and any(last) else []

    def place(self, row: int) -> str:
        """The file and line of a row. Rows count from 0, and line 1 is the header."""
        return f"{self.path}:{row + 2}"

    def kernel_rows(self) -> pa.Table:
        """Each row's `position`, its shape, dtype and format cells, and its `Runtime` columns as JSON in `attrs`."""
        columns: dict[str, Any] = {"position": np.arange(len(self.cells))}
        for heading, name in CELL_COLUMNS.items():
            cells = self.cells[heading] if heading in self.cells else pd.Series([""] * len(self.cells), dtype=str)
            columns[name] = pa.array(cells.str.replace(r'[\s"]', "", regex=True), pa.string())
        columns["attrs"] = pa.array(list(self._attributes()), pa.string())
        return pa.table(columns)

    def attribute_columns(self) -> dict[str, str]:
        """The headings that stand for attributes, each with its attribute's name."""
        unprefixed = {"avg_seq_len": "avg_seq_len", "EP Size": "ep_size"}
        names = {heading: name for heading, name in unprefixed.items() if heading in self.cells}
        return names | {
            heading: heading.removeprefix("Runtime ")
            for heading in self.cells.columns
            if heading.startswith("Runtime ")
        }

    def other_columns(self) -> list[str]:
        """The headings that mean nothing to opledger."""
        known = TABLE_COLUMNS if is_collective(self.path.stem) else (*CELL_COLUMNS, *self.attribute_columns())
        return [name for name in self.cells.columns if name not in known and not _KNOWN_COLUMNS.fullmatch(name)]

    def _attributes(self) -> Iterator[str]:
        names = self.attribute_columns()

        @cache
        def as_json(*texts: str) -> str:
            cells = zip(names.values(), map(str.strip, texts), strict=True)
            attrs = {name: _value(name, text) for name, text in cells if text}
            return json.dumps(attrs, sort_keys=True, separators=(",", ":"))

        return (as_json(*texts) for texts in self.cells[list(names)].to_numpy().tolist())


def without_descriptions(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """A row's attributes, less those that only describe it. Rows that differ in no others are one measurement."""
    return {name: value for name, value in attrs.items() if not _DESCRIPTIVE.fullmatch(name)}


def numbers(cells: pd.DataFrame, heading: str) -> np.ndarray:
    """A column as floats, with NaN where a cell is not a number or the column is absent."""
    if heading not in cells:
        return np.full(len(cells), np.nan)
    return np.asarray(pd.to_numeric(cells[heading], errors="coerce"), float)


def _value(name: str, text: str) -> Any:
    if re.fullmatch(r"-?\d+([,;]\s*-?\d+)*" if _LISTS.search(name) else r"-?\d+(,\s*-?\d+)+", text):
        return [int(item) for item in re.split("[,;]", text)]
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    if re.fullmatch(r"-?\d+(\.\d*)?(e[-+]?\d+)?", text) and math.isfinite(number := float(text)):
        return int(number) if number.is_integer() else number
    return text
