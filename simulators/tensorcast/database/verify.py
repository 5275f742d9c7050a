"""Finding what would make the simulator misread a database, whoever wrote it."""

import math
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from opledger.core.collective import is_collective
from opledger.core.errors import InputError
from opledger.core.finding import Finding, Severity
from opledger.core.hardware import grid_of
from opledger.core.tensors import dtype_name
from opledger.simulators.tensorcast.database.collective_tables import SPLIT_COLUMNS, compared_dtype
from opledger.simulators.tensorcast.database.copy_checks import copy_findings
from opledger.simulators.tensorcast.database.reader import CUT_SHORT, DURATIONS, DatabaseDirectory, Sheet, numbers
from opledger.simulators.tensorcast.database.selection import without_holes
from opledger.simulators.tensorcast.mapping.checks import contract_findings, coverage_findings
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME
from opledger.simulators.tensorcast.mapping.readers import Reading, reading_of
from opledger.simulators.tensorcast.mapping.respelled import as_measured
from opledger.simulators.tensorcast.mapping.rules.vocabulary import is_generated
from opledger.simulators.tensorcast.matching.keys import (
    ASKED_DTYPES,
    Lookup,
    asked_spelling,
    attention_rivals,
    lacks_attributes,
    lookup_of,
    misaligned,
    readable,
    shadowed,
    transposed_first,
)
from opledger.simulators.tensorcast.matching.newer import keys_for
from opledger.simulators.tensorcast.matching.padding import passed_over
from opledger.storage import snapshots
from opledger.storage.columns import Flags, flags, mapped, run_starts, with_columns

# The spellings of a collective's dtype that the newer reader can match.
_MATCHED_DTYPES = (*ASKED_DTYPES, "BF16", "BFP16", "DT_FLOAT", "FLOAT32", "FP32", "DT_INT8", "DT_INT32")
_COUNTS = re.compile(r"\[\d+(,\d+)*\]")


def verify_tree(path: Path) -> list[Finding]:
    """Verifies every database under `path`, which is a stack's directory, a directory above several, or a store."""
    if not path.is_dir():
        raise InputError(f"{path} is not a directory")
    root = path / "database" if (path / "database").is_dir() else path
    directories = [found.parent for found in sorted(root.rglob(FILE_NAME))]
    if not directories and not any(root.glob("*.csv")):
        raise InputError(f"{path} holds no {FILE_NAME}, so it is not a database")
    findings = [finding for directory in directories or [root] for finding in verify(directory)]
    return list(dict.fromkeys([*findings, *_checksum_findings(root.resolve())]))


def verify(directory: Path) -> Iterator[Finding]:
    place = str(directory / FILE_NAME)
    try:
        database = DatabaseDirectory.open(directory, edited_too=True)
    except InputError as error:
        yield Finding("mapping", "error", str(error), place)
        return
    yield from contract_findings(database.mapping, place)
    # A database that opledger wrote lacks that directory until a collective has been measured, which is no fault.
    if not database.communication_directory.is_dir() and not is_generated(database.mapping):
        message = f"communication_data_ref points to {database.mapping['communication_data_ref']}, which does not exist"
        yield Finding("communication-ref", "warning", message, place)
    sheets: dict[str, Sheet] = {}
    for kernel, path in database.tables().items():
        try:
            sheets[kernel] = database.sheet(path)
        except InputError as error:
            yield Finding("file", "error", str(error), str(path))
            continue
        yield from _duration_findings(sheets[kernel])
    sheets = {kernel: sheet for kernel, sheet in sheets.items() if not np.isnan(sheet.latency).all()}
    grid = grid_of(str(database.mapping.get("device")), database.mapping.get("grid_shape"), default=())
    for lookup in {lookup_of(kernel, database.mapping): None for kernel in sheets}:
        own = [sheets[kernel] for kernel in lookup.kernels if kernel in sheets]
        reading = reading_of(database.mapping, *lookup.kernels)
        if reading.unknown:
            message = f"only its durations are checked, because opledger has no model of {reading.unknown}"
            yield from (Finding("unchecked", "warning", message, str(sheet.path)) for sheet in own)
        elif is_collective(lookup.kernels[0]):
            yield from _collective_findings(own[0], grid, reading)
        else:
            yield from _kernel_findings(own, lookup, reading)
    yield from copy_findings(database, sheets)
    yield from coverage_findings(as_measured(database.mapping), sheets, place)


def _checksum_findings(path: Path) -> Iterator[Finding]:
    for database in (path, *path.parents):
        if database.name == "database" and (database.parent / snapshots.MANIFEST).is_file():
            for name in snapshots.altered_files(database.parent):
                message = "differs from what was published; `opledger publish` restores it"
                yield Finding("checksum", "error", message, str(database / name))


