"""Recording what an adopted row's case leaves out, so that the row can be published again as it came."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.tensors import HOLE
from opledger.simulators.tensorcast.database.collective_tables import table_dtype
from opledger.simulators.tensorcast.database.kernel_tables import CELL_COLUMNS, described_cells
from opledger.simulators.tensorcast.database.reader import Sheet, numbers
from opledger.simulators.tensorcast.database.rows import NO_SHAPE, Row
from opledger.simulators.tensorcast.database.verbatim import AS_WRITTEN, TWINS
from opledger.simulators.tensorcast.mapping.readers import Reading
from opledger.simulators.tensorcast.mapping.respelled import MEDIAN


def as_written(sheet: Sheet, rows: Sequence[Row], reading: Reading) -> Iterator[Row]:
    """The sheet's rows, each with the attribute that database/verbatim.py describes."""
    lines, other_columns, seen = sheet.cells.to_dict("records"), sheet.other_columns(), Counter[str]()
    medians = numbers(sheet.cells, MEDIAN).tolist()
    for row in rows:
        if row.fault == NO_SHAPE and reading.unknown:
            # An unknown mode may go by other columns than the shapes.
            row = Row(row.position, Case.of(row.case.kernel_type, [HOLE]))
        if row.fault:
            yield row
            continue
        case, line = row.case, {str(heading): text for heading, text in lines[row.position].items()}
        cells = {heading: line[heading] for heading in other_columns if line[heading]}
        if 0 < medians[row.position] < math.inf:
            cells[MEDIAN] = str(medians[row.position])
        if is_collective(case.kernel_type):
            ours = {"dtype": table_dtype(case.inputs[0].dtype)}
        else:
            ours = dict.fromkeys(sheet.attribute_columns(), "") | described_cells(case)
        for heading in (heading for heading in ours if heading in line):
            text = line[heading].strip().strip('"') if heading in CELL_COLUMNS else line[heading]
            cells |= {heading: text} if text != ours[heading] else {}
        twin = f"{case.id} {json.dumps(cells, sort_keys=True)}"
        cells |= {TWINS: str(seen[twin])} if seen[twin] else {}
        seen[twin] += 1
        attrs = {**case.attrs, AS_WRITTEN: json.dumps(cells, sort_keys=True)}
        yield replace(row, case=Case.of(case.kernel_type, case.inputs, case.outputs, attrs))
