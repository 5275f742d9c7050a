"""Ledgers of made-up times, for tests of what comes after measuring."""

import csv
import itertools
from dataclasses import replace
from unittest.mock import patch

import pyarrow.parquet as pq

from opledger.collectors.operators.catalogue import load_catalogue
from opledger.core.case import Case
from opledger.core.collective import is_collective
from opledger.core.measurement import Measurement, Provenance, new_run_id
from opledger.core.stack import Stack
from opledger.core.statistics import Statistics
from opledger.core.tensors import parse_specs
from opledger.storage import ledger

CPU = Stack.parse("CPU_test/pytorch/torch2.13.0")
A3 = Stack.parse("ATLAS_800_A3_752T_128G_DIE/vllm_ascend/vllm0.15.0_torch2.9.0_cann8.5")
A3_CALIBRATED = replace(A3, version="vllm0.18.0_torch2.9.0_cann8.5")

_CATALOGUE = load_catalogue()
_CLOCK = itertools.count(1_790_000_000 * 10**9, 10**6)


def case(kernel, inputs, **attrs):
    return _CATALOGUE[kernel].complete(Case.of(kernel, parse_specs(inputs), (), attrs))


def made_up_us(case):
    """A time that grows in a straight line with the case's work."""
    if is_collective(case.kernel_type):
        return 50 + case.attrs["message_bytes"] / 1e3
    operator = _CATALOGUE[case.kernel_type]
    return 2 + operator.flops(case) / 5e4 + operator.bytes_moved(case) / 5e3


def timed(case, microseconds, **fields):
    samples = (microseconds,) * 3
    defaults = {"status": "ok", "measured_at_ns": next(_CLOCK), "statistics": Statistics.of(samples)}
    return Measurement(case, samples_us=samples, **defaults | fields)


def record(store, stack, *measurements, grid=(2,), cluster="", environment=None):
    run_id = new_run_id()
    provenance = Provenance(grid=grid, environment=environment or {})
    ledger.append(store, stack, run_id, ledger.to_table(stack, run_id, measurements, provenance, cluster))
    return run_id


def rows(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def record_in_format_1(store, stack, *measurements, environment=None):
    """Writes a part as the first release did. tests/compatibility has a store that it really wrote."""
    run_id = new_run_id()
    table = ledger.to_table(stack, run_id, measurements, Provenance(grid=(2,), environment=environment or {}))
    table = table.select(range(table.column_names.index("cluster")))
    path = store.measurements / str(stack) / f"{run_id}.0000.parquet"
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table.replace_schema_metadata({"opledger.format_version": "1"}), path)
    return run_id


def clock_at(seconds):
    """Within this context, the machine's clock reads that many seconds since 1970."""
    return patch("time.time_ns", lambda: seconds * 10**9)
