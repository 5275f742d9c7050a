"""The CSVs of compute kernels."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from opledger.core.case import Case
from opledger.core.finding import Finding
from opledger.core.method import METHOD_COLUMNS
from opledger.simulators.tensorcast.database.selection import Selection
from opledger.simulators.tensorcast.mapping.generate import kernels_of, queried_entries
from opledger.simulators.tensorcast.mapping.readers import reading_of
from opledger.simulators.tensorcast.mapping.respelled import as_measured
from opledger.simulators.tensorcast.matching.keys import Lookup, asked_spelling, lookup_of
from opledger.storage.columns import distinct, mapped, with_columns

AVERAGE, PROFILING_AVERAGE = "Average Duration(us)", "Profiling Average Duration(us)"
CELL_COLUMNS = {
    f"{side.title()} {heading}": f"{side}_{name}"
    for side in ("input", "output")
    for heading, name in (("Shapes", "shapes"), ("Data Types", "dtypes"), ("Formats", "formats"))
}


def attribute_column(name: str) -> str:
    return "EP Size" if name == "ep_size" else f"Runtime {name}"


def described_cells(case: Case) -> dict[str, str]:
    """The cells in which a table describes a case: its tensors and its attributes."""
    cells = case.to_json()
    tensors = {
        heading: asked_spelling(cells[name]) if name.endswith("dtypes") else cells[name]
        for heading, name in CELL_COLUMNS.items()
    }
    return tensors | {attribute_column(name): _cell(value) or "" for name, value in case.attrs.items()}


def written_text(text: str) -> str:
    """Another writer's cell or heading, safe to open in a spreadsheet. Negative numbers are no formulas."""
    return text if re.fullmatch(r"-\d[\d.,;eE-]*", text) else _text(text)


def ran_as(kernel_type: str, launched_kernels: str) -> str:
    """The kernel that a profiled call really was: the one asked for if it ran, otherwise the longest."""
    launched = launched_kernels.split(";")
    return kernel_type if kernel_type in launched else launched[0]


def kernel_tables(
    rows: pa.Table, mapping: Mapping[str, Any], findings: list[Finding]
) -> Iterator[tuple[str, pa.Table, pa.Table]]:
    """Each kernel's name, selected rows and table, from the latest measurements of a stack's operators."""
    for lookup, selection in _selections(rows, mapping):
        findings += (*selection.findings, *_unlike_alternates(selection.candidates, lookup))
        for kernel in lookup.kernels:
            own = selection.rows.filter(pc.equal(selection.rows["table"], kernel))
            if len(own):
                yield kernel, own, _csv_table(own, selection.candidates)


def cases_in_tables(rows: pa.Table, mapping: Mapping[str, Any]) -> set[tuple[str, str]]:
    """The run and the case of each row whose time the tables would hold."""
    held: set[tuple[str, str]] = set()
    for _, selection in _selections(rows, mapping):
        if len(selection.rows):
            for some in (selection.rows, selection.candidates.take(selection.rows["profile"].drop_null())):
                held |= set(zip(some["run_id"].to_pylist(), some["case_id"].to_pylist(), strict=True))
    return held


def _selections(rows: pa.Table, mapping: Mapping[str, Any]) -> Iterator[tuple[Lookup, Selection]]:
    rows = _filed(rows, as_measured(mapping))
    for lookup in {lookup_of(kernel, mapping): None for kernel in sorted(pc.unique(rows["table"]).to_pylist())}:
        candidates = rows.filter(pc.is_in(rows["table"], pa.array(lookup.kernels)))
        reading = reading_of(mapping, *lookup.kernels)
        yield lookup, Selection(candidates, lookup, reading, bool(mapping.get("answers_ranges")))


def _unlike_alternates(rows: pa.Table, lookup: Lookup) -> Iterator[Finding]:
    """Warns if kernels that the simulator searches as one, such as the MatMuls, were timed in different ways."""
    if len(lookup.kernels) == 1:
        return
    # Different kernels have versions of their own.
    parts = [name for name in METHOD_COLUMNS if name != "operator_version"]
    measured = rows.select(["kernel_type", *parts]).filter(pc.equal(rows["source"], "microbench"))
    ways = {kernel: tuple(way) for kernel, *way in sorted(distinct(*measured.columns)[0])}
    if len(set(ways.values())) > 1:
        message = f"{' and '.join(ways)} answer the same queries, by different methods; measure them by one"
        yield Finding("method", "warning", message, f"{lookup.kernels[0]}.csv")


