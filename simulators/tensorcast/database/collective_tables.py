"""The CSVs of collectives."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from opledger.core.collective import KERNEL_TYPES, OPS, TABLE_COLUMNS, TABLE_DTYPES
from opledger.core.measurement import SOURCES
from opledger.core.tensors import DTYPES, dtype_name
from opledger.simulators.tensorcast.database.kernel_tables import PROFILING_AVERAGE, written_text
from opledger.simulators.tensorcast.database.origins import ORIGIN_COLUMNS
from opledger.simulators.tensorcast.database.verbatim import written_cells
from opledger.simulators.tensorcast.mapping.readers import Reading, reading_of

# The elements that one rank of an all-to-all sends to each rank, and receives from each, as JSON lists.
SPLIT_COLUMNS = ("input_split_sizes", "output_split_sizes")

_Row = dict[str, Any]
# The group's size, the tier and the message's size, then the dtype and the uneven splits if the reader compares them.
_Key = tuple[int, int, int, str, str]


def collective_tables(rows: pa.Table, mapping: Mapping[str, Any]) -> Iterator[tuple[str, pa.Table]]:
    """Each collective's table, from its publishable rows, which come oldest first.

    A table has one row for each key, because the simulator takes the first row that fits. Only rows that are published
    as they were written keep their rivals of the same import beside them.
    """
    by_kernel: dict[str, list[_Row]] = defaultdict(list)
    for row in rows.to_pylist():
        attrs, dtype = json.loads(row["attrs"]), dtype_name(row["input_dtypes"].split(";")[0])
        cells = written_cells(attrs)
        uneven = uneven_splits(cells or {}, attrs["num_devices"], attrs["message_bytes"], dtype)
        by_kernel[row["kernel_type"]].append(row | attrs | {"dtype": dtype, "written": cells, "uneven": uneven})
    for kernel, own in sorted(by_kernel.items()):
        reading = reading_of(mapping, kernel)
        overheads = mapping.get("dispatch_overhead_us", {}).get(OPS.get(kernel, ""), {})
        records = [_record(row, overheads, reading) for row in _chosen(own, reading)]
        further = {heading: None for record in records for heading in record if heading not in ORIGIN_COLUMNS}
        headings = dict.fromkeys([*TABLE_COLUMNS, *further, *ORIGIN_COLUMNS])
        yield kernel, pa.Table.from_pylist(records, pa.schema((heading, pa.string()) for heading in headings))


def readings_of_collectives(mapping: Mapping[str, Any]) -> tuple[Reading, ...]:
    """Stacks can share their tables only if they agree in this."""
    return tuple(reading_of(mapping, kernel) for kernel in OPS)


def table_dtype(dtype: str) -> str:
    return TABLE_DTYPES.get(dtype, "DT_" + "".join(filter(str.isalnum, dtype)).upper())


def compared_dtype(dtype: str) -> str:
    """With `match_dtype`, a row answers only its own dtype, except that float16 is asked for as bfloat16."""
    return "bf16" if dtype == "fp16" else dtype


def uneven_splits(cells: Mapping[str, str], num_devices: int, message_bytes: int, dtype: str) -> dict[str, str]:
    """A row's split sizes, unless it has none, or every rank gets an equal share, as in opledger's own all-to-all."""
    given = {name: "".join(cells.get(name, "").split()) for name in SPLIT_COLUMNS}
    return given if any(given.values()) and given != _even_splits(num_devices, message_bytes, dtype) else {}


def _even_splits(num_devices: int, message_bytes: int, dtype: str) -> dict[str, str]:
    share, rest = divmod(message_bytes, num_devices * DTYPES[dtype].size) if dtype in DTYPES else (0, 1)
    # No group has more ranks, and a damaged row must not cost the memory.
    if rest or num_devices > 2**16:
        return {}
    return dict.fromkeys(SPLIT_COLUMNS, json.dumps([share] * num_devices, separators=(",", ":")))


def _chosen(rows: Sequence[_Row], reading: Reading) -> Iterator[_Row]:
    rivals: dict[_Key, list[_Row]] = defaultdict(list)
    for row in reversed(rows):
        dtype = compared_dtype(row["dtype"]) if reading.by_dtype else ""
        splits = str(row["uneven"] or "") if reading.by_splits else ""
        rivals[row["num_devices"], row["topology_tier"], row["message_bytes"], dtype, splits].append(row)
    best = {key: min(own, key=_preference) for key, own in rivals.items()}
    # A whole-model timing includes waiting for peers, so it must not stand between two measured sizes.
    measured = {key[:2] for key, row in best.items() if row["source"] != "profile"}
    chosen: list[_Row] = []
    for key, row in best.items():
        if reading.as_written and row["written"] is not None:
            chosen += (each for each in rivals[key] if each["run_id"] == row["run_id"])
        elif row["source"] != "profile" or key[:2] not in measured:
            chosen.append(row)

    def place(row: _Row) -> tuple[Any, ...]:
        # A product that is fused with a collective takes the first row of its size, whatever the dtype.
        turn = (SOURCES.index(row["source"]), row["precedence"]) if row["written"] is not None else _preference(row)[:1]
        return row["num_devices"], row["topology_tier"], row["message_bytes"], turn, _preference(row)

    return iter(sorted(chosen, key=place))


def _preference(row: _Row) -> tuple[int, bool, int]:
    dtypes = [*TABLE_DTYPES, row["dtype"]]
    return SOURCES.index(row["source"]), bool(row["uneven"]), dtypes.index(row["dtype"])


def _record(row: _Row, overheads: Mapping[int, float], reading: Reading) -> dict[str, str]:
    num_devices, message_bytes = row["num_devices"], row["message_bytes"]
    profiled = row["source"] == "profile"
    # Only our own times are raw. An adopted row already holds whatever its writer added.
    added = overheads.get(num_devices, 0.0) if row["source"] == "microbench" else 0.0
    duration = row["mean_us"] if profiled else row["median_us"] + added
    text = str(duration) if row["source"] == "database" else f"{duration:.2f}"
    record = {
        "message_bytes": str(message_bytes),
        "num_devices": str(num_devices),
        "dtype": table_dtype(compared_dtype(row["dtype"]) if reading.by_dtype else row["dtype"]),
        "topology_tier": str(row["topology_tier"]),
        PROFILING_AVERAGE if profiled else "Duration(us)": text,
        "bandwidth_gbps": f"{message_bytes / duration / 1000:.2f}",
        "Spread": "" if row["spread"] is None else f"{row['spread']:.3f}",
        "Samples": "" if row["sample_count"] is None else str(row["sample_count"]),
        "Source": row["source"],
        "Run ID": row["run_id"],
    }
    if reading.as_written and row["written"] is not None:
        cells = {"dtype": table_dtype(row["dtype"])} | row["written"]
        return record | {written_text(heading): written_text(cell) for heading, cell in cells.items()}
    # Only a row that has its ranks is known to have been split evenly.
    if reading.by_splits and row["kernel_type"] == KERNEL_TYPES["all_to_all"] and row["ranks"]:
        return record | _even_splits(num_devices, message_bytes, row["dtype"])
    return record
