"""Captures recorded on Ascend hardware, against sums made with the standard library."""

import csv
import sqlite3
from contextlib import closing
from decimal import Decimal

import pytest

from opledger.collectors.captures.checks import check_capture
from opledger.collectors.captures.kernels import read_kernels
from opledger.collectors.captures.layout import find_captures

PROFILES = {
    "msprof-matmul-sweep": ["operator"],
    "msprof-small": ["operator"],
    "torch-small": ["operator"],
    "allreduce-2rank-level0": ["communication"],
    "allreduce-2rank-level1": ["operator", "communication"],
    "allreduce-2rank-db": ["operator", "communication"],
    "llm-training": ["operator", "communication"],
}


def times(folder):
    """Each kernel's start in nanoseconds and duration in microseconds."""
    for path in (*folder.rglob("op_summary_*.csv"), *folder.rglob("kernel_details.csv")):
        prefix = "Task " if path.name.startswith("op_summary") else ""
        with path.open(newline="") as file:
            for row in csv.DictReader(file):
                yield int(Decimal(row[f"{prefix}Start Time(us)"]) * 1000), Decimal(row[f"{prefix}Duration(us)"])
    for path in folder.rglob("ascend_pytorch_profiler_*.db"):
        with closing(sqlite3.connect(f"{path.absolute().as_uri()}?immutable=1", uri=True)) as connection:
            for source in ("TASK JOIN COMPUTE_TASK_INFO USING (globalTaskId)", "COMMUNICATION_OP"):
                for start, end in connection.execute(f"SELECT startNs, endNs FROM {source}"):
                    yield start, Decimal(end - start) / 1000


@pytest.mark.parametrize("name", PROFILES)
def test_it_passes_the_profiles_that_fit_it_and_no_other(recorded_captures, name):
    for expect in (None, "operator", "communication"):
        assert (check_capture(recorded_captures / name, expect) == []) == (expect in (None, *PROFILES[name]))


@pytest.mark.parametrize("name", PROFILES)
def test_every_row_is_accounted_for(recorded_captures, importer, name):
    starts, durations = zip(*times(recorded_captures / name), strict=True)
    importer(recorded_captures / name)
    assert importer(recorded_captures / name).run_id is None
    assert importer.ledger.sample_count.sum() == len(durations)
    assert importer.total_us == pytest.approx(float(sum(durations)), rel=1e-12)
    tables = [read_kernels(capture) for capture in find_captures(recorded_captures / name)]
    assert sorted(start for table in tables for start in table["start_ns"].to_pylist()) == sorted(starts)


@pytest.mark.parametrize("name", ["allreduce-2rank-db", "allreduce-2rank-level1"])
def test_the_database_and_the_timeline_give_the_same_sizes(recorded_captures, importer, name):
    # These folders hold two ranks of a job of eight.
    importer(recorded_captures / name / "rank0_ascend_pt", world_size=8)
    rows = importer.ledger.query("kernel_type == 'hcom_allReduce_'")
    assert rows.message_bytes.tolist()[:2] == [4_097_000 * 4, 16_781_312 * 4]
    assert set(zip(rows.num_devices, rows.topology_tier, strict=True)) == {(8, 1)}
    # The first call, of some 80 ms, waits for the other ranks to start.
    assert rows.reason.str.partition(":")[0].tolist()[:2] == ["mostly waiting", ""]
