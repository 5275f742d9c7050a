import shutil
from dataclasses import replace
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import A3, CPU, clock_at, record, record_in_format_1, timed
from stored import EVENTS, add, measure

from opledger.core.case import CASE_COLUMNS, Case
from opledger.core.errors import InputError
from opledger.core.measurement import Provenance
from opledger.storage import ledger
from opledger.storage.latest import latest
from opledger.storage.location import store_at
from opledger.storage.schema import SCHEMA


def append(store, run_id, times):
    measurements = [timed(add(tokens), time, **EVENTS) for tokens, time in times.items()]
    ledger.append(store, CPU, run_id, ledger.to_table(CPU, run_id, measurements, Provenance()))


def latest_times(store):
    return {row["case_id"]: row["median_us"] for row in latest(store, CPU).select(["case_id", "median_us"]).to_pylist()}


def test_a_measurement_comes_back_as_it_was_recorded(store):
    measurement = timed(add(4), 12.5, timing="event", counters={"mac_ratio": 0.5}, launched_kernels=("Add", "Cast"))
    run_id = record(store, CPU, measurement)
    (row,) = ledger.read(ledger.parts(store, CPU), SCHEMA.names).to_pylist()
    assert Case.from_json({name: row[name] for name in CASE_COLUMNS}) == measurement.case
    assert (row["run_id"], row["case_id"], row["stack"]) == (run_id, measurement.case.id, str(CPU))
    assert (row["samples_us"], row["median_us"], row["sample_count"]) == ([12.5] * 3, 12.5, 3)
    assert (row["counters"], row["launched_kernels"]) == ('{"mac_ratio": 0.5}', "Add;Cast")
    assert row["measured_at"].value == measurement.measured_at_ns


def test_pandas_reads_every_stack_and_no_half_written_part(store):
    measure(store, {1: 1.0})
    measure(store, {1: 2.0, 2: 3.0}, A3)
    (store.measurements / str(CPU) / ".run.0000.parquet.0a1b2c3d").write_bytes(b"PAR1")
    frame = pd.read_parquet(store.measurements)
    assert frame.groupby("stack").median_us.sum().to_dict() == {str(CPU): 1.0, str(A3): 5.0}
    assert ledger.stacks(store) == [A3, CPU]


def test_a_part_of_a_newer_format_is_refused(store):
    measure(store, {1: 1.0})
    (part,) = ledger.parts(store, CPU)
    assert pq.read_schema(part).metadata[b"opledger.format_version"] == b"3"
    pq.write_table(pq.read_table(part).replace_schema_metadata({"opledger.format_version": "4"}), part)
    with pytest.raises(InputError, match="ledger format 4, not 3; upgrade"):
        latest(store, CPU)


@pytest.mark.parametrize("damage", ["emptied", "cut short", "one bit of a time"])
def test_a_damaged_part_is_named_and_never_published(store, opledger, damage):
    measure(store, {1: 1.0})
    (part,) = ledger.parts(store, CPU)
    content = bytearray(part.read_bytes())
    group = pq.read_metadata(part).row_group(0)
    column = next(each for each in map(group.column, range(group.num_columns)) if each.path_in_schema == "median_us")
    content[column.data_page_offset - 2] ^= 1
    part.write_bytes({"emptied": b"", "cut short": part.read_bytes()[:-20], "one bit of a time": content}[damage])
    result = opledger("publish", "--store", store.root)
    assert (result.status, store.database.exists()) == (2, False)
    assert f"{part} is damaged" in result.err


def test_a_run_that_lost_a_part_does_not_overwrite_another(store):
    append(store, "run", {1: 1.0})
    append(store, "run", {2: 2.0})
    ledger.parts(store, CPU)[0].unlink()
    append(store, "run", {3: 3.0})
    assert sorted(latest_times(store).values()) == [2.0, 3.0]


