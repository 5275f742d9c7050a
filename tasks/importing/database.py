"""Adopting an existing database: its rows go into the ledger, and its mapping into the store's rules."""

import hashlib
import math
import re
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.core.gate import SKEWED
from opledger.core.hardware import Peak, declared_peak, grid_of
from opledger.core.measurement import Measurement, Provenance, Source, new_run_id
from opledger.core.stack import Stack
from opledger.core.statistics import Reported
from opledger.documents.strict_yaml import Document
from opledger.simulators.tensorcast.database.kernel_tables import PROFILING_AVERAGE
from opledger.simulators.tensorcast.database.origins import with_origins
from opledger.simulators.tensorcast.database.reader import DURATIONS, DatabaseDirectory, Sheet, numbers
from opledger.simulators.tensorcast.database.rows import Row, read_sheets, rows_of
from opledger.simulators.tensorcast.database.verify import verify
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME
from opledger.simulators.tensorcast.mapping.readers import Reading, reading_of
from opledger.simulators.tensorcast.mapping.rules.adoption import adopt_rules
from opledger.simulators.tensorcast.matching.keys import Lookup, keys_of, lookup_of, readable
from opledger.storage import ledger
from opledger.storage.store import Store
from opledger.tasks.importing.as_written import as_written
from opledger.tasks.importing.checks import (
    destination_findings,
    gate_findings,
    gated,
    no_later_than_now,
    version_findings,
)
from opledger.tasks.importing.record import (
    ImportResult,
    content_digest,
    earlier_imports,
    importing,
    record_import,
    still_retracted,
)

# A row of our own database names its run. If that run is retracted, the adopted copy falls with it.
_TEXTS = {"Accelerator Core": "core_type", "OP State": "op_state", "Run ID": "counted_in"}
_COUNTER_PREFIXES: dict[Source, tuple[str, ...]] = {
    "database": ("MicroBench ", "Average "),
    "profile": ("Profiling Average ",),
}


@dataclass
class Adoption(ImportResult):
    """`rows` counts the rows of the database's tables. `unpublishable` counts ledger rows."""

    path: str = ""
    tables: int = 0
    rows: int = 0

    def summary(self) -> Iterator[str]:
        adopted = f"adopted {self.rows:,} rows of {self.tables} tables, and their mapping; {self.outlook}"
        yield adopted if self.run_id else f"already imported: {self.path}"


def import_database(
    store: Store, stack: Stack, directory: Path, grid: Sequence[int] | None = None, peak: Peak | None = None
) -> Adoption:
    """Records all of a database, or nothing if a table is unreadable. `grid` goes before its mapping's own."""
    database, result = DatabaseDirectory.open(directory), Adoption(str(stack), path=str(directory))
    peak = peak or declared_peak(stack.device)
    result.findings += (*_check_claims(store, stack, database, grid), *destination_findings(stack, grid, peak))
    sheets = read_sheets(database, result.findings)
    grid = grid_of(stack.device, grid or database.mapping.get("grid_shape"))
    files = [directory / FILE_NAME, *(sheet.path for sheet in sheets.values())]
    digests = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}
    collected_ns, doubts, rows = _collected_ns(database, result.findings), list[Finding](), 0
    measurements: list[Measurement] = []
    for lookup in {lookup_of(kernel, database.mapping): None for kernel in sheets}:
        reading = reading_of(database.mapping, *lookup.kernels)
        tables = [_Table(sheets[kernel], grid, reading) for kernel in lookup.kernels if kernel in sheets]
        rows += sum(len({row.position for row in table.rows}) for table in tables)
        doubts += (finding for table in tables for finding in table.caveats(lookup))
        measurements += _measurements(tables, lookup, database.mapping, collected_ns)
    measurements = gated(measurements, peak, database.mapping)
    content = content_digest(measurements, (database.mapping, grid))
    with importing(store):
        earlier = [manifest for manifest in earlier_imports(store, stack) if "database" in manifest]
        last = [manifest for manifest in earlier if "retracted" not in manifest][-1:]
        same = [each for each in earlier if each.get("content") == content and ("retracted" in each or each in last)]
        # An earlier release kept only the files' digests, and held back less.
        if last and "content" not in last[0] and last[0]["database"] == digests:
            advice = f"; run {last[0]['run_id']} published them, so retract that and import again"
            held = gate_findings(measurements, str(directory))
            result.findings += (replace(each, message=each.message + advice) for each in held)
            return result
        if same:
            result.findings += still_retracted(same, str(directory))
            return result
        if not measurements:
            doubts.append(Finding("file", "warning", "holds no rows, only a mapping", str(directory)))
        result.run_id, result.tables, result.rows = new_run_id(), len(sheets), rows
        result.count(measurements)
        result.findings += (*doubts, *gate_findings(measurements, str(directory)), *_faults(directory))
        result.findings += adopt_rules(store.rules(stack), stack, database.mapping, str(directory / FILE_NAME))
        table = ledger.to_table(stack, result.run_id, measurements, Provenance(grid=grid))
        receipts = {"database": digests, "content": content, "collected_ns": collected_ns}
        record_import(store, stack, result, receipts, table)
    return result