def _each(sheet: Sheet, rows: Flags, check: str, severity: Severity, message: str) -> Iterator[Finding]:
    """One finding for all of a file's rows that have one fault."""
    positions = np.flatnonzero(rows)
    if len(positions):
        others = f" (and {len(positions) - 1} more rows)" if len(positions) > 1 else ""
        yield Finding(check, severity, message + others, sheet.place(int(positions[0])))


def _duration_findings(sheet: Sheet) -> Iterator[Finding]:
    if sheet.cells.empty:
        yield Finding("file", "warning", "has a header and no rows", str(sheet.path))
    if sheet.cut_columns():
        yield Finding("cut-short", "warning", CUT_SHORT, sheet.place(len(sheet.cells) - 1))
    written = np.zeros(len(sheet.cells), bool)
    for heading in sheet.cells.columns.intersection(DURATIONS):
        written |= ~sheet.cells[heading].str.strip().isin(["", "N/A"]).to_numpy() & (numbers(sheet.cells, heading) != 0)
    none = np.isnan(sheet.latency)
    yield from _each(sheet, none & written, "duration", "error", "the duration is not a positive, finite number")
    yield from _each(sheet, none & ~written, "awaiting", "info", "awaits measurement")


def _collective_findings(sheet: Sheet, grid: Sequence[int] | None, reading: Reading) -> Iterator[Finding]:
    size, ranks, tier = (numbers(sheet.cells, name) for name in ("message_bytes", "num_devices", "topology_tier"))
    timed = ~np.isnan(sheet.latency)
    yield from _each(
        sheet, timed & ~((size > 0) & (ranks > 0)), "shape", "error", "message_bytes or num_devices is no count"
    )
    if grid and "topology_tier" in sheet.cells:
        spans = {level: math.prod(grid[level:]) for level in range(len(grid))}
        fits = np.array([count <= spans.get(level, 0) for count, level in zip(ranks, tier, strict=True)])
        yield from _each(
            sheet, timed & ~fits, "tier", "error", f"no group of that size has that tier on grid {list(grid)}"
        )
    dtypes, sent, received = (
        sheet.cells[name].str.replace(r"\s", "", regex=True).tolist() if name in sheet.cells else [""] * len(size)
        for name in ("dtype", *SPLIT_COLUMNS)
    )
    if reading.by_dtype:
        message = "`match_dtype` is set, and the simulator never asks for this dtype spelling, so the row never matches"
        yield from _each(sheet, timed & ~np.isin(dtypes, _MATCHED_DTYPES), "dtype-spelling", "error", message)
    if reading.by_splits:
        unsplit = np.array([not all(map(_COUNTS.fullmatch, cells)) for cells in zip(sent, received, strict=True)])
        message = (
            f"`match_split_sizes` is set, so the row never matches without JSON lists in {' and '.join(SPLIT_COLUMNS)}"
        )
        yield from _each(sheet, timed & unsplit, "splits", "error", message)
    first: dict[tuple[object, ...], int] = {}
    for row in np.flatnonzero(timed).tolist():
        dtype = reading.by_dtype and compared_dtype(dtype_name(dtypes[row]))
        key = (size[row], ranks[row], np.nan_to_num(tier[row]), dtype, reading.by_splits and (sent[row], received[row]))
        if (winner := first.setdefault(key, row)) != row:
            yield _same_key((sheet, row), (sheet, winner), dtypes[row] != dtypes[winner])


def _same_key(loser: tuple[Sheet, int], winner: tuple[Sheet, int], other_dtype: bool) -> Finding:
    """The finding for a row that never answers, because the simulator cannot tell it from `winner`."""
    own, got = (sheet.latency[row] for sheet, row in (loser, winner))
    kind = "differs only in dtype from" if other_dtype else "duplicates"
    message = (
        f"{kind} {winner[0].place(winner[1])}, so the simulator answers {got:g} us for this row's {own:g}; keep one"
    )
    return Finding("two-dtypes" if other_dtype else "duplicate", "error", message, loser[0].place(loser[1]))


