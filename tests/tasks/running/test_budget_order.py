import time

import pytest
from made_up import case
from pretend import Cluster, found, size, sweep

from opledger.storage.location import store_at
from opledger.tasks.planning.plan import PlannedCase
from opledger.tasks.running.budget import by_value, ending_seconds


@pytest.fixture
def second_each(monkeypatch):
    """Times for a cluster on which each attempt moves a clock on by a second. The clock starts at 0."""
    clock = [0]
    monkeypatch.setattr(time, "monotonic", lambda: clock[0])

    def time_of(*_):
        clock[0] += 1
        return 100

    return time_of


def add(tokens, **fields):
    return PlannedCase(case("Add", f"bf16[{tokens},64]; bf16[{tokens},64]"), **fields)


def test_need_comes_first_and_then_share_of_model_time():
    cases = [add(1, need="fresh", share=0.9), add(2), add(3, share=0.01), add(4, share=0.05), add(5, need="stale")]
    assert [size(each.case) for each in by_value(cases)] == [4, 3, 2, 5, 1]


def test_a_curve_is_taken_from_its_ends_inwards():
    assert [size(each.case) for each in by_value([add(tokens) for tokens in range(1, 10)])][:5] == [1, 9, 5, 3, 7]


def test_a_run_stops_at_its_deadline_publishes_and_lists_the_rest(tmp_path, second_each):
    cluster = Cluster(tmp_path, [sweep(sizes=range(1, 21))])
    summary = cluster.run(second_each, until=8, published=True)
    assert summary.ok and summary.cases == {"ok": 8, "deferred": 12} and len(cluster.published()) == 8
    assert len({finding.place for finding in found(summary, "deferred")}) == 12
    cluster.configure([sweep(sizes=range(1, 21))], canary=0)
    assert cluster.run(incremental=True).cases == {"ok": 12}


def test_missing_collectives_go_ahead_of_operators_that_have_a_value(tmp_path, second_each):
    operators = [sweep(sizes=range(1, 31))]
    cluster = Cluster(tmp_path, operators, grid=(2,))
    cluster.run()
    cluster.configure(operators, [{"ranks": 2, "bytes": 1024}])
    summary = cluster.run(second_each, until=10)
    assert [counts for kernel, counts in summary.kernels.items() if kernel != "Add"] == [{"ok": 1}] * 4
    assert summary.kernels["Add"]["deferred"] >= 20


def test_a_change_that_there_is_no_time_to_confirm_is_held_back(tmp_path, second_each):
    cluster = Cluster(tmp_path, [sweep(sizes=[1])])
    cluster.run()
    summary = cluster.run(lambda *_: 3 * second_each(), until=1)
    assert summary.ok and "could not be measured again" in found(summary, "suspect")[0].message


def test_a_budget_that_gives_nothing_fails(tmp_path, second_each):
    summary = Cluster(tmp_path, [sweep()]).run(second_each, until=0)
    assert not summary.ok and "the budget is too short" in found(summary, "accounting")[0].message


def test_more_time_is_kept_for_a_larger_database_and_on_a_slower_machine(tmp_path):
    store = store_at(tmp_path)
    empty = ending_seconds(store, 100, starting_seconds=5)
    store.database.mkdir()
    with (store.database / "Add.csv").open("wb") as file:
        file.truncate(20_000_000)
    assert empty + 5 < ending_seconds(store, 100, 5) < ending_seconds(store, 100, 60)