def _check_claims(
    store: Store, stack: Stack, database: DatabaseDirectory, grid: Sequence[int] | None
) -> Iterator[Finding]:
    """Holds what the mapping says of itself against what the user says."""
    directory, mapping = database.directory, database.mapping
    if directory.resolve().is_relative_to(store.snapshots.resolve()):
        raise InputError(f"{directory} was published from this store, whose ledger has its rows already")
    if (device := mapping.get("device") or stack.device) != stack.device:
        raise InputError(f"{directory} holds the times of {device}, which cannot be filed under {stack}")
    document = Document.read(directory / FILE_NAME)
    keys = {"CANN": "cann_version", "torch": "pytorch_version", "vLLM": "version"}
    yield from version_findings(stack, {name: document.as_typed(key) for name, key in keys.items()}, str(directory))
    if grid and (own := mapping.get("grid_shape")) and grid_of(stack.device, own) != grid_of(stack.device, grid):
        message = f"gives its tiers for the grid {own}, but they are filed under --grid {list(grid)}"
        yield Finding("grid", "warning", message, str(directory))


def _collected_ns(database: DatabaseDirectory, findings: list[Finding]) -> int:
    place, written = str(database.directory), database.mapping.get("collection_date")
    if written is None:
        return time.time_ns()
    # Only spellings that start with the year say which number is the month.
    if found := re.match(r"(\d{4})[-/.]?(\d\d?)[-/.]?(\d\d?)\b", str(written).strip().replace("T", " ")):
        with suppress(ValueError):
            day = datetime(int(found[1]), int(found[2]), int(found[3]), tzinfo=timezone.utc)
            return no_later_than_now(max(0, int(day.timestamp())) * 10**9, place, findings)
    message = f"its collection_date, {written!s:.40}, is not like 2026-03-31; it is filed as today's"
    findings.append(Finding("date", "warning", message, place))
    return time.time_ns()


def _faults(directory: Path) -> Iterator[Finding]:
    """The first of each fault that `verify` finds in the tables. These are the places where answers may change."""
    findings = [each for each in verify(directory) if each.severity != "info"]
    counts = Counter(each.check for each in findings)
    for first in {each.check: each for each in reversed(findings)}.values():
        if first.check not in ("file", "mapping-contract"):
            others = f" (`opledger verify` lists {counts[first.check] - 1} more)" * (counts[first.check] > 1)
            yield replace(first, severity="warning", message=first.message + others)


