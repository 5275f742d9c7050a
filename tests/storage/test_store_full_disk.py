import itertools

import pandas as pd
import pytest
from runs import add, run_options
from stored import attempt, contents, measure, measure_and_publish, published, start_run

from opledger.core.errors import OpledgerError
from opledger.storage import snapshots
from opledger.storage.location import store_at
from opledger.storage.runs import RunDirectory, manifests
from opledger.tasks.publishing.publish import publish


@pytest.fixture
def store(disk):
    return store_at(disk.path / "store")


def test_a_run_that_fills_the_disk_loses_no_finished_case(store, disk, opledger):
    run, finished = start_run(store, *range(1, 100)), {}
    disk.fill(leaving=4096)
    with pytest.raises(OpledgerError, match=r"the disk is full at .*journal\.jsonl"):
        for tokens in range(1, 100):
            run.add(attempt(tokens, 5.0))
            finished[tokens] = 5.0
    with pytest.raises(OpledgerError, match="the disk is full"):
        run.record_journaled()
    disk.free()
    # Another device's thread finds room again before the run ends.
    run.add(attempt(99, 7.0))
    run.close()
    assert opledger("publish", "--store", store.root).status == 0
    assert finished and published(store.database) == finished | {99: 7.0}
    assert len(pd.read_parquet(store.measurements)) == len(finished) + 1


def test_a_real_run_stops_at_a_full_disk_and_resumes(store, disk, opledger, prefect, tmp_path, monkeypatch):
    options = [*run_options(tmp_path, [add(64 * size) for size in range(1, 41)]), "--store", store.root]
    append, lines = RunDirectory.append_to_journal, itertools.count(1)

    def fill_after_the_third(directory, record):
        append(directory, record)
        if next(lines) == 3:
            disk.fill()

    monkeypatch.setattr(RunDirectory, "append_to_journal", fill_after_the_third)
    stopped = opledger("run", *options)
    assert stopped.status == 1
    assert "the disk is full" in stopped.json["error"] and "Traceback" not in stopped.err
    disk.free()
    ((directory, _),) = manifests(store)
    finished = {record["case_id"]: record["at_ns"] for record in directory.recover_journal()}
    assert 3 <= len(finished) < 40

    resumed = opledger("run", *options, "--resume")
    assert (resumed.json["run_id"], resumed.json["cases"]) == (directory.id, {"ok": 40})
    ledger = pd.read_parquet(store.measurements)
    assert len(ledger) == 40
    assert finished.items() <= {(row.case_id, row.measured_at.value) for row in ledger.itertuples()}


def test_a_part_that_does_not_fit_leaves_nothing_behind(store, disk):
    measure(store, {1: 1.0})
    before = contents(store.measurements)
    disk.fill(leaving=4096)
    with pytest.raises(OpledgerError, match=r"the disk is full at .*\.parquet"):
        measure(store, {2: 2.0})
    assert contents(store.measurements) == before


def test_a_publication_that_fills_the_disk_keeps_the_last_database(store, disk, opledger):
    old = measure_and_publish(store, {1: 1.0})
    measure(store, {1: 2.0})
    # With a page more each time, every write in turn is the one that fails.
    for pages in range(100):
        disk.fill(leaving=4096 * pages)
        result = opledger("publish", "--store", store.root)
        disk.free()
        if result.status == 0:
            break
        assert (result.status, result.err.count("\n")) == (1, 1)
        assert "the disk is full" in result.err
        assert (snapshots.current(store), published(store.database)) == (old, {1: 1.0})
    assert pages > 3
    assert published(store.database) == {1: 2.0}


def test_a_pull_that_fills_the_disk_keeps_the_last_copy(disk, opledger, tmp_path):
    store = store_at(tmp_path / "opledger-store")
    measure(store, {1: 1.0})
    (stack,) = publish(store).rows
    opledger("pull", "--stack", stack, disk.path / "db")
    measure_and_publish(store, {1: 2.0})
    disk.fill(leaving=4096)
    result = opledger("pull", "--stack", stack, disk.path / "db")
    assert (result.status, published(disk.path / "db")) == (1, {1: 1.0})
    assert "the disk is full" in result.err
