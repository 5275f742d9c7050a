"""The row that a database holds for a case itself, as opposed to one that padding or interpolation would find."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.collective import is_collective
from opledger.simulators.tensorcast.database.reader import COLLECTIVE_KEY, DatabaseDirectory, Sheet, numbers
from opledger.simulators.tensorcast.matching.keys import Lookup, keys_of, lookup_of, readable


def row_latencies(database: DatabaseDirectory, cases: Iterable[Case]) -> dict[Case, float]:
    """Microseconds, for the cases that have a row."""
    by_kernel: dict[str, list[Case]] = defaultdict(list)
    for case in cases:
        by_kernel[case.kernel_type].append(case)
    paths, found = database.tables(), dict[Case, float]()
    for kernel, own in by_kernel.items():
        lookup = lookup_of(kernel, database.mapping)
        sheets = [Sheet.read(paths[name]) for name in lookup.kernels if name in paths]
        if sheets:
            found.update(_collectives(sheets[0], own) if is_collective(kernel) else _kernels(sheets, lookup, own))
    return found


def _collectives(sheet: Sheet, cases: Sequence[Case]) -> Iterator[tuple[Case, float]]:
    keys = np.column_stack([numbers(sheet.cells, name) for name in COLLECTIVE_KEY])
    for case in cases:
        equal = (keys == [case.attrs[name] for name in COLLECTIVE_KEY]).all(axis=1) & ~np.isnan(sheet.latency)
        if equal.any():
            yield case, float(sheet.latency[equal.argmax()])


def _kernels(sheets: Sequence[Sheet], lookup: Lookup, cases: Sequence[Case]) -> Iterator[tuple[Case, float]]:
    columns = list(CASE_COLUMNS[1:])
    tables, latencies = [pa.Table.from_pylist([case.to_json() for case in cases]).select(columns)], list[float]()
    for sheet in sheets:
        rows = sheet.kernel_rows()
        usable = np.flatnonzero(~np.isnan(sheet.latency) & readable(rows[f"{lookup.side}_shapes"]))
        tried = usable[np.argsort(sheet.preference[usable], kind="stable")]
        tables.append(rows.take(tried).select(columns))
        latencies += sheet.latency[tried].tolist()
    asked, held = np.split(keys_of(pa.concat_tables(tables), lookup).whole, [len(cases)])
    for case, key in zip(cases, asked, strict=True):
        if (equal := (held == key).all(axis=1)).any():
            yield case, latencies[equal.argmax()]