class _Table:
    def __init__(self, sheet: Sheet, grid: Sequence[int], reading: Reading) -> None:
        self.sheet, self.kernel, self.reading = sheet, sheet.path.stem, reading
        self.rows = list(rows_of(sheet, grid))
        if reading.as_written:
            self.rows = list(as_written(sheet, self.rows, reading))
        self._numbers = {heading: numbers(sheet.cells, heading).tolist() for heading in sheet.cells.columns}
        cells = with_origins(sheet.cells, sheet.path) if is_collective(self.kernel) else sheet.cells
        self._texts = {name: cells[name].tolist() for name in _TEXTS if name in cells}
        self._counters = {
            source: {
                heading.removeprefix(prefix): heading
                for prefix in prefixes
                for heading in sheet.cells.columns
                if heading.startswith(prefix) and heading not in DURATIONS
            }
            for source, prefixes in _COUNTER_PREFIXES.items()
        }

    def caveats(self, lookup: Lookup) -> Iterator[Finding]:
        cells, place = self.sheet.cells, str(self.sheet.path)
        if is_collective(self.kernel) and "topology_tier" not in cells:
            message = "has no topology_tier, so the simulator gives each row to every tier, and so does the ledger"
            yield Finding("tier", "warning", message, place)
        skewed = numbers(cells, PROFILING_AVERAGE) > SKEWED * numbers(cells, "Profiling Median Duration(us)")
        if count := np.count_nonzero(skewed & (self.sheet.preference == DURATIONS.index(PROFILING_AVERAGE))):
            message = f"{count} rows have a mean over {SKEWED} times their median, so the median is published for them"
            yield Finding("statistic", "warning", message, place)
        if lookup.mode == "attention" and not {"Runtime sparse_mode", "Runtime num_key_value_heads"} <= set(cells):
            message = (
                "lacks `Runtime sparse_mode` or `Runtime num_key_value_heads`. Its rows answer only until a measured "
                "row brings those columns, so measure them all again, with `opledger run --suite DIR`"
            )
            yield Finding("attention", "warning", message, place)

    def whole_model(self, row: Row) -> bool:
        """Whether the simulator takes the row's time from its `Profiling` column."""
        return DURATIONS[self.sheet.preference[row.position]] == PROFILING_AVERAGE and not is_collective(self.kernel)

    def timings(self, row: Row) -> dict[Source, Reported]:
        """A table holds one figure where a measurement has a median and a mean, so that figure stands for both."""
        latency, timings = float(self.sheet.latency[row.position]), dict[Source, Reported]()
        if not math.isnan(latency) and not self.whole_model(row):
            timings["database"] = Reported(latency, latency)
        if (mean := self._positive(row, PROFILING_AVERAGE)) and not is_collective(self.kernel):
            median, std = (self._positive(row, f"Profiling {name} Duration(us)") for name in ("Median", "Std"))
            timings["profile"] = Reported(median or mean, mean, std)
        return timings

    def details(self, row: Row, source: Source) -> dict[str, Any]:
        counters = {name: self._numbers[heading][row.position] for name, heading in self._counters[source].items()}
        texts = (self._texts[name][row.position].strip() if name in self._texts else "" for name in _TEXTS)
        return {
            "place": f"{self.sheet.path.name}:{row.position + 2}",
            **dict(zip(_TEXTS.values(), texts, strict=True)),
            "counters": {name: value for name, value in counters.items() if math.isfinite(value)},
        }

    def _positive(self, row: Row, heading: str) -> float | None:
        value: float = self._numbers[heading][row.position] if heading in self._numbers else 0
        return value if 0 < value < math.inf else None


def _measurements(
    tables: Sequence[_Table], lookup: Lookup, mapping: Mapping[str, Any], collected_ns: int
) -> Iterator[Measurement]:
    """The tables' rows, numbered in the order in which the simulator tries them. A publication keeps to that order.

    Rows that will be published as they were written are numbered as they stand.
    """
    verbatim = tables[0].reading.as_written
    overrides = (mapping.get("latency_policy") or {}).get("kernel_overrides") or {}

    def turn(table: _Table, row: Row) -> tuple[int, int]:
        if verbatim or lookup.mode in ("elementwise", "moe_fused") or is_collective(table.kernel):
            return 0, 0
        preferred = (overrides.get(table.kernel) or {}).get("prefer_profiling_rows") and table.whole_model(row)
        return lookup.kernels.index(table.kernel), -1 if preferred else table.sheet.preference[row.position]

    tried = sorted(((table, row) for table in tables for row in table.rows), key=lambda pair: turn(*pair))
    outranked = set() if verbatim else _behind_a_profile(tried, lookup)
    for index, (table, row) in enumerate(tried):
        timings = table.timings(row)
        if not timings:
            reason = (
                row.fault or "no duration: it is 0, blank or no number; `opledger run --suite DIR` measures the row"
            )
            details = table.details(row, "database")
            yield Measurement(row.case, "unpublishable", collected_ns, "database", reason, precedence=index, **details)
        for source, statistics in timings.items():
            hidden = "duplicate: the simulator takes a whole-model row instead" * (index in outranked)
            reason, details = row.fault or hidden, table.details(row, source)
            yield Measurement(
                row.case,
                "unpublishable" if reason else "ok",
                collected_ns,
                source,
                reason,
                statistics=statistics,
                precedence=index,
                **details,
            )


def _behind_a_profile(tried: Sequence[tuple[_Table, Row]], lookup: Lookup) -> set[int]:
    """The positions in `tried` of the microbenchmarks that the simulator passes over for a whole-model row.

    A publication would prefer them, and so change an answer.
    """
    timed = [index for index, (table, row) in enumerate(tried) if not math.isnan(table.sheet.latency[row.position])]
    profiled = {index for index in timed if tried[index][0].whole_model(tried[index][1])}
    if not 0 < len(profiled) < len(timed):
        return set()
    cases = pa.Table.from_pylist([tried[index][1].case.to_json() for index in timed])
    usable = readable(cases[f"{lookup.side}_shapes"])
    if not usable.any():
        return set()
    first: dict[bytes, int] = {}
    keys = zip(np.array(timed)[usable].tolist(), keys_of(cases.filter(usable), lookup).whole, strict=True)
    return {index for index, key in keys if first.setdefault(key.tobytes(), index) in profiled} - profiled