def _matchable(sheet: Sheet, lookup: Lookup, reading: Reading, findings: list[Finding]) -> pa.Table:
    """A sheet's rows that have a latency and can be matched. The faults of the others go to `findings`."""
    rows = sheet.kernel_rows()
    usable = ~np.isnan(sheet.latency) & ~sheet.respelled

    def misspelled(cell: str) -> bool:
        compared = ";".join(filter(None, cell.split(";")[: lookup.compared]))
        compared = compared.replace("DT_FLOAT16", "DT_BF16") if reading.by_scale else compared
        return bool(compared) and asked_spelling(compared) != compared

    faults = (
        (
            ~readable(rows[f"{lookup.side}_shapes"]),
            "shape",
            f"the {lookup.side} shapes are blank or unreadable, so the simulator raises",
        ),
        (
            misaligned(rows, lookup) & (not reading.newer),
            "hole",
            "an empty slot comes before a compared input, which shifts the dtypes; remove it",
        ),
        (
            transposed_first(rows, lookup),
            "transposed",
            "the output shows a transposed first input, so the row answers another product; remove it",
        ),
        (lacks_attributes(rows, lookup), "attention", "`Runtime avg_seq_len` is blank, so the row never matches"),
        (
            flags(mapped(misspelled, _compared_dtypes(rows, lookup, reading), kind=pa.bool_())),
            "dtype-spelling",
            f"the simulator never asks for this dtype spelling; it knows {', '.join(ASKED_DTYPES)}",
        ),
    )
    for faulty, check, message in faults:
        findings += _each(sheet, usable & faulty, check, "error", message)
        usable &= ~faulty
    if reading.newer and lookup.mode == "attention" and "Runtime phase" in sheet.cells:
        message = "`Runtime phase` is blank, so the row misses every query that says its phase"
        findings += _each(
            sheet, usable & (sheet.cells["Runtime phase"] == "").to_numpy(), "attention", "warning", message
        )
    return with_columns(rows, preference=sheet.preference, latency=sheet.latency).filter(usable)


def _compared_dtypes(rows: pa.Table, lookup: Lookup, reading: Reading) -> pa.ChunkedArray:
    """Each row's dtypes. The newer reader drops that of an empty slot with it."""
    shapes, dtypes = rows[f"{lookup.side}_shapes"], rows[f"{lookup.side}_dtypes"]
    return pa.chunked_array([mapped(without_holes, shapes, dtypes)]) if reading.newer else dtypes


def _kernel_findings(sheets: Sequence[Sheet], lookup: Lookup, reading: Reading) -> list[Finding]:
    """The faults of tables that the simulator searches as one: rows that never match, and rows that others hide."""
    findings: list[Finding] = []
    tables = [_matchable(sheet, lookup, reading, findings) for sheet in sheets]
    rows = pa.concat_tables(tables)
    if not len(rows):
        return findings
    file = np.repeat(np.arange(len(sheets)), [len(table) for table in tables])
    position, latency = rows["position"].to_numpy(), rows["latency"].to_numpy()
    # The simulator tries rows by file, then by duration column (in these two modes only), then by line.
    preference = rows["preference"].to_numpy() * (lookup.mode in ("inputs", "attention"))
    precedence = (file * len(DURATIONS) + preference) * len(rows) + np.arange(len(rows))

    def at(row: int) -> tuple[Sheet, int]:
        return sheets[file[row]], int(position[row])

    # Of the rows with one key, the first that is tried wins. The others are duplicates.
    keys = keys_for(rows, lookup, reading)
    order = np.lexsort((precedence, *keys.whole.T))
    starts = run_starts(keys.whole[order])
    winners, dtypes = order[starts], rows[f"{lookup.side}_dtypes"]
    for row, winner in zip(order[~starts], winners[np.cumsum(starts) - 1][~starts], strict=True):
        # The same time in the files of two kernels is one measurement filed twice, and does no harm.
        if file[row] == file[winner] or latency[row] != latency[winner]:
            findings.append(_same_key(at(row), at(winner), dtypes[row] != dtypes[winner]))
    if lookup.mode == "attention":
        pairs, check = attention_rivals(keys.take(winners)), "attention-padding"
        cause = "which has this context length and a token count that pads to this one, ties with it; keep one"
    else:
        pairs, check = shadowed(keys.take(winners), precedence[winners]), "row-order"
        cause = "which is smaller, pads to this row's shape and is tried first; sort rows by descending shape"
        for pair in passed_over(keys.take(winners), precedence[winners] // len(rows), position[winners]):
            larger, smaller = (sheet.place(line) for sheet, line in map(at, winners[list(pair)]))
            message = f"{smaller} is smaller and first, so it answers a size that both pad to; sort by descending shape"
            findings.append(Finding("padding-order", "warning", message, larger))
    for row, other in ((winners[first], winners[second]) for first, second in pairs):
        message = f"{at(other)[0].place(at(other)[1])} ({latency[other]:g} us, against {latency[row]:g} here), {cause}"
        findings.append(Finding(check, "error", message, at(row)[0].place(at(row)[1])))
    return findings