def test_the_latest_value_is_the_good_one_that_was_recorded_last_whatever_the_clocks_said(store):
    with clock_at(2_000_000_000):
        record(store, CPU, timed(add(1), 1.0, measured_at_ns=2 * 10**18))
    with clock_at(5):
        record(store, CPU, timed(add(1), 2.0, measured_at_ns=5 * 10**9))
    record(store, CPU, timed(add(1), 3.0, status="wrong", reason="differs from the reference"))
    assert latest_times(store) == {add(1).id: 2.0}
    rows = pd.read_parquet(store.measurements).sort_values("sequence")
    assert rows.median_us.tolist() == [1.0, 2.0, 3.0]
    assert [at.value // 10**9 for at in rows.recorded_at[:2]] == [2_000_000_000, 5]


def test_a_row_of_format_1_is_older_than_any_new_one(store):
    record_in_format_1(store, CPU, timed(add(1), 1.0, measured_at_ns=4 * 10**18))
    record(store, CPU, timed(add(1), 2.0))
    assert latest(store, CPU)["median_us"].to_pylist() == [1.0, 2.0]


def test_captures_go_by_their_own_dates_in_either_format(store):
    def captured(tokens, time, day):
        return timed(add(tokens), time, source="profile", timing="kernel", measured_at_ns=day * 86400 * 10**9)

    record_in_format_1(store, CPU, captured(1, 1.0, day=20), captured(2, 1.0, day=5))
    record(store, CPU, captured(3, 1.0, day=30))
    record(store, CPU, *(captured(tokens, 2.0, day=10) for tokens in (1, 2, 3)))
    assert latest_times(store) == {add(1).id: 1.0, add(2).id: 2.0, add(3).id: 1.0}


def test_a_column_that_a_later_release_adds_is_ignored(store):
    measure(store, {1: 1.0})
    (part,) = ledger.parts(store, CPU)
    pq.write_table(pq.read_table(part).append_column("humidity", pa.array([0.4])), part)
    assert latest_times(store) == {add(1).id: 1.0}


def test_a_parquet_file_that_is_no_part_is_named(store):
    measure(store, {1: 1.0})
    pq.write_table(pa.table({"a": [1]}), store.measurements / str(CPU) / "notes.1.parquet")
    with pytest.raises(InputError, match=r"notes\.1\.parquet is no part of a ledger"):
        latest(store, CPU)


@settings(max_examples=15)
@given(st.lists(st.lists(st.tuples(st.integers(1, 4), st.integers(1, 6), st.booleans()), max_size=4), max_size=6))
def test_skipping_superseded_parts_changes_no_answer(nights):
    expected = {}
    with TemporaryDirectory() as root, patch("opledger.storage.latest._FOLD_ROWS", 1):
        store = store_at(root)
        for night, results in enumerate(nights):
            failure = {"status": "error", "reason": "failed"}
            rows = [timed(add(n), night + 1.0, measured_at_ns=at, **({} if ok else failure)) for n, at, ok in results]
            ledger.append(store, CPU, f"run{night}", ledger.to_table(CPU, f"run{night}", rows, Provenance()))
            for row in (row for row in rows if row.status == "ok"):
                expected[row.case.id] = night + 1.0
        assert latest_times(store) == expected


def test_each_source_has_its_own_latest_value(store):
    measured = timed(add(1), 1.0)
    record(store, CPU, measured, replace(timed(add(1), 2.0), source="profile"))
    assert latest(store, CPU).select(["source", "median_us"]).to_pylist() == [
        {"source": "microbench", "median_us": 1.0},
        {"source": "profile", "median_us": 2.0},
    ]


@pytest.fixture
def indexed(store):
    """A ledger that is mostly history, and its index."""
    night = ledger.to_table(CPU, "old", [timed(add(tokens), 1.0, **EVENTS) for tokens in (1, 2, 3)], Provenance())
    ledger.append(store, CPU, "old", pa.concat_tables([night] * 3400).combine_chunks())
    append(store, "recent", {2: 2.0})
    latest(store, CPU)
    return store.root / "index" / f"{CPU}.parquet"


def test_the_index_changes_no_answer(store, indexed):
    measure(store, {3: 3.0, 4: 4.0})
    with_index = latest(store, CPU)
    assert with_index["median_us"].to_pylist() == [1.0, 2.0, 3.0, 4.0]
    indexed.unlink()
    assert latest(store, CPU).equals(with_index)


def test_parts_that_the_index_covers_are_not_read_again(store, indexed):
    ledger.parts(store, CPU, "old")[0].write_bytes(b"")
    assert sorted(latest_times(store).values()) == [1.0, 1.0, 2.0]


def test_the_index_forgets_a_part_that_was_removed(store, indexed):
    ledger.parts(store, CPU, "recent")[0].unlink()
    assert set(latest_times(store).values()) == {1.0}


def test_a_damaged_or_unwritable_index_is_done_without(store, indexed):
    expected = latest_times(store)
    indexed.write_bytes(indexed.read_bytes()[:100])
    assert latest_times(store) == expected
    shutil.rmtree(store.root / "index")
    (store.root / "index").touch()
    assert latest_times(store) == expected
