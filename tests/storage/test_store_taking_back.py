"""Any number can be taken back, explained, and carried to another store."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest
import yaml
from made_up import A3, CPU, record, rows, timed
from stored import EVENTS, add, attempt, contents, measure, measure_all_reduce, published, start_run
from their_database import product, write_database

from opledger import Database, OpledgerError
from opledger.core.collective import Collective
from opledger.storage import latest, snapshots
from opledger.storage.location import store_at
from opledger.tasks.checking import history
from opledger.tasks.publishing.publish import publish

ADD_1 = ("Add", "bf16[1,1024]; bf16[1,1024]")
OTHER = replace(CPU, framework="other")


@pytest.fixture
def store(tmp_path):
    return store_at(tmp_path / "opledger-store")


@pytest.fixture(params=["read whole", "indexed"])
def indexes(request, monkeypatch):
    if request.param == "indexed":
        monkeypatch.setattr(latest, "_INDEXED_ROWS", 0)
        monkeypatch.setattr(latest, "_INDEXED_HISTORY", 0)
        monkeypatch.setattr(history, "_INDEXED_ROWS", 0)


def test_a_retraction_brings_the_earlier_value_back_keeps_the_rows_and_can_be_undone(opledger, store, indexes):
    measure(store, {1: 10, 2: 20})
    bad = measure(store, {1: 99, 4: 99})
    good_again = {1: 10, 2: 20}
    for options, times in (((), None), (("--reason", "hot card"), good_again), (("--undo",), {1: 99, 2: 20, 4: 99})):
        publish(store)
        result = opledger("retract", bad, *options, "--json")
        assert (result.status, result.json.get("rows")) == ((0, 2) if times else (2, None))
        times = times or {1: 99, 2: 20, 4: 99}
        assert published(store.database) == times
        assert history.read_histories(store, CPU)[add(1).id].published_us == times[1]
        assert len(pd.read_parquet(store.measurements)) == 4


def test_chosen_rows_can_be_retracted_and_runs_lists_why(opledger, store):
    run_id = measure(store, {1: 10, 2: 20})
    assert opledger("retract", run_id, "--reason", "a typo", "--case", add(2).id).status == 0
    assert "is retracted already" in opledger("retract", run_id, "--reason", "again", "--case", add(2).id).out
    assert published(store.database) == {1: 10}
    assert "1 cases retracted on" in opledger("runs").out
    assert [each["reason"] for each in opledger("runs", "--json").json["runs"][0]["retractions"]] == ["a typo"]
    assert "has no Ad; did you mean Add?" in opledger("retract", run_id, "--reason", "x", "--operator", "Ad").err
    assert "has no run '*'" in opledger("retract", "*", "--reason", "x").err


@pytest.mark.parametrize("kind", ["database", "capture"])
def test_retracting_a_stacks_only_import_unpublishes_it_and_importing_it_again_does_not(
    opledger, store, tmp_path, prof, kind
):
    path = write_database(tmp_path / "theirs", MatMulV2=[product(8, 20)]) if kind == "database" else prof.root
    run_id = opledger("import", path, "--stack", A3, "--json").json["run_id"]
    publish(store)
    assert opledger("retract", run_id, "--reason", "milliseconds").status == 0
    assert "is retracted (milliseconds)" in opledger("import", path, "--stack", A3).out
    assert (publish(store).rows, Database(store.root).kernels, opledger("report").status) == ({A3: 0}, [], 0)


def test_a_retracted_number_comes_back_through_no_copy_fault_or_rollback_in_silence(opledger, store, tmp_path):
    bad = measure(store, {1: 99})
    measure(store, {1: 10}, OTHER)
    publish(store)
    opledger("import", shutil.copytree(store.database, tmp_path / "copy"), "--stack", CPU)
    (store.rules(CPU) / "overrides.yaml").write_text("[")
    assert opledger("retract", bad, "--reason", "hot card").status == 1
    assert Database(store.database / str(CPU)).kernels == []
    (store.rules(CPU) / "overrides.yaml").unlink()
    assert publish(store).rows[CPU] == 0
    assert f"holds rows of run {bad}" in opledger("rollback", "--to", snapshots.history(store)[0]["snapshot"]).out


def test_an_accepted_value_falls_with_the_run_that_measured_it(opledger, store):
    measure(store, {1: 10})
    bad = record(store, CPU, timed(add(1), 99, status="suspect", reason="held back", **EVENTS))
    assert (opledger("accept", "--all").status, published(store.database)) == (0, {1: 99})
    assert (opledger("retract", bad, "--reason", "x").status, published(store.database)) == (0, {1: 10})


def rolled_back(opledger, store):
    for time in (10, 99):
        measure(store, {1: time})
        publish(store)
    assert opledger("rollback").status == 0
    measure(store, {2: 20})


@pytest.mark.parametrize("copied", ["not", "with links", "following links", "without links"])
def test_a_rollback_holds_until_it_is_lifted_also_in_a_copy(opledger, store, tmp_path, copied):
    rolled_back(opledger, store)
    if copied != "not":
        store = store_at(shutil.copytree(store.root, tmp_path / "copy", symlinks=copied != "following links"))
    if copied == "without links":
        store.database.unlink()
    assert opledger("query", *ADD_1, "--store", store.root).out.startswith("10.000 us")
    result = opledger("publish", "--store", store.root)
    assert (result.status, "rollback --lift" in result.out, published(store.database)) == (0, True, {1: 10})
    assert opledger("rollback", "--lift", "--store", store.root).status == 0
    assert published(store.database) == {1: 99, 2: 20}
    assert "nothing to lift" in opledger("rollback", "--lift", "--store", store.root).err


def test_a_rollback_and_a_retraction_reach_other_machines(opledger, machine):
    first = machine("a")
    for time in (10, 99):
        bad = measure(first, {1: time})
        publish(first)
    snapshots.roll_back(first)
    second = machine("b")
    assert (publish(second).rows, published(second.database)) == ({}, {1: 10})
    assert opledger("retract", bad, "--reason", "x", "--store", second.location).status == 0
    measure(first, {2: 20})
    snapshots.lift(first)
    assert (bool(publish(first).rows), published(first.database)) == (True, {1: 10, 2: 20})


def test_why_gives_the_run_the_method_and_each_row_that_lost(opledger, store):
    older, bad = measure(store, {1: 11, 2: 20, 3: 30}), measure(store, {1: 99})
    winner = measure(store, {1: 10})
    noisy = record(store, CPU, timed(add(1), 50, status="noisy", reason="a busy machine", **EVENTS))
    hot = record(store, CPU, timed(add(1), 5, cache="hot", **EVENTS))
    opledger("retract", bad, "--reason", "hot card")
    later = measure(store, {1: 12})

    (why,) = opledger("query", *ADD_1, "--why", "--json").json["why"]

    assert (why["run_id"], why["case_id"], why["method_parts"]["timing"]) == (winner, add(1).id, "event")
    assert [(each["run_id"], each["because"].split(": event")[0]) for each in why["beat"]] == [
        (later, "not in this snapshot"),
        (hot, "another method"),
        (noisy, "noisy: a busy machine"),
        (bad, "retracted: hot card"),
        (older, "older"),
    ]
    assert f"beat 11 us of run {older}: older" in opledger("query", *ADD_1, "--why").out


def test_why_finds_a_collective_that_another_stack_measured(opledger, store):
    measure(store, {1: 10})
    measure_all_reduce(store, OTHER, 40)
    publish(store)
    asked = opledger("query", "all_reduce", "--bytes", 1024, "--ranks", 2, "--stack", CPU, "--why", "--json")
    assert [(each["stack"], each["median_us"]) for each in asked.json["why"]] == [(str(OTHER), 40)]


def test_merging_brings_rows_runs_retractions_and_rules_and_twice_changes_nothing(opledger, store, tmp_path):
    measure(store, {1: 10, 2: 20})
    away = store_at(tmp_path / "away")
    measure(away, {2: 21, 4: 40})
    opledger("retract", measure(away, {1: 99}), "--reason", "x", "--store", away.root)
    opledger(
        "import", write_database(tmp_path / "theirs", MatMulV2=[product(8, 20)]), "--stack", A3, "--store", away.root
    )
    assert "`opledger merge" in opledger("import", away.root, "--stack", A3).err

    merged = opledger("merge", away.root, "--json").json
    once = contents(store.root)

    assert (merged["rows"], len(merged["runs"]), len(merged["rules"])) == (4, 1, 1)
    assert ("already merged" in opledger("merge", away.root).out, contents(store.root)) == (True, once)
    assert (publish(store).rows[A3], published(store.database)) == (1, {1: 10, 2: 21, 4: 40})


def test_merging_a_damaged_store_adds_nothing(opledger, store, tmp_path):
    away = store_at(tmp_path / "away")
    for time in (1, 2):
        measure(away, {1: time})
    part = max(away.measurements.rglob("*.parquet"))
    part.write_bytes(part.read_bytes()[:-9])
    assert (f"{part} is damaged" in opledger("merge", away.root).err, store.measurements.exists()) == (True, False)


def test_everything_that_reads_an_edited_snapshot_says_so(opledger, store):
    for time in (10.5, 20.5):
        measure(store, {1: time})
        publish(store)
    table = store.database / str(CPU) / "Add.csv"
    table.chmod(0o644)
    table.write_text(table.read_text().replace("20.5", "99.5"))
    for command in (
        ("query", *ADD_1),
        ("diff",),
        ("report",),
        ("verify", store.root),
        ("plan", "--suite", table.parent, "--stack", CPU),
    ):
        result = opledger(*command)
        assert (result.status, "checksum" in result.out + result.err) == (1, True), command
    with pytest.raises(OpledgerError, match="checksum"):
        Database(store.root)
    assert (opledger("publish").status, published(store.database)) == (0, {1: 20.5})


@pytest.mark.parametrize("damage", ["rules", "contract", "ledger"])
def test_one_bad_stack_keeps_its_tables_and_blocks_no_other(opledger, store, damage):
    for stack in (CPU, OTHER):
        measure(store, {1: 10}, stack)
    measure_all_reduce(store, OTHER, 40)
    publish(store)
    store.rules(OTHER).mkdir(parents=True)
    texts = {"rules": "[", "contract": "operator_mappings: {tensor_cast.kv_rmsnorm_rope_cache.default: null}"}
    broken = (
        store.rules(OTHER) / "overrides.yaml" if damage in texts else min((store.measurements / str(OTHER)).iterdir())
    )
    broken.write_text(texts.get(damage, ""))
    for time in (11, 12):
        measure(store, {1: time})
        measure(store, {1: time}, OTHER)
        result = opledger("publish")
        assert (result.status, "keeps the tables of the last snapshot" in result.out) == (1, True)
        assert (published(store.database), published(store.database, OTHER)) == ({1: time}, {1: 10})
    for stack in (OTHER, CPU)[: 1 + (damage != "ledger")]:
        assert Database(store.database / str(stack)).collective("all_reduce", 1024, 2).latency_us == 40


def all_reduce(store, stack, ranks, microseconds, grid):
    case = Collective("all_reduce", "bf16", 1024, ranks, 0).case
    record(store, stack, timed(case, microseconds, ranks=tuple(range(ranks))), grid=grid)


def collectives(store, stack):
    directory = store.database / str(stack)
    shared = yaml.safe_load((directory / "op_mapping.yaml").read_text())["communication_data_ref"]
    return {
        int(row["num_devices"]): float(row["Duration(us)"]) for row in rows(directory / shared / "hcom_allReduce_.csv")
    }


def test_a_small_job_never_unpublishes_or_replaces_a_large_ones_rows(store):
    for ranks, time in ((8, 80), (2, 20)):
        all_reduce(store, CPU, ranks, time, (8,))
    for stack in (CPU, OTHER):
        all_reduce(store, stack, 2, 5, (2,))
    assert "grid-changed" in {each.check for each in publish(store).about(CPU)}
    assert (collectives(store, CPU), collectives(store, OTHER)) == ({2: 20, 8: 80}, {2: 5})
    store.rules(CPU).mkdir(parents=True)
    (store.rules(CPU) / "methods.yaml").write_text("grid: 2")
    assert (bool(publish(store).snapshot), collectives(store, CPU)) == (True, {2: 5})


def test_the_user_can_choose_the_cluster_that_is_published(store):
    for cluster, time in (("1.10", 10), ("beta", 20)):
        record(store, CPU, timed(add(1), time, **EVENTS), cluster=cluster)
    assert ("cluster-mix" in {each.check for each in publish(store).findings}, published(store.database)) == (
        True,
        {1: 20},
    )
    store.rules(CPU).mkdir(parents=True)
    (store.rules(CPU) / "methods.yaml").write_text("cluster: 1.10")
    assert ("cluster-mix" in {each.check for each in publish(store).findings}, published(store.database)) == (
        False,
        {1: 10},
    )


DAMAGE = {
    "emptied": lambda old: b"",
    "halved": lambda old: old[: len(old) // 2],
    "a list": lambda old: b"[1]\n",
    "an object": lambda old: b'{"a": 1}\n',
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_no_damaged_file_gives_a_traceback_or_a_wrong_number(opledger, store, tmp_path, damage):
    database = write_database(tmp_path / "theirs", MatMulV2=[product(8, 20)])
    opledger("import", database, "--stack", A3)
    measure(store, {1: 10})
    opledger("retract", measure(store, {1: 99}), "--reason", "x")
    run = start_run(store, 2)
    run.add(attempt(2, 20))
    run.directory.add_findings([])
    run.close()
    files = [path.relative_to(store.root) for path in sorted(store.root.rglob("[!.]*")) if path.is_file()]
    assert len(files) > 12
    for number, file in enumerate(files):
        copy = shutil.copytree(store.root, tmp_path / str(number), symlinks=True)
        (copy / file).chmod(0o644)
        (copy / file).write_bytes(DAMAGE[damage]((copy / file).read_bytes()))
        for command in (
            ("runs",),
            ("query", *ADD_1, "--stack", CPU, "--why"),
            ("import", database, "--stack", A3),
            ("publish",),
        ):
            result = opledger(*command, "--store", copy)
            assert not result.status or file.name in result.out + result.err, (file, command, result)
        if (copy / "database" / str(CPU)).exists() and not result.status:
            assert published(copy / "database")[1] == 10, file
