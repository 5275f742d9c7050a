import random
import time

import pytest
from made_up import CPU, case, record, timed
from pretend import Cluster, found, size, sweep

from opledger.storage import ledger
from opledger.storage.location import store_at
from opledger.tasks.checking.history import read_histories


def at(tokens, *times):
    """One size takes these times in turn, and the others take 100."""
    return lambda case, ranks, earlier: times[min(earlier, len(times) - 1)] if size(case) == tokens else 100


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path, [sweep()])
    cluster.run()
    return cluster


def test_values_that_agree_with_history_are_measured_once(cluster):
    summary = cluster.run(lambda *_: 103)
    assert len(cluster.tried) == 4 and summary.cases == {"ok": 4} and not summary.findings


@pytest.mark.parametrize("new", [60, 150])
def test_a_confirmed_change_is_published_and_reported_once(cluster, new):
    summary = cluster.run(at(2, new), published=True)
    [change] = found(summary, "change")
    assert (change.place, change.expected, change.seen) == ("Add bf16[2,64]; bf16[2,64]", "100 us", f"{new} us")
    assert summary.ok and cluster.published()[2] == new and len(cluster.tried) == 5
    assert not cluster.run(at(2, new)).findings


@pytest.mark.parametrize("second", [100, 120, "crashed"])
def test_an_unconfirmed_change_is_held_back_and_the_old_value_kept(cluster, second):
    summary = cluster.run(at(2, 300, second), published=True)
    [suspect] = found(summary, "suspect")
    assert (suspect.expected, suspect.seen) == ("100 us", "300 us")
    assert summary.ok and summary.cases == {"ok": 3, "suspect": 1} and cluster.published()[2] == 100


def test_a_small_stray_is_settled_by_measuring_again(cluster):
    summary = cluster.run(at(2, 111, 100))
    assert len(cluster.tried) == 5 and summary.cases == {"ok": 4} and not summary.findings


def test_a_wrong_result_in_the_second_try_stands(cluster):
    assert cluster.run(at(2, 300, "wrong")).cases == {"ok": 3, "wrong": 1}


def test_a_run_in_which_everything_is_held_back_still_succeeds(cluster):
    summary = cluster.run(lambda case, ranks, earlier: 100 if earlier else 300, published=True)
    assert summary.ok and summary.cases == {"ok": 0, "suspect": 4} and set(cluster.published().values()) == {100}


def test_of_repeats_the_middle_time_counts_and_one_that_was_disturbed_is_no_disagreement(cluster):
    cluster.configure([sweep()], repeats=5)
    summary = cluster.run(at(2, 300, 99, 103, 102, 98), published=True)
    assert len(cluster.tried) == 20 and summary.cases == {"ok": 4} and cluster.published()[2] == 102


def test_a_run_with_a_budget_repeats_nothing(cluster):
    cluster.configure([sweep()], repeats=5)
    assert cluster.run(until=time.monotonic() + 1000).cases == {"ok": 4} and len(cluster.tried) == 4


def test_the_checks_can_be_turned_off(cluster):
    cluster.configure([sweep()], check=False)
    assert not cluster.run(at(2, 300, 100)).findings and len(cluster.tried) == 4


def test_a_noisy_history_widens_what_counts_as_steady(tmp_path):
    def changes(name, noise):
        (tmp_path / name).mkdir()
        cluster, noises = Cluster(tmp_path / name, [sweep(sizes=range(1, 13))], check=False), random.Random(1)
        for _ in range(6):
            cluster.run(lambda *_: 100 * noises.lognormvariate(0, noise))
        cluster.configure([sweep(sizes=range(1, 13))])
        return len(found(cluster.run(lambda *_: 108), "change"))

    assert (changes("quiet", 0.005), changes("noisy", 0.1)) == (12, 0)