def _filed(rows: pa.Table, mapping: Mapping[str, Any]) -> pa.Table:
    """Files each row under the kernel that was asked for, and again under the one that ran, if the mapping has it.

    The first is still needed: the simulator's decomposers and shape rules go by the names that it knows.
    """
    entries = [set(kernels_of(entry)) for entry in queried_entries(mapping).values()]

    measured = rows.select(["kernel_type", "method"]).filter(pc.equal(rows["source"], "microbench"))
    methods = set(distinct(*measured.columns)[0])
    with_own_rows = {kernel_type for kernel_type, _ in methods}

    def second_table(kernel_type: str, launched_kernels: str, method: str) -> str | None:
        ran = ran_as(kernel_type, launched_kernels)
        # A table takes its microbenchmarks from one method, and its own rows decide which.
        fits = (kernel_type, method) not in methods or ran not in with_own_rows or (ran, method) in methods
        named = any({ran, kernel_type} <= kernels for kernels in entries)
        return ran if ran != kernel_type and named and fits else None

    second = mapped(second_table, rows["kernel_type"], rows["launched_kernels"], rows["method"])
    copies = with_columns(rows, table=second)
    return pa.concat_tables([with_columns(rows, table=rows["kernel_type"]), copies.filter(copies["table"].is_valid())])


def _csv_table(rows: pa.Table, candidates: pa.Table) -> pa.Table:
    columns = {"OP State": mapped(_text, rows["op_state"]), "Accelerator Core": mapped(_text, rows["core_type"])}
    for heading, name in CELL_COLUMNS.items():
        cells = pa.chunked_array([mapped(asked_spelling, rows[name])]) if name.endswith("dtypes") else rows[name]
        columns[heading] = cells if name.endswith("shapes") else mapped(_text, cells)
    columns[AVERAGE] = pc.round(rows["average"], 6)
    if "overhead_us" in rows.column_names and pc.any(pc.greater(rows["overhead_us"], 0)).as_py():
        columns["Engine Overhead(us)"] = pc.round(rows["overhead_us"], 6)
    profiles = candidates.select(["mean_us", "median_us", "std_us", "counters"]).take(rows["profile"])
    if rows["profile"].null_count < len(rows):
        for heading, name in (("Average", "mean_us"), ("Median", "median_us"), ("Std", "std_us")):
            columns[f"Profiling {heading} Duration(us)"] = pc.round(profiles[name], 6)
    measured = pc.if_else(pc.equal(rows["source"], "profile"), "", rows["counters"])
    for prefix, counters in (("MicroBench", measured), ("Profiling Average", profiles["counters"].fill_null(""))):
        columns |= {f"{prefix} {name}": column for name, column in _spread_out(counters).items()}
    columns |= {attribute_column(name): column for name, column in _spread_out(rows["attrs"]).items()}
    if rows["written"].null_count < len(rows):
        for heading, cells in _spread_out(rows["written"].fill_null("{}"), written_text).items():
            columns[written_text(heading)] = pc.coalesce(cells, columns.get(heading, cells))
    columns |= {
        "Spread": pc.round(rows["spread"], 3),
        "Samples": rows["sample_count"],
        "Cache": rows["cache"],
        "Source": rows["source"],
        "Run ID": rows["run_id"],
    }
    for side, heading in (("input", "Measured Data Types"), ("output", "Measured Output Data Types")):
        if not pc.all(pc.equal(columns[f"{side.title()} Data Types"], rows[f"{side}_dtypes"])).as_py():
            columns[heading] = mapped(_text, rows[f"{side}_dtypes"])
    if pc.any(pc.not_equal(rows["launched_kernels"], "")).as_py():
        columns["Launched Kernels"] = mapped(_text, rows["launched_kernels"])
    return pa.table(columns)


def _spread_out(objects: pa.ChunkedArray, spell: Callable[[Any], str | None] | None = None) -> dict[str, pa.Array]:
    """A column for each key in a column of JSON objects."""
    texts, which = distinct(objects)
    values = [json.loads(text or "{}") for (text,) in texts]
    names = sorted({name for value in values for name in value})
    cells = {name: [(spell or _cell)(value[name]) if name in value else None for value in values] for name in names}
    return {name: pa.array(column, pa.string()).take(which) for name, column in cells.items()}


def _cell(value: object) -> str | None:
    if isinstance(value, list):
        return ",".join(_cell(item) or "" for item in value)
    if isinstance(value, str):
        return _text(value)
    return None if value is None else str(round(value, 6) if isinstance(value, float) else value)


def _text(text: str) -> str:
    """Keeps a spreadsheet from running text out of someone's capture as a formula."""
    return f"'{text}" if text.startswith(("=", "+", "-", "@", "\t", "\r")) else text
