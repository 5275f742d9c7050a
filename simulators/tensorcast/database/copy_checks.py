"""The part of `verify` that checks re-spelled copies, which the simulator reads in place of the measured rows."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.simulators.tensorcast.database.reader import DatabaseDirectory, Sheet
from opledger.simulators.tensorcast.database.rows import rows_of
from opledger.simulators.tensorcast.mapping.generate import FILE_NAME
from opledger.simulators.tensorcast.mapping.respelled import DECLARATION, TOTAL, WITHHELD
from opledger.simulators.tensorcast.respelling import attention

_STALE = "its copies are not those of the measured rows; `opledger import` the directory and publish, to make them anew"


def copy_findings(database: DatabaseDirectory, sheets: Mapping[str, Sheet]) -> Iterator[Finding]:
    """`sheets` are the database's tables of measured rows."""
    for fault in database.mapping.get(WITHHELD) or ():
        yield Finding("shadowed", "error", fault, str(database.directory / FILE_NAME))
    for table, about in sorted((database.mapping.get(DECLARATION) or {}).items()):
        path = database.directory / f"{table}.csv"
        try:
            sheet = sheets.get(table) or _read(path)
        except InputError as error:
            yield Finding("file", "error", str(error), str(path))
            continue
        total = np.nansum(sheet.copied_us) + sheet.latency[sheet.respelled].sum()
        declared = total if about.get(TOTAL) is None else about[TOTAL]
        # The copies in a kernel's own table may be interpolated. Any other has the time of a measured row.
        measured = [us for kernel in about["from"] if kernel in sheets for us in sheets[kernel].latency]
        unknown = table not in about["from"] and not np.isin(sheet.copied_us, measured).all()
        if unknown or not math.isclose(total, declared, rel_tol=1e-9, abs_tol=0.01):
            yield Finding("stale-copies", "error", _STALE, str(path))
    if attention.KERNEL in sheets:
        yield from _exact_among_respelled(sheets[attention.KERNEL])


def _read(path: Path) -> Sheet:
    if not path.is_file():
        raise InputError("is missing, and the mapping sends queries to it")
    return Sheet.read(path)


def _exact_among_respelled(sheet: Sheet) -> Iterator[Finding]:
    """Rows that the exact look-up still sees in a re-spelled family. It would take them before any copy."""
    if not sheet.respelled.any():
        return
    cases = {row.position: row.case for row in rows_of(sheet, ()) if not row.fault}
    families = {attention.family_of(case) for position, case in cases.items() if sheet.respelled[position]}
    exact = ~np.isnan(sheet.latency) & ~sheet.respelled
    points = {position: attention.point_of(case) for position, case in cases.items() if exact[position]}
    if found := [position for position, point in points.items() if point and point.family in families]:
        others = f" (and {len(found) - 1} more rows)" if len(found) > 1 else ""
        message = "answers before the re-spelled rows of its family, for every token count that it pads to or from"
        yield Finding("attention-padding", "error", message + others, sheet.place(found[0]))
