import time

import pytest
import yaml
from made_up import CPU
from pretend import Cluster, found, size, sweep

from opledger.storage.location import store_at
from opledger.tasks.report.page import Page

KERNELS = ("Add", "Mul", "Sub")
NEWER_ADD = """
from opledger.collectors.operators.catalogue import load_catalogue

class Newer(type(load_catalogue()["Add"])):
    kernel_type = "Add"
    version = 2
"""


def suite(count=40):
    return [sweep(kernel, range(1, count + 1)) for kernel in KERNELS]


def kernels(cluster):
    return {case.kernel_type for case, _ in cluster.tried}


@pytest.fixture
def cluster(tmp_path):
    cluster = Cluster(tmp_path, suite())
    assert cluster.run(incremental=True).needs == {"missing": 120}
    return cluster


def test_an_unchanged_stack_costs_only_a_canary_of_every_kernel(cluster):
    summary = cluster.run(incremental=True)
    assert summary.needs == {"canary": 6} and summary.already_measured == 114 and kernels(cluster) == set(KERNELS)
    assert summary.ok and not list(cluster.store.glob("runs/*/reserve.json"))


def test_the_canary_rotates_through_every_case(cluster):
    cluster.configure(suite(), canary=0.25)
    seen = set()
    for _ in range(4):
        cluster.run(incremental=True)
        seen |= {case for case, _ in cluster.tried}
    assert len(seen) == 120


def test_new_failed_and_suspect_cases_are_measured(cluster):
    times = {1: ["crashed"], 2: [300, 100]}
    cluster.run(lambda case, _, earlier: times.get(size(case), [100])[earlier])
    cluster.configure(suite(41), canary=0)
    assert cluster.run(incremental=True).needs == {"missing": 3, "suspect": 6} and cluster.sizes == [1, 2, 41]
    assert cluster.run(incremental=True).ok and not cluster.tried


def test_old_values_are_measured_again(cluster, monkeypatch):
    later = time.time_ns() + 31 * 86400 * 10**9
    monkeypatch.setattr(time, "time_ns", lambda: later)
    assert cluster.run(incremental=True).needs == {"stale": 120}


def test_a_new_driver_has_everything_measured_and_compared(cluster):
    cluster.driver = "2.0"
    summary = cluster.run(lambda case, *_: 150 if size(case) == 7 else 100, incremental=True)
    assert summary.needs == {"changed": 120} and len(found(summary, "change")) == 3


def test_a_new_operator_version_is_measured_and_not_compared(cluster, tmp_path):
    (tmp_path / "newer.py").write_text(NEWER_ADD)
    cluster.configure(suite(), plugins=["newer.py"], canary=0)
    summary = cluster.run(lambda *_: 500, incremental=True)
    assert summary.needs == {"changed": 40} and kernels(cluster) == {"Add"} and not summary.findings


def test_a_moved_canary_widens_to_its_kernel_and_no_further(cluster):
    summary = cluster.run(lambda case, *_: 150 if case.kernel_type == "Mul" else 100, incremental=True)
    assert len(found(summary, "change")) == 40 and summary.cases["ok"] <= 45
    assert summary.cases["ok"] + summary.already_measured == 120


def test_a_lone_change_widens_only_to_its_neighbours(cluster):
    def first_moves(case, *_):
        return 150 if case == (cluster.tried[0][0] if cluster.tried else case) else 100

    summary = cluster.run(first_moves, incremental=True)
    assert len(found(summary, "change")) == 1 and 0 < summary.needs["widened"] <= 8


def test_a_canary_that_moves_everywhere_widens_to_everything(cluster):
    assert len(found(cluster.run(lambda *_: 150, incremental=True), "change")) == 120


def test_an_edited_plugin_is_measured_again(cluster, tmp_path):
    cluster.configure(suite(), plugins=["mine.py"], canary=0)
    needs = []
    for source in ("# first", "# first", "# second"):
        (tmp_path / "mine.py").write_text(NEWER_ADD.replace("version = 2", source))
        needs.append(cluster.run(incremental=True).needs)
    assert needs == [{"changed": 40}, {}, {"changed": 40}]


def test_a_plugin_takes_a_mapped_operator_over_only_with_a_good_time(cluster, tmp_path):
    (tmp_path / "mine.py").write_text(NEWER_ADD.replace('= "Add"', '= "Mine"\n    serves = ("aten.add.Tensor",)'))
    cluster.configure([sweep("Mine")], plugins=["mine.py"])
    kernels = []
    for outcome in ("wrong", 100):
        cluster.run(lambda *_, outcome=outcome: outcome, published=True)
        mapping = yaml.safe_load((cluster.store / "database" / str(CPU) / "op_mapping.yaml").read_text())
        kernels.append(mapping["operator_mappings"]["aten.add.Tensor"]["kernel_type"])
    assert kernels == ["Add", "Mine"]


def test_resuming_does_not_take_an_old_value_for_a_case_that_has_just_failed(cluster):
    cluster.run(lambda case, *_: "crashed" if size(case) == 7 else 100)
    assert cluster.run(resume=True).needs == {"suspect": 3}


def test_plan_lists_what_an_incremental_run_would_measure_and_why(cluster, opledger):
    cluster.configure(suite(41), canary=0)
    options = "--config", cluster.directory / "config.yaml", "--store", cluster.store, "--stack", CPU, "--json"
    assert [case["need"] for case in opledger("plan", "--incremental", *options).json["cases"]] == ["missing"] * 3
    config = cluster.directory / "config.yaml"
    config.write_text(config.read_text().replace("hot", "cold"))
    assert {case["state"] for case in opledger("plan", *options).json["cases"]} == {"missing"}


def test_cases_that_a_moved_canary_doubts_stay_in_doubt_when_the_budget_ends(cluster, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def slower_products(case, *_):
        clock[0] += 1
        return 200 if case.kernel_type == "Mul" else 100

    ledger = cluster.ledger(cluster.run(slower_products, incremental=True, until=15))
    deferred = set(ledger[ledger.status == "deferred"].case_id)
    cluster.configure(suite(), canary=0)
    cluster.run(slower_products, incremental=True)
    assert deferred and deferred <= {case.id for case, _ in cluster.tried}


def test_the_report_stops_calling_a_value_held_back_once_it_is_accepted(cluster, opledger):
    def checks():
        return {finding.check for finding in Page.of(store_at(cluster.store), ()).findings}

    cluster.run(lambda case, _, earlier: (300, 100)[min(earlier, 1)] if size(case) == 7 else 100, published=True)
    assert "suspect" in checks()
    assert opledger("accept", "--all", "--store", cluster.store).status == 0
    assert "suspect" not in checks()
