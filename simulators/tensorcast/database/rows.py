"""Reading the rows of any database as cases, to import them or to measure them again."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opledger.core.case import Case
from opledger.core.collective import OPS, Collective, is_collective
from opledger.core.errors import InputError, InvalidCase
from opledger.core.finding import Finding
from opledger.core.gate import spelling_faults
from opledger.core.stack import is_safe_name
from opledger.core.tensors import TensorSpec, dtype_name, from_cells
from opledger.simulators.tensorcast.database.kernel_tables import CELL_COLUMNS
from opledger.simulators.tensorcast.database.reader import (
    COLLECTIVE_KEY,
    CUT_SHORT,
    DatabaseDirectory,
    NotFetched,
    Sheet,
    numbers,
)
from opledger.simulators.tensorcast.mapping.generate import kernels_of, queried_entries
from opledger.simulators.tensorcast.mapping.readers import reading_of
from opledger.simulators.tensorcast.mapping.respelled import as_measured

NO_SHAPE = "no shape: the input shapes are blank or are not whole numbers"


@dataclass(frozen=True)
class Row:
    """One row of a table, as a case.

    `fault`, if set, says why the row cannot be used. The case then holds only the kernel's name and the
    row's number.
    """

    position: int
    case: Case
    fault: str = ""


def read_sheets(database: DatabaseDirectory, findings: list[Finding]) -> dict[str, Sheet]:
    """Reads every table, by kernel name.

    Raises InputError for a Git LFS pointer, and for an unreadable table that the mapping names and that may hold
    answers, unless it has an unknown mode or key. Any other unreadable file is skipped, with a warning in `findings`.
    """
    entries = queried_entries(as_measured(database.mapping))
    named = {kernel for entry in entries.values() for kernel in kernels_of(entry)}
    named = {kernel for kernel in named if not reading_of(database.mapping, kernel).unknown}
    sheets = {}
    for kernel, path in database.tables().items():
        try:
            if not is_safe_name(kernel):
                raise InputError(f"{kernel!r} cannot be a kernel's name")
            sheets[kernel] = database.sheet(path)
        except InputError as error:
            if isinstance(error, NotFetched) or (kernel in named and not _holds_no_answer(path)):
                raise
            findings.append(Finding("file", "warning", f"skipped: {error}", str(path)))
    return sheets


def _holds_no_answer(path: Path) -> bool:
    """Whether the file is empty, or holds a collective's rows as a profiler writes them, without message sizes."""
    with path.open("rb") as file:
        header = file.readline(2**16)
    return not header or (is_collective(path.stem) and b"Input Shapes" in header)


def rows_of(sheet: Sheet, grid: Sequence[int]) -> Iterator[Row]:
    """The sheet's rows, without the lines of nothing but commas that spreadsheets leave behind."""
    filled = (sheet.cells != "").any(axis=1).tolist()
    rows = _collectives(sheet, grid) if is_collective(sheet.path.stem) else _kernels(sheet)
    cut = len(sheet.cells) - 1 if any(map(_bears_on_answers, sheet.cut_columns())) else None
    for row in rows:
        if filled[row.position]:
            yield _faulty(sheet, row.position, f"cut short: {CUT_SHORT}") if row.position == cut else row


def _bears_on_answers(heading: str) -> bool:
    named = (*CELL_COLUMNS, *COLLECTIVE_KEY, "EP Size", "avg_seq_len")
    return heading in named or heading.startswith("Runtime ") or heading.endswith("Duration(us)")


def _faulty(sheet: Sheet, position: int, fault: str) -> Row:
    return Row(position, Case.of(sheet.path.stem, (), attrs={"row": position + 1}), fault)


def _kernels(sheet: Sheet) -> Iterator[Row]:
    rows = sheet.kernel_rows().to_pylist()
    faults = spelling_faults([[cells[name] for name in CELL_COLUMNS.values()] for cells in rows])
    for cells, fault in zip(rows, faults, strict=True):
        if fault:
            yield _faulty(sheet, cells["position"], fault)
            continue
        inputs, outputs = (
            _specs(*(cells[f"{side}_{name}"] for name in ("shapes", "dtypes", "formats")))
            for side in ("input", "output")
        )
        if any(spec.shape for spec in inputs):
            yield Row(cells["position"], Case(sheet.path.stem, inputs, outputs, cells["attrs"]))
        else:
            yield _faulty(sheet, cells["position"], NO_SHAPE)


def _specs(shapes: str, dtypes: str, formats: str) -> tuple[TensorSpec, ...]:
    try:
        specs = from_cells(shapes, dtypes, formats)
    except ValueError:
        return ()
    return specs if all(size >= 0 for spec in specs for size in spec.shape) else ()


def _collectives(sheet: Sheet, grid: Sequence[int]) -> Iterator[Row]:
    kernel = sheet.path.stem
    dtypes = sheet.cells["dtype"].tolist() if "dtype" in sheet.cells else [""] * len(sheet.cells)
    columns = (numbers(sheet.cells, name).tolist() for name in COLLECTIVE_KEY)
    for position, (dtype, size, ranks, tier) in enumerate(zip(dtypes, *columns, strict=True)):
        # Without a topology_tier column, the simulator uses the row for every tier that a group of its size can have.
        spanned = (level for level in range(len(grid)) if ranks <= math.prod(grid[level:]))
        tiers = [tier] if "topology_tier" in sheet.cells else list(spanned) or [0]
        if not all(0 <= count < 2**63 and count == int(count) for count in (size, ranks, *tiers)) or not size * ranks:
            yield _faulty(sheet, position, f"no size: one of {', '.join(COLLECTIVE_KEY)} is not a whole number")
            continue
        for level in tiers:
            attrs = dict(zip(COLLECTIVE_KEY, map(int, (size, ranks, level)), strict=True))
            case = Case.of(kernel, [TensorSpec((), dtype_name(dtype.strip() or "undefined"))], attrs=attrs)
            try:
                yield Row(position, Collective.from_case(case).case if kernel in OPS else case)
            except InvalidCase:
                # The simulator reads neither the dtype nor the element count, so the row still answers.
                yield Row(position, case)
