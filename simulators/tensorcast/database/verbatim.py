"""Rows that are published as their writer spelled them, because opledger cannot judge how the simulator reads them.

Such a row of an adopted database has the attribute `as_written`: a JSON object of the cells that its case cannot give
back, by their headings. They are its unknown columns and its own spellings. On publication they replace ours.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.method import ADOPTED
from opledger.simulators.tensorcast.mapping.readers import Reading
from opledger.storage.columns import Flags, flags, mapped, with_columns

AS_WRITTEN = "as_written"
# The key under which a row counts its earlier twins in the table. It keeps them apart in the ledger, and is no column.
TWINS = ""


def written_cells(attrs: Mapping[str, Any]) -> dict[str, str] | None:
    """None for a row that is ours to spell."""
    if AS_WRITTEN not in attrs:
        return None
    return {heading: text for heading, text in json.loads(attrs[AS_WRITTEN]).items() if heading != TWINS}


def unwrapped(rows: pa.Table, reading: Reading) -> pa.Table:
    """The rows with `as_written` moved from `attrs` to the column `written`, which is null for those that we spell."""
    carried = flags(pc.match_substring(rows["attrs"], f'"{AS_WRITTEN}":'))
    written = pa.nulls(len(rows), pa.string())
    if carried.any():
        rows = rows.filter(~_superseded(rows, carried))
        written = mapped(lambda attrs: _json(written_cells(json.loads(attrs)), reading.as_written), rows["attrs"])
        rows = with_columns(rows, attrs=mapped(_without_written, rows["attrs"]))
    if reading.unknown_mode:
        # The newer modes expect a profiler's spelling, which is the ledger's.
        profilers = mapped(_true_dtypes, rows["input_dtypes"], rows["output_dtypes"])
        written = pc.coalesce(written, pc.if_else(pc.equal(rows["source"], "microbench"), None, profilers))
    return with_columns(rows, written=written)


def kept_apart(rows: pa.Table, reading: Reading) -> Flags:
    """Which of the `unwrapped` rows are published without being compared, mended or sorted.

    Where opledger has a model of the table, that lasts only until rows of its own have to be fitted in among them.
    """
    written = flags(pc.is_valid(rows["written"]))
    return written if reading.unknown or written.all() else np.zeros(len(rows), bool)


def in_written_order(rows: pa.Table, first: int) -> pa.Table:
    """One row for each line of their tables, with the columns that a `Selection` adds.

    A line with both a microbenchmark and a whole-model timing is two of the `rows`. `profile` counts from `first`.
    Captures have no lines, and follow with the largest first, as every known mode needs them.
    """
    lines: dict[str, dict[str, int]] = {}
    records = rows.select(["case_id", "source", "method", "precedence", "input_shapes", "median_us"]).to_pylist()
    for at, row in enumerate(records):
        lines.setdefault(row["case_id"], {})[row["source"]] = at

    def place(line: dict[str, int]) -> tuple[bool, int, list[int]]:
        row = records[min(line.values())]
        sizes = [-int(size) for size in row["input_shapes"].replace(";", ",").split(",") if size]
        return row["method"] != ADOPTED, row["precedence"], sizes

    ordered = sorted(lines.values(), key=place)
    own = [line.get("database") for line in ordered]
    return with_columns(
        rows.take([min(line.values()) if at is None else at for at, line in zip(own, ordered, strict=True)]),
        average=pa.array([None if at is None else records[at]["median_us"] for at in own], pa.float64()),
        profile=pa.array([first + line["profile"] if "profile" in line else None for line in ordered], pa.int64()),
    )


def for_scale_lookup(rows: pa.Table) -> pa.Table:
    """Spells a quantiser's rows as `compute_scale` asks for them: float16 as such, and three axes in the format NCL."""

    def cells(shapes: str, dtypes: str, formats: str, output_formats: str) -> str:
        changed = {"Input Data Types": dtypes.replace("FLOAT16", "DT_FLOAT16")}
        if shapes.partition(";")[0].count(",") == 2:
            for heading, cell in (("Input Formats", formats), ("Output Formats", output_formats)):
                changed[heading] = ";".join(["NCL", *cell.split(";")[1:]])
        return json.dumps(changed)

    names = ("input_shapes", "input_dtypes", "input_formats", "output_formats")
    return with_columns(rows, written=pc.coalesce(rows["written"], mapped(cells, *(rows[name] for name in names))))


def _superseded(rows: pa.Table, carried: Flags) -> Flags:
    """The adopted rows of earlier imports. Nothing says which row replaces which, so a table is replaced whole."""
    adopted, superseded = flags(pc.equal(rows["method"], ADOPTED)), np.zeros(len(rows), bool)
    for kernel in pc.unique(rows["kernel_type"].filter(carried)):
        own = adopted & flags(pc.equal(rows["kernel_type"], kernel))
        last = rows["run_id"][int(np.flatnonzero(own)[-1])]
        superseded |= own & flags(pc.not_equal(rows["run_id"], last))
    return superseded


def _json(cells: Mapping[str, str] | None, wanted: bool) -> str | None:
    return json.dumps(cells) if wanted and cells is not None else None


def _without_written(attrs: str) -> str:
    values = {name: value for name, value in json.loads(attrs).items() if name != AS_WRITTEN}
    return json.dumps(values, sort_keys=True, separators=(",", ":"))


def _true_dtypes(inputs: str, outputs: str) -> str:
    return json.dumps({"Input Data Types": inputs, "Output Data Types": outputs})
