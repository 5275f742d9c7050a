"""Runs keep apart what was measured by another method or on another cluster, and decide nothing by a reason's words."""

from contextlib import closing
from datetime import datetime, timedelta, timezone

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from made_up import clock_at
from pretend import Cluster, found, size, sweep

from opledger.tasks.running.begin import begin
from opledger.tasks.running.request import Request


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path, [sweep()])
    cluster.run(published=True)
    return cluster


def disagreeing(case, _, earlier):
    return 300 if size(case) == 2 and not earlier else 100


def held(cluster, opledger):
    return opledger("accept", "--store", cluster.store, "--json").json["held"]


def test_a_run_by_another_method_says_so_once_and_is_not_compared(cluster):
    cluster.configure([sweep()], cache="cold")
    [warning] = cluster.run(lambda *_: 500, published=True).findings[:1]
    assert warning.check == "method" and "4 cases" in warning.message and "cache cold, not hot" in warning.message
    assert set(cluster.published().values()) == {500} and len(cluster.tried) == 4
    assert not cluster.run(lambda *_: 500).findings


def test_a_run_by_another_method_does_not_turn_the_history_check_off(cluster, opledger):
    cluster.configure([sweep(sizes=[2])], cache="cold")
    cluster.run(lambda *_: 500)
    cluster.configure([sweep()])
    [suspect] = found(cluster.run(disagreeing, published=True), "suspect")
    assert (suspect.expected, suspect.seen, cluster.published()[2]) == ("100 us", "300 us", 100)
    assert [each["published_us"] for each in held(cluster, opledger)] == [100]


def test_another_environment_is_another_method(cluster):
    cluster.environment = {"OMP_NUM_THREADS": "8"}
    summary = cluster.run(lambda *_: 500, incremental=True)
    assert summary.needs == {"changed": 4} and [each.check for each in summary.findings] == ["method"]
    assert cluster.run(lambda *_: 500, incremental=True).needs == {"canary": 1}


def test_each_cluster_has_its_own_history_and_a_run_names_the_one_whose_times_it_replaces(cluster):
    cluster.configure([sweep()], name="other")
    summary = cluster.run(lambda *_: 500, incremental=True)
    [warning] = summary.findings
    assert summary.needs == {"missing": 4} and "from the cluster test" in warning.message
    cluster.configure([sweep()])
    assert not found(cluster.run(), "change")


def test_a_plan_without_a_configuration_counts_every_clusters_times(cluster, opledger):
    cluster.configure([sweep()], cache="cold")
    stack = cluster.run().stack
    plan = opledger("plan", "--stack", stack, "--suite", "suite.yaml", "--store", cluster.store, "--json").json
    assert {case["state"] for case in plan["cases"]} == {"measured"}


def test_another_clusters_good_time_does_not_end_a_hold(cluster, opledger):
    suspect = cluster.run(disagreeing)
    cluster.configure([sweep()], name="other")
    cluster.run(lambda *_: 500)
    assert [(each["run_id"], each["published_us"]) for each in held(cluster, opledger)] == [(suspect.run_id, 100)]


def test_an_acceptance_names_the_row_that_it_repeats(cluster, opledger):
    suspect = cluster.run(disagreeing)
    assert opledger("accept", "--all", "--store", cluster.store).status == 0
    ledger = cluster.ledger()
    [before], [after] = (
        ledger[mask].itertuples() for mask in (ledger.status == "suspect", ledger.remark == "accepted")
    )
    assert (after.accepted_from, after.case_id, after.cluster) == (suspect.run_id, before.case_id, "test")
    assert after.measured_at == before.measured_at and after.sequence > before.sequence


def test_history_follows_the_order_of_recording(cluster):
    with clock_at(2_000_000_000):
        cluster.run(lambda *_: 200)
    assert len(found(cluster.run(lambda *_: 400), "change")) == 4
    assert not cluster.run(lambda *_: 400).findings


@pytest.mark.parametrize("words", ["", "changed: or so it says, and a canary near it has moved"])
def test_rewording_every_reason_changes_no_decision(cluster, words):
    cluster.run(lambda case, *_: 200 if size(case) == 2 else 100)
    for path in cluster.store.glob("measurements/**/*.parquet"):
        rows = pq.read_table(path)
        pq.write_table(rows.set_column(rows.column_names.index("reason"), "reason", pa.repeat(words, len(rows))), path)
    assert not cluster.run(lambda case, *_: 200 if size(case) == 2 else 100).findings and len(cluster.tried) == 4


@pytest.mark.parametrize(("job", "hours", "resumes"), [("a", 20, True), ("b", 20, False), ("a", 72, False)])
def test_a_job_takes_up_only_its_own_recent_run(cluster, job, hours, resumes):
    request = Request(str(cluster.store), cluster.directory / "config.yaml")
    arguments = request.store, cluster.site(request), request.workload, False
    with closing(begin(*arguments, job="a")) as first:
        first.note(started_at=(datetime.now(timezone.utc) - timedelta(hours=hours)).isoformat())
    with closing(begin(*arguments, job=job)) as second:
        assert (second.id == first.id) == resumes
