"""Machines that have nothing in common but a real S3 server."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest
from made_up import CPU
from stored import attempt, contents, measure, measure_all_reduce, measure_and_publish, published, start_run

from opledger.core.errors import InputError
from opledger.core.finding import Finding
from opledger.simulators.tensorcast.database.writer import current_mapping
from opledger.storage import ledger, snapshots
from opledger.storage.remote.bucket import Bucket
from opledger.storage.runs import RunDirectory
from opledger.storage.store import WriteConflict
from opledger.tasks.config_schema import Keep
from opledger.tasks.publishing.publish import publish
from opledger.tasks.report import nights
from opledger.tasks.report.page import Page
from opledger.tasks.running.run import interrupted_runs

pytestmark = pytest.mark.services


def before_next_head(monkeypatch, rival):
    """Runs `rival` once, after a writer has uploaded its snapshot and just before it writes the head."""
    swap, rivals = Bucket.swap, [rival]

    def delayed(bucket, name, *arguments):
        if name.endswith("head.json") and rivals:
            rivals.pop()()
        return swap(bucket, name, *arguments)

    monkeypatch.setattr(Bucket, "swap", delayed)


def override(store, kernel):
    store.rules(CPU).mkdir(parents=True, exist_ok=True)
    (store.rules(CPU) / "overrides.yaml").write_text(f"operator_mappings: {{my.op.default: {{kernel_type: {kernel}}}}}")


def overridden(store):
    return current_mapping(store, CPU)["operator_mappings"].get("my.op.default", {}).get("kernel_type")


def test_the_bucket_has_the_layout_of_a_directory(machine, objects, s3_store, s3_server):
    a = machine("a")
    measure_all_reduce(a, CPU, 50.0)
    measure_and_publish(a, {1: 1.0})
    assert objects.under("database") == contents(a.database) == contents(machine("b").database)
    options = {"endpoint_url": s3_server.endpoint, "skip_instance_cache": True}
    assert sorted(pd.read_parquet(f"{s3_store}/measurements", storage_options=options).median_us) == [1.0, 50.0]


def test_a_nights_failed_cluster_is_in_another_machines_report(machine):
    a = machine("a")
    measure_and_publish(a, {1: 1.0})
    nights.keep(a, [Finding("cluster", "error", "no host answers", f"lab ({CPU})")])
    [report] = Page.of(machine("b"), ()).stacks
    assert [each.place for each in report.failed_clusters] == [f"lab ({CPU})"]


def test_concurrent_runs_and_publishers_lose_no_row(machine, objects):
    stores = [machine(name) for name in ("a", "b", "c", "c")]
    together = threading.Barrier(len(stores))

    def night(number):
        for shard in range(3):
            measure(stores[number], {10 * number + shard + 1: 1.0})
            stores[number].share()
        together.wait(60)
        assert publish(stores[number], Keep(snapshots=2)).snapshot

    with ThreadPoolExecutor(len(stores)) as pool:
        list(pool.map(night, range(len(stores))))
    fresh = machine("fresh")
    assert len(pd.read_parquet(fresh.measurements)) == len(published(fresh.database)) == 12
    assert objects.under("database") == contents(fresh.database)


def test_an_overtaken_publisher_does_not_undo_the_other(machine, monkeypatch, objects):
    slow, quick = machine("slow"), machine("quick")
    # The first race creates the head, and the second replaces it.
    for time in (1.0, 2.0):
        before_next_head(monkeypatch, lambda time=time: measure_and_publish(quick, {2: time}))
        measure_and_publish(slow, {1: time})
        assert published(machine("fresh").database) == {1: time, 2: time}
    assert objects.under("database") == contents(slow.database)


def test_a_rollback_reaches_every_machine_and_never_undoes_a_publication_unseen(machine, monkeypatch, objects):
    a = machine("a")
    first = measure_and_publish(a, {1: 1.0})
    measure_all_reduce(a, CPU, 50.0)
    measure_and_publish(a, {1: 2.0})
    b = machine("b")
    assert snapshots.roll_back(b) == first
    assert published(machine("a").database) == {1: 1.0}
    assert objects.under("database") == contents(b.database)
    # While the rollback holds, no machine publishes, so there would be no race.
    assert snapshots.lift(b) == first
    before_next_head(monkeypatch, lambda: measure_and_publish(a, {1: 3.0}))
    with pytest.raises(WriteConflict, match="nothing was rolled back"):
        snapshots.roll_back(b, first)
    assert published(machine("b").database) == {1: 3.0}


@pytest.mark.parametrize("ignored", ["IfMatch", "mode"])
def test_a_server_that_ignores_a_condition_is_refused(machine, monkeypatch, objects, ignored):
    write = Bucket.write

    def careless(bucket, name, content, **condition):
        return write(bucket, name, content, **{key: value for key, value in condition.items() if key != ignored})

    monkeypatch.setattr(Bucket, "write", careless)
    with pytest.raises(InputError, match="does not honour conditional writes"):
        measure_and_publish(machine("a"), {1: 1.0})
    assert objects.under("snapshots") == {}


def test_someone_elses_database_in_the_bucket_is_not_replaced(machine, objects):
    objects.put("database/theirs.csv", b"theirs")
    with pytest.raises(InputError, match="must be opledger's own"):
        measure_and_publish(machine("a"), {1: 1.0})
    assert list(objects.under("database").values()) == [b"theirs"]


def test_only_the_machine_that_ran_a_run_takes_it_for_interrupted(machine):
    run = start_run(machine("a"), 1, 2)
    run.add(attempt(1, 1.0))
    run.record_journaled()
    run.add(attempt(2, 2.0))
    run.close()
    b = machine("b")
    seen = RunDirectory(b.runs / run.id)
    assert (seen.read("manifest")["state"], list(interrupted_runs(b))) == ("running", [])

    (run,) = interrupted_runs(machine("a"))
    run.record_journaled()
    run.directory.add_findings([finding := Finding("noise", "warning", "loud")])
    run.end("interrupted")
    run.close()
    b.refresh()
    assert (seen.read("manifest")["cases"], seen.findings()) == ({"ok": 2}, [finding])
    assert sorted(pd.read_parquet(b.measurements).median_us) == [1.0, 2.0]


def test_captures_come_on_demand_and_are_pruned_everywhere(machine, objects):
    run = start_run(machine("a"), 1)
    (run.directory.path / "captures").mkdir()
    (run.directory.path / "captures" / "job.json").write_text("{}")
    run.end("finished")
    run.close()
    b = machine("b")
    captures = b.runs / run.id / "captures"
    measure_and_publish(b, {1: 1.0}, Keep())
    assert not captures.exists()
    b.fetch(captures)
    assert (captures / "job.json").read_text() == "{}"

    publish(machine("c"), Keep().model_copy(update={"captures": -60}))
    assert not [path for name in "ab" for path in machine(name).root.glob("**/captures/*")]
    assert {path.name for path in objects.under("runs")} >= {"manifest.json", "plan.json", "journal.jsonl"}
    assert not objects.under(f"runs/{run.id}/captures")


def test_old_snapshots_are_pruned_everywhere_and_measurements_stay(machine, objects):
    a = machine("a")
    first = measure_and_publish(a, {1: 1.0})
    assert (machine("b").snapshots / first).exists()
    kept = {measure_and_publish(a, {1: time}, Keep(snapshots=2)) for time in (2.0, 3.0)}
    assert {path.parts[0] for path in objects.under("snapshots")} == kept | {"head.json"}
    assert {path.name for path in machine("b").snapshots.iterdir() if path.is_dir()} == kept
    assert len(objects.under("measurements")) == 3


def test_rules_can_be_edited_in_the_bucket_or_in_a_working_copy(machine, objects):
    override(machine("a"), "Add")
    machine("a")
    assert overridden(machine("b")) == "Add"
    name = f"rules/{CPU}/overrides.yaml"
    objects.put(name, b"operator_mappings: {my.op.default: {kernel_type: Mul}}")
    assert overridden(machine("a")) == "Mul"
    objects.remove(name)
    assert [overridden(machine(name)) for name in "ab"] == [None, None]


def test_of_two_edits_of_a_rule_the_later_is_set_aside_with_a_warning(machine, caplog):
    a, b = machine("a"), machine("b")
    for first, second in (("Add", "Mul"), ("SwiGlu", "RmsNorm")):
        override(a, first)
        override(b, second)
        a.share()
        b.share()
        assert overridden(b) == overridden(machine("fresh")) == first
        kept = max(b.root.glob("set-aside/**/overrides.yaml"))
        assert second in kept.read_text() and str(kept) in caplog.text


def test_a_part_damaged_on_one_machine_is_fetched_again_and_never_uploaded(machine, objects):
    a = machine("a")
    measure(a, {1: 1.0})
    a.share()
    good = contents(a.measurements)
    for forgetful in (False, True):
        ledger.parts(a, CPU)[0].write_bytes(b"damaged")
        if forgetful:
            (a.root / ".synced.json").unlink()
        assert contents(machine("a").measurements) == objects.under("measurements") == good


def test_a_part_that_leaves_the_bucket_is_set_aside_and_can_be_put_back(machine, objects, caplog):
    a = machine("a")
    measure(a, {1: 1.0})
    a.share()
    good, (part,) = contents(a.measurements), ledger.parts(a, CPU)
    objects.remove(part.relative_to(a.root))
    a.refresh()
    assert not part.exists() and "no longer has" in caplog.text
    next(a.root.glob("set-aside/**/*.parquet")).rename(part)
    a.share()
    assert objects.under("measurements") == good


def test_a_corrupted_object_is_never_pulled_and_publishing_mends_it(
    machine, objects, opledger, s3_store, tmp_path, monkeypatch
):
    a = machine("a")
    first = measure_and_publish(a, {1: 1.0})
    measure_all_reduce(a, CPU, 50.0)
    second = measure_and_publish(a, {1: 2.0})
    objects.put(f"snapshots/{second}/database/{CPU.device}/gloo/v2.13.0/hcom_allReduce_.csv", b"corrupted")
    assert not machine("b").database.exists()

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "simulator"))
    pull = ("pull", "--store", s3_store, "--stack", CPU, "db")
    assert opledger(*pull, "--snapshot", first).status == 0
    result = opledger(*pull)
    assert (result.status, published(tmp_path / "db")) == (1, {1: 1.0})
    assert "hcom_allReduce_.csv is missing or does not match its checksum" in result.err
    publish(a)
    assert (opledger(*pull).status, contents(tmp_path / "db")) == (0, contents(a.database))
    assert not (tmp_path / "simulator").exists()
