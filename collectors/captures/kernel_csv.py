"""Kernels from op_summary and kernel_details, in every header dialect."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.collectors.captures.batch import ID_COLUMNS, TEXT_COLUMNS, Batch, Text, impossible
from opledger.collectors.captures.counters import counter_name
from opledger.collectors.captures.sheets import MISSING, Block, Sheet, Unreadable, to_numbers

HEADERS = {
    "name": "Op Name",
    "kernel_type": "OP Type",
    "core_type": "Task Type",
    "op_state": "OP State",
    "device_id": "Device_id",
    "stream_id": "Stream ID",
    "task_id": "Task ID",
    "start_ns": "Task Start Time(us)",
    "duration_us": "Task Duration(us)",
    "input_shapes": "Input Shapes",
    "input_dtypes": "Input Data Types",
    "input_formats": "Input Formats",
    "output_shapes": "Output Shapes",
    "output_dtypes": "Output Data Types",
    "output_formats": "Output Formats",
}

_TYPES = {
    **dict.fromkeys(TEXT_COLUMNS, pa.dictionary(pa.int32(), pa.string())),
    **dict.fromkeys(ID_COLUMNS, pa.float64()),
    **dict.fromkeys(("start_ns", "duration_us"), pa.string()),
}
_NOT_FINITE = r"(?i)^\s*[+-]?(nan|inf(inity)?)\s*$"
_MICROSECONDS = pa.decimal128(38, 3)


def open_kernel_sheet(path: Path) -> Sheet:
    sheet = Sheet.open(path, [HEADERS["duration_us"]])
    if not sheet.find(HEADERS["duration_us"]):
        lacks = "Task Duration(us) or Duration(us)"
    elif not (sheet.find(HEADERS["name"]) or sheet.find(HEADERS["kernel_type"])):
        lacks = "Op Name or Name"
    else:
        return sheet
    raise Unreadable(path, f"has no column {lacks}: it is truncated, or not an op_summary or kernel_details table")


def read_block(block: Block, strict: bool = True) -> Batch:
    """Unless `strict`, a row whose duration is missing, impossible or cut short is kept, as untimed.

    Words in place of a duration are always refused, because they mean that the whole table is being misread.
    """
    sheet = block.sheet
    headers = {name: header for name, spelling in HEADERS.items() if (header := sheet.find(spelling))}
    counters = {name: header for header in sheet.headers if (name := counter_name(header))}
    types = {header: _TYPES[name] for name, header in headers.items()} | dict.fromkeys(counters.values(), pa.float64())
    cells = block.read(types)
    rows = np.arange(len(cells[headers["duration_us"]]))

    # Spreadsheets save an empty row as a line of separators.
    if pc.min(pc.binary_length(cells[headers["duration_us"]])).as_py() == 0:
        texts = (pc.cast(cells[header], pa.string()) for header, kind in types.items() if kind != pa.float64())
        rows = np.flatnonzero(pc.binary_length(pc.binary_join_element_wise(*texts, "")).to_numpy())
        cells = {header: column.take(rows) for header, column in cells.items()}

    def refuse(name: str, row: int, expected: str) -> Unreadable:
        cause = f"{headers[name]} is {cells[headers[name]][row].as_py()!r:.60}, which is not {expected}"
        return Unreadable(sheet.path, cause, block.line_of(int(rows[row])))

    columns = {name: cells[header] for name, header in headers.items()}
    naming = [name for name in ("name", "kernel_type") if name in columns]
    blank = (Text.of(columns[name], len(rows), keep_missing=True).matches("^$") for name in naming)
    for row in np.flatnonzero(np.logical_and.reduce(list(blank)))[:1]:
        raise refuse(naming[0], int(row), "a kernel's name; if this row is a total, remove it")
    columns["duration_us"] = to_numbers(columns["duration_us"])
    refused = impossible(columns["duration_us"].to_numpy(zero_copy_only=False))
    if not strict and refused.any():
        spelled_out = pc.match_substring_regex(cells[headers["duration_us"]], _NOT_FINITE)
        refused = pc.and_not(pc.is_nan(columns["duration_us"]).fill_null(False), spelled_out).to_numpy(False)
    for row in np.flatnonzero(refused)[:1]:
        raise refuse("duration_us", int(row), "a duration in microseconds, such as 12.5")
    if not strict and len(rows) and sheet.headers[-1] == headers["duration_us"] and block.ends_mid_line():
        columns["duration_us"] = pa.concat_arrays([columns["duration_us"][:-1], pa.nulls(1, pa.float64())])
    if "start_ns" in columns:
        try:
            columns["start_ns"] = _nanoseconds(columns["start_ns"])
        except pa.ArrowInvalid as error:
            unusable = pc.invert(pc.less(pc.abs(to_numbers(columns["start_ns"])), 1e30))
            raise refuse("start_ns", max(0, pc.index(unusable, True).as_py()), "a time in microseconds") from error
    return Batch.of(columns, {name: cells[header] for name, header in counters.items()})


def _nanoseconds(cells: pa.Array) -> pa.Array:
    """Converts timestamps from text in microseconds to integer nanoseconds, with -1 where there is none.

    It parses them as decimals, because float64 resolves only 0.25 us at today's distance from the epoch.
    """
    cells = pc.ascii_trim_whitespace(cells)
    try:
        decimals = pc.cast(cells, _MICROSECONDS, safe=False)
    except pa.ArrowInvalid:
        decimals = pc.cast(pc.if_else(pc.is_in(cells, pa.array(MISSING)), "-1", cells), _MICROSECONDS, safe=False)
    if not len(decimals):
        return pa.array([], pa.int64())
    # With three decimals, the stored integer is the nanoseconds.
    low, high = np.frombuffer(decimals.buffers()[1], np.int64, 2 * len(decimals)).reshape(-1, 2).T
    return pa.array(np.where(high == 0, low, -1))
