from pathlib import Path

import pytest
import yaml
from made_up import A3, A3_CALIBRATED, CPU, rows
from stored import contents, measure, measure_all_reduce, measure_and_publish, published

from opledger.tasks.publishing.publish import publish


@pytest.fixture
def pull(opledger, store):
    return lambda *arguments, stack=CPU, to="db": opledger(
        "pull", "--store", store.root, "--stack", stack, to, *arguments
    )


def overwrite(path, text):
    path.unlink()
    path.write_text(text)


@pytest.mark.parametrize("stack", [A3, A3_CALIBRATED])
def test_a_stack_comes_with_its_own_communication_tables_and_nothing_else(store, pull, tmp_path, stack):
    for each in (CPU, A3, A3_CALIBRATED):
        measure(store, {1: 1.0}, each)
    measure_all_reduce(store, CPU, 40.0)
    measure_all_reduce(store, A3, 50.0)
    publish(store)
    result = pull(stack=stack)
    database = Path(result.out.strip())
    assert (result.status, database) == (0, tmp_path / "db" / str(stack))
    reference = yaml.safe_load((database / "op_mapping.yaml").read_bytes())["communication_data_ref"]
    assert len(rows(database / reference / "hcom_allReduce_.csv")) == 1
    for folder in (".", reference):
        assert contents(database / folder) == contents(store.database / str(stack) / folder)
    assert len(contents(tmp_path / "db")) == len(contents(database)) + len(contents(database / reference))


def test_a_pinned_snapshot_is_pulled_instead_of_the_current_one(store, pull, tmp_path):
    first, second = (measure_and_publish(store, {1: time}) for time in (1.0, 2.0))
    assert pull("--snapshot", first, "--json").json["snapshot"] == first
    assert published(tmp_path / "db") == {1: 1.0}
    assert [pull("--json").json["changed"] for _ in range(2)] == [True, False]
    assert published(tmp_path / "db") == {1: 2.0}
    assert second in pull("--snapshot", "0123456789ab").err


def test_the_previous_copy_outlives_one_pull_and_no_more(store, pull, tmp_path):
    copies = []
    for time in (1.0, 2.0, 3.0):
        measure_and_publish(store, {1: time})
        pull()
        copies.append((tmp_path / "db").resolve())
    assert [copy.exists() for copy in copies] == [False, True, True]
    assert published(copies[1]) == {1: 2.0}


@pytest.mark.parametrize("damage", ["table", "table and manifest", "missing table", "missing manifest"])
def test_a_damaged_snapshot_never_replaces_a_good_copy(store, pull, tmp_path, damage):
    first = store.snapshots / measure_and_publish(store, {1: 1.0})
    pull()
    second = store.snapshots / measure_and_publish(store, {1: 2.0})
    table = f"database/{CPU}/Add.csv"
    if damage.startswith("missing"):
        (second / (table if "table" in damage else "manifest.json")).unlink()
    else:
        for file in (table, "manifest.json") if "manifest" in damage else (table,):
            overwrite(second / file, (first / file).read_text())
    result = pull()
    assert (result.status, published(tmp_path / "db")) == (1, {1: 1.0})
    assert f"snapshot {second.name} is damaged" in result.err


@pytest.mark.parametrize("kind", ["directory", "file", "link", "working directory"])
def test_what_pull_did_not_make_is_left_alone(store, pull, tmp_path, monkeypatch, kind):
    measure_and_publish(store, {1: 1.0})
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs" / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to("theirs")
    (tmp_path / "empty").mkdir()
    monkeypatch.chdir(tmp_path / "empty")
    before = contents(tmp_path)
    target = {"directory": "../theirs", "file": "../theirs/notes.txt", "link": "../link", "working directory": "."}
    assert (pull(to=target[kind]).status, contents(tmp_path)) == (2, before)


def test_an_empty_directory_will_do_and_then_belongs_to_one_stack(store, pull, tmp_path):
    measure(store, {1: 5.0}, A3)
    measure_and_publish(store, {1: 1.0})
    (tmp_path / "db").mkdir()
    assert pull(to="db/").status == 0
    assert f"holds {CPU}" in pull(stack=A3).err
    assert published(tmp_path / "db") == {1: 1.0}


def test_an_edited_copy_is_restored_and_the_edits_are_kept(store, pull, tmp_path):
    measure_and_publish(store, {1: 1.0})
    pull()
    overwrite(tmp_path / "db" / str(CPU) / "Add.csv", "mine")
    assert pull("--json").json["changed"]
    assert published(tmp_path / "db") == {1: 1.0}
    assert [path.read_text() for path in tmp_path.glob(".db.opledger/*.edited-*/**/Add.csv")] == ["mine"]


def test_a_missing_snapshot_or_stack_is_explained_and_nothing_is_made(store, pull, tmp_path):
    assert "has no snapshot" in pull("--json").json["error"]
    measure_and_publish(store, {1: 1.0})
    result = pull(stack=A3)
    assert (result.status, [path.name for path in tmp_path.iterdir()]) == (2, ["store"])
    assert f"it has {CPU}" in result.err
