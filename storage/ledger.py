"""The Parquet ledger: every measurement, appended and never changed.

The ledger is made of parts. A part is one file, `<run id>.<sequence>.parquet`, in its stack's directory. The sequence
orders a device's parts as they were recorded, whatever the clock said. A retraction is a part too, without rows.
"""

import json
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, fields
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from opledger.core.collective import OPS, Collective
from opledger.core.errors import InputError
from opledger.core.measurement import Measurement, Provenance
from opledger.core.method import METHOD_COLUMNS, Method, settings_of
from opledger.core.stack import Stack
from opledger.storage.columns import with_columns
from opledger.storage.files import replacing
from opledger.storage.schema import FORMAT_VERSION, SCHEMA, VERSION_KEY, completed, method_name, stored_columns
from opledger.storage.store import Store

# How many rows are held as Python objects at one time.
_CHUNK = 10_000
# A part of format 1 has four digits here, which only number the parts of its own run.
_SEQUENCE = re.compile(r"\.(\d{13,15})\.parquet$")
# Thousands of rows share a method, whose name is then hashed once.
_method = lru_cache(Method)


def to_table(
    stack: Stack, run_id: str, measurements: Sequence[Measurement], provenance: Provenance, cluster: str = ""
) -> pa.Table:
    """The measurements as rows for `append`. Imported ones have no cluster."""
    shared = {
        "run_id": run_id,
        "stack": str(stack),
        "cluster": cluster,
        "device_name": provenance.device_name,
        "driver": provenance.driver,
        "libraries": json.dumps(dict(provenance.libraries), sort_keys=True),
        "environment": json.dumps(dict(provenance.environment), sort_keys=True),
        "settings": settings_of(provenance.environment),
        "grid": ",".join(map(str, provenance.grid)),
        "opledger_version": version("opledger"),
        "accepted_from": "",
    }
    chunks = (measurements[start : start + _CHUNK] for start in range(0, len(measurements) or 1, _CHUNK))
    return pa.concat_tables(pa.Table.from_pylist([_row(each, shared) for each in chunk], SCHEMA) for chunk in chunks)


def _row(measurement: Measurement, shared: dict[str, str]) -> dict[str, Any]:
    case, statistics = measurement.case, measurement.statistics
    row = shared | {field.name: getattr(measurement, field.name) for field in fields(measurement)} | case.to_json()
    row |= {
        "case_id": case.id,
        "measured_at": measurement.measured_at_ns,
        "method": method_name(row["source"], row["timing"], lambda: _method(*(row[name] for name in METHOD_COLUMNS))),
        "launched_kernels": ";".join(measurement.launched_kernels),
        "counters": json.dumps(dict(measurement.counters), sort_keys=True) if measurement.counters else "",
        **{name: case.attrs.get(name) for name in ("message_bytes", "num_devices", "topology_tier")},
        **(asdict(statistics) if statistics else {"sample_count": 0, "method": ""}),
    }
    if statistics and measurement.ranks and case.kernel_type in OPS:
        bandwidths = Collective.from_case(case).bandwidths_gb_s(statistics.median_us)
        row["algorithm_bandwidth_gb_s"], row["bus_bandwidth_gb_s"] = bandwidths
    return row


def append(store: Store, stack: Stack, run_id: str, table: pa.Table) -> None:
    """Adds one part to a run, whole or not at all. A run has one writer at a time."""
    if not table.num_rows:
        return
    sequence = next_sequence(store, stack)
    stamps = {"sequence": sequence, "recorded_at": time.time_ns()}
    stamped = {name: pa.repeat(pa.scalar(at, SCHEMA.field(name).type), len(table)) for name, at in stamps.items()}
    table = with_columns(table, **stamped).cast(SCHEMA)
    with replacing(store.measurements / str(stack) / f"{run_id}.{sequence:013d}.parquet") as scratch:
        pq.write_table(table, scratch, compression="zstd", row_group_size=65536, write_page_checksum=True)


def next_sequence(store: Store, stack: Stack) -> int:
    """A hybrid logical clock: the time in milliseconds, or one more than the highest sequence if that is later.

    It counts across a device's stacks, because they share their collectives.
    """
    earlier = (store.measurements / stack.device).glob("*/*/[!.]*.parquet")
    return max(time.time_ns() // 10**6, 1 + max(map(sequence_of, earlier), default=0))


def sequence_of(part: Path) -> int:
    """A part's place in the order of recording. It is 0 for every part of format 1."""
    match = _SEQUENCE.search(part.name)
    return int(match[1]) if match else 0


def run_of(part: Path) -> str:
    return part.name.partition(".")[0]


def stacks(store: Store) -> list[Stack]:
    directories = store.measurements.glob("*/*/*")
    return sorted(Stack(*path.parts[-3:]) for path in directories if any(path.glob("[!.]*.parquet")))


def parts(store: Store, stack: Stack, run_id: str = "[!.]*") -> list[Path]:
    """A stack's parts, or those of one of its runs, in the order in which they were recorded."""
    paths = (store.measurements / str(stack)).glob(f"{run_id}.*.parquet")
    return sorted(paths, key=lambda path: (sequence_of(path), path.name))


def batches(paths: Sequence[Path], columns: Sequence[str]) -> Iterator[pa.Table]:
    """Reads parts of any format up to today's, with today's columns."""
    for path in paths:
        with opened(path) as file:
            stored = stored_columns(columns, file.schema_arrow.names)
            for group in range(file.num_row_groups):
                yield completed(file.read_row_group(group, columns=stored), columns)


@contextmanager
def opened(path: Path) -> Iterator[pq.ParquetFile]:
    """A part of a known format. Whatever goes wrong in reading it becomes an InputError that names it."""
    try:
        with pq.ParquetFile(path, page_checksum_verification=True) as file:
            written = int((file.schema_arrow.metadata or {}).get(VERSION_KEY, 0))
            if written > FORMAT_VERSION:
                raise InputError(f"{path} has ledger format {written}, not {FORMAT_VERSION}; upgrade opledger")
            if written < 1:
                raise InputError(f"{path} is no part of a ledger: it names no format; move it out of the store")
            yield file
    except (ValueError, KeyError, TypeError, OSError, pa.ArrowException) as error:
        raise InputError(f"{path} is damaged ({error}); restore it or move it out of the store") from error


def read(paths: Sequence[Path], columns: Sequence[str]) -> pa.Table:
    return pa.concat_tables([SCHEMA.empty_table().select(list(columns)), *batches(paths, columns)])