def test_a_host_that_is_busy_today_hides_no_large_change_and_invents_no_small_ones(tmp_path):
    cluster = Cluster(tmp_path, [sweep(sizes=range(1, 41))])
    cluster.timing = "wall_clock"
    for _ in range(3):
        cluster.run()
    summary = cluster.run(lambda case, *_: 300 if size(case) == 2 else 80 + size(case))
    assert summary.cases == {"ok": 40} and [finding.seen for finding in summary.findings] == ["300 us"]


def test_a_spike_between_neighbours_is_replaced_when_it_does_not_repeat(tmp_path):
    cluster = Cluster(tmp_path, [sweep()])
    summary = cluster.run(at(2, 400, 105), published=True)
    assert summary.cases == {"ok": 4} and cluster.published()[2] == 105


def test_a_spike_that_repeats_is_published_and_not_doubted_again(tmp_path):
    cluster = Cluster(tmp_path, [sweep()])
    assert [each.seen for each in found(cluster.run(at(2, 400)), "neighbours")] == ["400 us"]
    assert not cluster.run(at(2, 400)).findings and len(cluster.tried) == 4


def test_a_new_case_is_set_against_neighbours_from_earlier_runs(tmp_path):
    cluster = Cluster(tmp_path, [sweep(sizes=[1, 3])])
    cluster.run()
    cluster.configure([sweep(sizes=[1, 2, 3])], canary=0)
    cluster.run(at(2, 400, 105), incremental=True, published=True)
    assert cluster.sizes == [2] and cluster.published()[2] == 105


def test_a_step_is_no_spike(tmp_path):
    cluster = Cluster(tmp_path, [sweep()])
    cluster.run(lambda case, *_: 100 if size(case) < 3 else 900)
    assert len(cluster.tried) == 4


def test_accepting_publishes_a_held_value_and_only_adds_to_the_ledger(cluster, opledger):
    cluster.run(lambda case, ranks, earlier: 300 if size(case) > 2 and not earlier else 100, published=True)
    before = {path: path.read_bytes() for path in cluster.store.glob("measurements/**/*.parquet")}
    held = opledger("accept", "--store", cluster.store, "--json").json["held"]
    assert [(each["published_us"], each["held_us"]) for each in held] == [(100, 300)] * 2
    assert cluster.published()[3] == 100

    assert opledger("accept", held[0]["case_id"], "--store", cluster.store).status == 0
    assert cluster.published() == {1: 100, 2: 100, 3: 300, 4: 100}
    assert len(opledger("accept", "--all", "--store", cluster.store, "--json").json["accepted"]) == 1
    assert opledger("accept", "--all", "--store", cluster.store).out == "nothing is held back\n"
    assert all(path.read_bytes() == content for path, content in before.items())
    assert not cluster.run(lambda case, *_: 300 if size(case) > 2 else 100).findings


def test_a_held_value_lapses_once_a_good_one_follows(cluster, opledger):
    cluster.run(at(2, 300, 100))
    [held] = opledger("accept", "--store", cluster.store, "--json").json["held"]
    cluster.run()
    result = opledger("accept", held["case_id"], "--store", cluster.store)
    assert result.status == 2 and f"nothing is held back for {held['case_id']}" in result.err


def test_history_is_read_from_the_index_and_newer_parts_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("opledger.tasks.checking.history._INDEXED_ROWS", 0)
    store, add = store_at(tmp_path), case("Add", "bf16[1,64]; bf16[1,64]")
    for night in range(12):
        record(store, CPU, timed(add, 100 + night))
    read_histories(store, CPU)
    record(store, CPU, timed(add, 112))
    read, batches = [], ledger.batches
    monkeypatch.setattr(ledger, "batches", lambda paths, columns: read.extend(paths) or batches(paths, columns))
    indexed = read_histories(store, CPU)
    assert len(read) == 1 and (indexed[add.id].runs, indexed[add.id].published_us) == (8, 112)
    for path in (tmp_path / "index").rglob("*.parquet"):
        path.write_bytes(b"damaged")
    assert read_histories(store, CPU) == indexed
