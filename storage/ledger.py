"""The Parquet ledger: every measurement, appended and never changed."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict, fields
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from opledger.core.case import CASE_COLUMNS
from opledger.core.collective import OPS, Collective
from opledger.core.errors import InputError
from opledger.core.measurement import Measurement, Provenance
from opledger.core.stack import Stack
from opledger.storage.files import replacing
from opledger.storage.store import Store

FORMAT_VERSION = 1
# Rows that are held as Python objects at one time.
_CHUNK = 10_000
_VERSION_KEY = b"opledger.format_version"


def _columns(kind: pa.DataType, *names: str) -> list[pa.Field]:
    return [pa.field(name, kind) for name in names]


SCHEMA = pa.schema(
    [
        *_columns(pa.string(), "run_id", "case_id", "stack", *CASE_COLUMNS, "source", "status", "reason"),
        *_columns(pa.timestamp("ns", "UTC"), "measured_at"),
        *_columns(pa.int64(), "sample_count"),
        *_columns(pa.float64(), "median_us", "mean_us", "std_us", "min_us", "spread", "uncertainty"),
        *_columns(pa.list_(pa.float64()), "samples_us", "rank_median_us"),
        *_columns(pa.list_(pa.int64()), "ranks"),
        *_columns(pa.int64(), "message_bytes", "num_devices", "topology_tier"),
        *_columns(pa.float64(), "algorithm_bandwidth_gb_s", "bus_bandwidth_gb_s", "device_seconds"),
        *_columns(pa.int64(), "flops", "bytes_moved", "attempts", "operator_version"),
        *_columns(pa.string(), "timing", "cache", "place", "launched_kernels", "core_type", "op_state", "counters"),
        *_columns(pa.string(), "device_name", "driver", "libraries", "environment", "grid", "opledger_version"),
    ],
    metadata={_VERSION_KEY: str(FORMAT_VERSION)},
)


def to_table(stack: Stack, run_id: str, measurements: Sequence[Measurement], provenance: Provenance) -> pa.Table:
    shared = {
        "run_id": run_id,
        "stack": str(stack),
        "device_name": provenance.device_name,
        "driver": provenance.driver,
        "libraries": json.dumps(dict(provenance.libraries), sort_keys=True),
        "environment": json.dumps(dict(provenance.environment), sort_keys=True),
        "grid": ",".join(map(str, provenance.grid)),
        "opledger_version": version("opledger"),
    }
    chunks = (measurements[start : start + _CHUNK] for start in range(0, len(measurements) or 1, _CHUNK))
    return pa.concat_tables(pa.Table.from_pylist([shared | _row(each) for each in chunk], SCHEMA) for chunk in chunks)


def _row(measurement: Measurement) -> dict[str, Any]:
    case, statistics = measurement.case, measurement.statistics
    row = {field.name: getattr(measurement, field.name) for field in fields(measurement)} | case.to_json()
    row |= {
        "case_id": case.id,
        "measured_at": measurement.measured_at_ns,
        "launched_kernels": ";".join(measurement.launched_kernels),
        "counters": json.dumps(dict(measurement.counters), sort_keys=True) if measurement.counters else "",
        **{name: case.attrs.get(name) for name in ("message_bytes", "num_devices", "topology_tier")},
        **(asdict(statistics) if statistics else {"sample_count": 0}),
    }
    if statistics and measurement.ranks and case.kernel_type in OPS:
        bandwidths = Collective.from_case(case).bandwidths_gb_s(statistics.median_us)
        row["algorithm_bandwidth_gb_s"], row["bus_bandwidth_gb_s"] = bandwidths
    return row


def append(store: Store, stack: Stack, run_id: str, table: pa.Table) -> None:
    """Adds one part to a run, whole or not at all. A run has one writer at a time."""
    if table.num_rows:
        # Not their count: an earlier part may have been moved away as damaged.
        number = 1 + max((int(path.suffixes[-2][1:]) for path in parts(store, stack, run_id)), default=-1)
        with replacing(store.measurements / str(stack) / f"{run_id}.{number:04d}.parquet") as scratch:
            pq.write_table(table, scratch, compression="zstd", row_group_size=65536, write_page_checksum=True)


def stacks(store: Store) -> list[Stack]:
    directories = store.measurements.glob("*/*/*")
    return sorted(Stack(*path.parts[-3:]) for path in directories if any(path.glob("[!.]*.parquet")))


def parts(store: Store, stack: Stack, run_id: str = "[!.]*") -> list[Path]:
    return sorted((store.measurements / str(stack)).glob(f"{run_id}.*.parquet"), key=lambda path: path.name)


def batches(paths: Sequence[Path], columns: Sequence[str]) -> Iterator[pa.Table]:
    for path in paths:
        try:
            with pq.ParquetFile(path, page_checksum_verification=True) as file:
                written = int((file.schema_arrow.metadata or {}).get(_VERSION_KEY, 0))
                if written != FORMAT_VERSION:
                    raise InputError(f"{path} has ledger format {written}, not {FORMAT_VERSION}; upgrade opledger")
                for group in range(file.num_row_groups):
                    yield file.read_row_group(group, columns=list(columns))
        except (pa.ArrowInvalid, OSError) as error:
            raise InputError(f"{path} is damaged ({error}); restore it or move it out of the store") from error


def read(paths: Sequence[Path], columns: Sequence[str]) -> pa.Table:
    return pa.concat_tables([SCHEMA.empty_table().select(list(columns)), *batches(paths, columns)])
