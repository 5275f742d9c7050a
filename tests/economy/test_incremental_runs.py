import time

import pytest
from pretend import Cluster, found, size, sweep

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
