"""A profile's rules for the kernels and for each kind of CSV."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from opledger.collectors.captures.batch import Text
from opledger.collectors.captures.checks.profile import Kernels, Pattern, Table
from opledger.collectors.captures.groups import Summary
from opledger.collectors.captures.kernels import map_kernels
from opledger.collectors.captures.layout import Capture
from opledger.collectors.captures.sheets import Block, Sheet, map_blocks, to_numbers
from opledger.core.finding import Finding

_LACKS = {
    "types": "no kernel has a type; profile at level 1 or above (--task-time=l1)",
    "shapes": "no kernel has input shapes; profile at level 1 or above (--task-time=l1)",
    "counters": "no kernel has hardware counters; profile with --ai-core=on",
    "collectives": "holds no collective: none ran while the device was profiled",
}


def check_kernels(capture: Capture, summary: Summary, rules: Kernels) -> Iterator[Finding]:
    groups = [group for group in summary.groups if not group.key.duplicate]
    present = {
        "types": any(group.key.kernel_type and not group.key.transfer for group in groups),
        "shapes": any(group.key.tensors[0] for group in groups),
        "counters": any(group.counters for group in groups),
        "collectives": any(group.key.transfer for group in groups),
    }
    for need in rules.require:
        if not present[need]:
            yield Finding(f"kernel-{need}", "error", _LACKS[need], str(capture))
    if rules.rows:
        matched = set[int]().union(*map_kernels(capture, lambda batch: _matched(rules.rows, batch.text)))
        yield from _unmatched("kernel-rows", rules.rows, matched, str(capture))


def check_table(capture: Capture, kind: str, rules: Table) -> Iterator[Finding]:
    export = capture.table(kind)
    if not export.files:
        if rules.required:
            yield Finding("table-missing", "error", f"has no {kind} CSV", str(capture), expected=f"{kind}_*.csv")
        return
    place = str(export.files[0])
    if export.missing_slices:
        yield Finding("table-slices", "error", f"slices {list(export.missing_slices)} of {kind} are missing", place)
    matched_on = [column for pattern in rules.rows for column in pattern.match]
    wanted = list(dict.fromkeys([*rules.columns, *rules.non_negative, *matched_on]))
    sheets = [Sheet.open(path, wanted) for path in export.files]
    for sheet in sheets:
        exact = rules.columns if rules.exact_columns else []
        for column in wanted:
            spelling = sheet.find(column)
            if not spelling or (column in exact and spelling != column):
                message = f"has no column {column}" + (f"; it is spelt {spelling}" if spelling else "")
                yield Finding("table-columns", "error", message, str(sheet.path), column, spelling or "")

    matched: set[int] = set()
    faults: dict[str, list[tuple[Block, int, str, int]]] = {}
    for found, negative in map_blocks(partial(_scan, rules, [*matched_on, *rules.non_negative]), sheets):
        matched |= found
        for column, fault in negative.items():
            faults.setdefault(column, []).append(fault)
    yield from _unmatched("table-rows", rules.rows, matched, place)
    for column, ((block, row, cell, _), *_) in faults.items():
        count = sum(fault[-1] for fault in faults[column])
        message = f"{column} is negative or not a number in {count} rows; the first is {cell!r:.60}"
        yield Finding("non-negative", "error", message, f"{block.sheet.path}, line {block.line_of(row)}", ">= 0", cell)


def _scan(
    rules: Table, columns: Sequence[str], block: Block
) -> tuple[set[int], dict[str, tuple[Block, int, str, int]]]:
    """Checks one block of a table against the rules.

    Returns the indices of the patterns that it satisfies and, for each column that fails `non_negative`, the block, the
    first bad row, that row's cell and the number of bad rows.
    """
    headers = {column: header for column in columns if (header := block.sheet.find(column))}
    # One column is always read, so that a truncated line is found.
    cells = block.read(dict.fromkeys([*headers.values(), *block.sheet.headers[:1]], pa.string()))
    text = {column: Text.of(cells[header], 0, keep_missing=True) for column, header in headers.items()}
    empty_row = np.logical_and.reduce(
        [Text.of(column, 0, keep_missing=True).matches("^$") for column in cells.values()]
    )
    negative = {}
    for column in rules.non_negative:
        if column in headers:
            values = to_numbers(cells[headers[column]]).to_numpy(zero_copy_only=False)
            bad = np.flatnonzero(~((values >= 0) & (values < np.inf)) & ~empty_row)
            if len(bad):
                negative[column] = (block, int(bad[0]), cells[headers[column]][int(bad[0])].as_py(), len(bad))
    return _matched(rules.rows, text), negative


def _matched(patterns: Sequence[Pattern], text: Mapping[str, Text]) -> set[int]:
    return {
        index
        for index, pattern in enumerate(patterns)
        if set(pattern.match) <= set(text)
        and np.logical_and.reduce([text[column].matches(pattern.regex(column)) for column in pattern.match]).any()
    }


def _unmatched(check: str, patterns: Sequence[Pattern], matched: set[int], place: str) -> Iterator[Finding]:
    for index, pattern in enumerate(patterns):
        if index not in matched:
            yield Finding(check, "error", f"has no row in which {pattern}", place, expected=str(pattern))
