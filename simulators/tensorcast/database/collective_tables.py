"""The CSVs of collectives."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import pyarrow as pa

from opledger.core.collective import OPS, TABLE_COLUMNS, TABLE_DTYPES
from opledger.core.measurement import SOURCES
from opledger.core.tensors import dtype_name
from opledger.simulators.tensorcast.database.kernel_tables import PROFILING_AVERAGE
from opledger.simulators.tensorcast.database.origins import ORIGIN_COLUMNS

_Key = tuple[int, int, int]


def collective_tables(rows: pa.Table, overheads: Mapping[str, Mapping[int, float]]) -> Iterator[tuple[str, pa.Table]]:
    """Each collective's table, from its publishable rows, which come oldest first.

    A table has one row for each message size, group size and tier, because the simulator ignores the dtype and takes
    the first row that fits.
    """
    best: dict[str, dict[_Key, dict[str, Any]]] = defaultdict(dict)
    for row in rows.to_pylist():
        attrs = json.loads(row["attrs"])
        key = (attrs["num_devices"], attrs["topology_tier"], attrs["message_bytes"])
        row["dtype"] = dtype_name(row["input_dtypes"].split(";")[0])
        table = best[row["kernel_type"]]
        if key not in table or _preference(row) <= _preference(table[key]):
            table[key] = row
    for kernel, table in sorted(best.items()):
        # A whole-model timing includes waiting for peers, so it must not stand between two measured sizes.
        measured = {key[:2] for key, row in table.items() if row["source"] != "profile"}
        kept = {key: row for key, row in sorted(table.items()) if row["source"] != "profile" or key[:2] not in measured}
        records = [_record(key, row, overheads.get(OPS.get(kernel, ""), {})) for key, row in kept.items()]
        headings = [*TABLE_COLUMNS, *[PROFILING_AVERAGE] * any(PROFILING_AVERAGE in record for record in records)]
        yield (
            kernel,
            pa.Table.from_pylist(
                records, pa.schema((heading, pa.string()) for heading in (*headings, *ORIGIN_COLUMNS))
            ),
        )


def _preference(row: Mapping[str, Any]) -> tuple[int, int]:
    dtypes = [*TABLE_DTYPES, row["dtype"]]
    return SOURCES.index(row["source"]), dtypes.index(row["dtype"])


def _record(key: _Key, row: Mapping[str, Any], overheads: Mapping[int, float]) -> dict[str, str]:
    num_devices, tier, message_bytes = key
    profiled = row["source"] == "profile"
    # Only our own times are raw. An adopted row already holds whatever its writer added.
    added = overheads.get(num_devices, 0.0) if row["source"] == "microbench" else 0.0
    duration = row["mean_us"] if profiled else row["median_us"] + added
    text = str(duration) if row["source"] == "database" else f"{duration:.2f}"
    return {
        "message_bytes": str(message_bytes),
        "num_devices": str(num_devices),
        "dtype": TABLE_DTYPES.get(row["dtype"], "DT_" + "".join(filter(str.isalnum, row["dtype"])).upper()),
        "topology_tier": str(tier),
        PROFILING_AVERAGE if profiled else "Duration(us)": text,
        "bandwidth_gbps": f"{message_bytes / duration / 1000:.2f}",
        "Spread": "" if row["spread"] is None else f"{row['spread']:.3f}",
        "Samples": "" if row["sample_count"] is None else str(row["sample_count"]),
        "Source": row["source"],
        "Run ID": row["run_id"],
    }
