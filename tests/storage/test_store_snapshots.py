import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from made_up import A3, CPU
from stored import contents, measure, measure_all_reduce, measure_and_publish, published

from opledger.core.errors import InputError
from opledger.storage import snapshots
from opledger.storage.location import store_at
from opledger.tasks.config_schema import Keep
from opledger.tasks.publishing.publish import publish


def names(store):
    return snapshots.names(snapshots.history(store))


def test_publishing_twice_and_elsewhere_gives_identical_bytes(store, tmp_path):
    measure(store, {1: 1.0, 2: 2.0})
    measure(store, {1: 3.0}, A3)
    measure_all_reduce(store, CPU, 50.0)
    first, before = publish(store).snapshot, contents(store.root)
    assert (publish(store).snapshot, contents(store.root)) == (first, before)
    elsewhere = store_at(tmp_path / "elsewhere")
    shutil.copytree(store.measurements, elsewhere.measurements)
    assert (publish(elsewhere).snapshot, contents(elsewhere.database)) == (first, contents(store.database))


def test_rollback_steps_back_and_ends_at_the_newest_snapshot(store, opledger):
    first, second, third = (measure_and_publish(store, {1: time}) for time in (1.0, 2.0, 3.0))

    def roll_back(*arguments):
        return opledger("rollback", "--store", store.root, "--json", *arguments)

    assert (roll_back().json["snapshot"], published(store.database)) == (second, {1: 2.0})
    assert (roll_back().json["snapshot"], published(store.database)) == (first, {1: 1.0})
    assert "is the oldest" in roll_back().err
    assert (roll_back("--to", "../runs").status, snapshots.current(store)) == (2, first)
    assert roll_back("--to", second).json["snapshot"] == second
    assert snapshots.names(roll_back("--list").json["history"]) == [first, second, third]
    assert (publish(store).snapshot, roll_back("--to", third).json["held"]) == (second, False)
    assert (publish(store).snapshot, published(store.database)) == (third, {1: 3.0})


def test_rollback_refuses_a_snapshot_that_was_altered(store, opledger):
    first, second = (measure_and_publish(store, {1: time}) for time in (1.0, 2.0))
    (store.snapshots / first / "database" / str(CPU) / "Add.csv").unlink()
    result = opledger("rollback", "--store", store.root)
    assert (result.status, snapshots.current(store)) == (1, second)
    assert "Add.csv" in result.err


def test_edits_made_through_the_link_are_set_aside(store):
    measure_and_publish(store, {1: 1.0})
    (store.database / "notes.txt").write_text("mine")
    publish(store)
    assert not (store.database / "notes.txt").exists()
    assert [path.read_text() for path in store.snapshots.glob("*.edited-*/database/notes.txt")] == ["mine"]


def test_someone_elses_database_directory_is_not_replaced(store):
    store.database.mkdir(parents=True)
    with pytest.raises(InputError, match="must be opledger's own link"):
        measure_and_publish(store, {1: 1.0})


def test_pruning_keeps_the_newest_snapshots_and_the_current_one(store):
    made = [measure_and_publish(store, {1: time}) for time in (1.0, 2.0, 3.0, 4.0)]
    snapshots.roll_back(store, made[0])
    snapshots.prune(store, 2)
    assert names(store) == [made[0], *made[2:]]
    assert {path.name for path in store.snapshots.iterdir() if path.is_dir()} == set(names(store))
    assert published(store.database) == {1: 1.0}


def test_the_publish_command_prunes_only_as_a_configuration_says(store, opledger, tmp_path):
    made = [measure_and_publish(store, {1: time}) for time in (1.0, 2.0, 3.0)]
    (tmp_path / "config.yaml").write_text("keep: {snapshots: 2}")
    assert (opledger("publish", "--store", store.root).status, names(store)) == (0, made)
    assert (opledger("publish", "--store", store.root, "--config", "config.yaml").status, names(store)) == (0, made[1:])


def test_old_captures_are_pruned_and_nothing_else_of_a_run(store):
    for run in ("old", "new"):
        (store.runs / run / "captures" / "rank0").mkdir(parents=True)
        (store.runs / run / "manifest.json").write_text("{}")
    measure(store, {1: 1.0})
    for path in (*store.measurements.rglob("*"), *(store.runs / "old").rglob("*")):
        os.utime(path, (0, 0))
    before = contents(store.measurements), contents(store.runs)
    publish(store, Keep())
    assert list(store.runs.glob("*/captures")) == [store.runs / "new" / "captures"]
    assert (contents(store.measurements), contents(store.runs)) == before


def test_concurrent_publishers_leave_every_row_published(store):
    with ThreadPoolExecutor(4) as pool:
        made = list(pool.map(lambda tokens: measure_and_publish(store, {tokens: 1.0}), range(1, 5)))
    assert published(store.database) == dict.fromkeys(range(1, 5), 1.0)
    assert set(names(store)) == set(made)
    assert not any(snapshots.altered_files(store.snapshots / name) for name in made)


def test_a_kill_at_any_step_of_a_publication_leaves_a_whole_database(store, tmp_path):
    measure_and_publish(store, {1: 1.0})
    old = measure_and_publish(store, {1: 2.0})
    measure(store, {1: 3.0, 2: 4.0})
    killed = tmp_path / "killed"
    subprocess.run([sys.executable, Path(__file__).with_name("kill_publisher.py"), store.root, killed], check=True)
    before, new = contents(store.database), publish(store).snapshot
    whole = {old: before, new: contents(store.database)}

    copies = [store_at(path) for path in killed.iterdir()]
    assert len(copies) > 20
    assert {snapshots.current(copy) for copy in copies} == {old, new}
    for copy in copies:
        assert contents(copy.database) == whole[snapshots.current(copy)]
        assert publish(copy, Keep(snapshots=2)).snapshot == new
        assert (snapshots.roll_back(copy), contents(copy.database)) == (old, before)
