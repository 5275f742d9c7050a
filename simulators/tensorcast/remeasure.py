"""Turning an existing database's rows into cases to measure again, for `--suite DIR`."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import pyarrow as pa

from opledger.collectors.operators import Operator, require
from opledger.collectors.operators.catalogue import Catalogue
from opledger.core.case import Case
from opledger.core.collective import OPS, TABLE_DTYPES, Collective, is_collective
from opledger.core.errors import InvalidCase
from opledger.core.finding import Finding
from opledger.core.topology import ClusterShape
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory, without_descriptions
from opledger.simulators.tensorcast.database.rows import Row, read_sheets, rows_of
from opledger.simulators.tensorcast.database.writer import measuring_mapping
from opledger.simulators.tensorcast.matching.keys import Lookup, keys_of, lookup_of, readable
from opledger.storage.store import Store

# What the serving engine was doing when it made the call. These tell rows apart, but no kernel takes them as arguments.
_ENGINE_STATE = ("attn_state", "phase")


def database_cases(
    directory: Path, catalogue: Catalogue, store: Store, shape: ClusterShape
) -> tuple[list[Case], list[tuple[str, str]]]:
    """Returns the cases for the rows that can be measured, and a (kernel, reason) pair for those that cannot."""
    skipped: list[Finding] = []
    sheets, mapping = read_sheets(DatabaseDirectory.open(directory), skipped), measuring_mapping(store, shape.stack)
    cases: list[Case] = []
    refused = [(Path(finding.place).stem, finding.message) for finding in skipped]
    for kernel, sheet in sheets.items():
        lookup, completed, faults = lookup_of(kernel, mapping), list[tuple[Row, Case]](), list[tuple[Row, str]]()
        for row in rows_of(sheet, shape.grid):
            try:
                require(kernel in OPS or kernel in catalogue, _unknown(kernel))
                require(not row.fault, row.fault)
                case = _collective(row.case) if kernel in OPS else _completed(row.case, catalogue[kernel], lookup)
                completed.append((row, case))
            except InvalidCase as error:
                faults.append((row, str(error)))
        for (row, case), same in zip(completed, _same_query(completed, lookup), strict=True):
            if same:
                cases.append(case)
            else:
                faults.append((row, f"{row.case}: it can be run only as {case}, which answers another query"))
        refused += ((kernel, reason) for reason in _summarised(faults, sheet.path.name))
    return cases, refused


def _unknown(kernel: str) -> str:
    if is_collective(kernel):
        return f"the collectives that can be measured are {', '.join(OPS)}"
    return f"the catalogue has no {kernel}; declare it in a plugin"


def _collective(row: Case) -> Case:
    """A collective's case. The simulator ignores the dtype, so a row without a usable one is measured in bf16."""
    dtype = row.inputs[0].dtype if row.inputs[0].dtype in TABLE_DTYPES else "bf16"
    return Collective(OPS[row.kernel_type], dtype, **row.attrs).case


def _completed(row: Case, operator: Operator, lookup: Lookup) -> Case:
    attrs = {name: value for name, value in without_descriptions(row.attrs).items() if name not in _ENGINE_STATE}
    case = operator.complete(Case.of(row.kernel_type, row.inputs, row.outputs, attrs))
    # Keep the row's own values of the attributes that the simulator compares, so that the new row replaces it.
    matched = {name: row.attrs[name] for name in lookup.attributes if name in row.attrs}
    return Case.of(case.kernel_type, case.inputs, case.outputs, {**case.attrs, **matched})


def _same_query(pairs: Sequence[tuple[Row, Case]], lookup: Lookup) -> list[bool]:
    """Whether each case has its row's shapes and dtypes, as far as the simulator compares them."""
    if not pairs or lookup.kernels[0] in OPS:
        return [True] * len(pairs)
    # A row that records no outputs is taken to have those that the operator derives from its inputs.
    asked = (replace(row.case, outputs=row.case.outputs or case.outputs) for row, case in pairs)
    table = pa.Table.from_pylist([case.to_json() | {"attrs": "{}"} for case in (*asked, *(case for _, case in pairs))])
    if not readable(table[f"{lookup.side}_shapes"]).all():
        return [True] * len(pairs)
    keys = keys_of(table, lookup).whole
    return list((keys[: len(pairs)] == keys[len(pairs) :]).all(axis=1))


def _summarised(faults: Sequence[tuple[Row, str]], file_name: str) -> Iterator[str]:
    """One line for the rows whose reasons differ only in their tensors and numbers."""
    alike: dict[str, list[tuple[Row, str]]] = defaultdict(list)
    for row, reason in faults:
        alike[re.sub(r"\w+\[[\d,]*\]|\d+", "", reason.rpartition(": ")[2])].append((row, reason))
    for (row, reason), *others in alike.values():
        yield f"{file_name}:{row.position + 2}{f' and {len(others)} more rows' if others else ''}: {reason}"
