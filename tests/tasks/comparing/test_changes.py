from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from made_up import A3, record
from pages import Nights
from published import inputs, product

from opledger.storage import retractions
from opledger.storage.location import store_at
from opledger.storage.methods import publishable
from opledger.tasks.comparing.changes import Changes, changes_in
from opledger.tasks.comparing.timeline import Timeline

NEWER = replace(A3, version="vllm0.15.0_torch2.9.0_cann9.0")


@pytest.fixture
def nights(tmp_path):
    nights = Nights(tmp_path)
    nights.run(9, product(64, 10.0), product(128, 100.0), product(256, 50.0))
    return nights


def changed(m, microseconds):
    return product(m, microseconds, remark="changed")


def told(nights, *run_ids, stack=A3):
    return [(c.case, c.before_us, c.after_us, c.basis) for c in changes_in(nights.store, stack, run_ids).kernels]


def test_slowdowns_come_first_by_ratio_and_by_their_effect_once_there_is_a_step(nights):
    run_id = nights.run(0, changed(256, 5.0), changed(128, 150.0), changed(64, 30.0), torch="2.10.0")
    assert [case for case, *_ in told(nights, run_id)] == [inputs(64), inputs(128), inputs(256)]
    nights.step("chat", [(product(64, 1), 2, 0.2), (product(128, 1), 1, 0.7), (product(512, 1), 1, 0.1)])
    changes = changes_in(nights.store, A3, [run_id])
    assert [(each.case, each.effect) for each in changes.kernels] == [
        (inputs(128), 50 / 120),
        (inputs(64), 40 / 120),
        (inputs(256), None),
    ]
    assert [(each.workload, each.before_us, each.after_us) for each in changes.steps] == [("chat", 120, 210)]
    assert changes.software == ["torch 2.9.0 -> 2.10.0"]


def test_noise_and_newly_measured_cases_are_no_change(nights):
    nights.step("chat", [(product(64, 1), 1, 0.5), (product(512, 1), 1, 0.5)])
    changes = changes_in(nights.store, A3, [nights.run(0, product(128, 120.0), product(512, 900.0))])
    assert (changes.kernels, [each.ratio for each in changes.steps]) == ([], [1])
    assert changes_in(nights.store, A3, ["no such run"]) == Changes()


def test_a_case_that_changed_twice_is_told_once_and_not_at_all_if_it_came_back(nights):
    first = nights.run(0, changed(64, 20.0), changed(128, 500.0))
    second = nights.run(0, changed(64, 40.0), changed(128, 101.0))
    assert told(nights, first, second) == [(inputs(64), 10, 40, "confirmed")]
    assert len(told(nights, first)) == 2


def test_a_retracted_time_is_not_the_time_before(nights):
    bad = nights.run(2, changed(64, 90.0))
    assert told(nights, bad, nights.retract(1, bad)) == []
    assert told(nights, nights.run(0, changed(64, 20.0))) == [(inputs(64), 10, 20, "confirmed")]


def test_a_retracted_second_change_leaves_the_first_one_told(nights):
    first = nights.run(0, changed(64, 30.0), changed(128, 300.0))
    second = nights.run(0, changed(64, 60.0), changed(128, 100.0))
    assert sorted(told(nights, first, second, nights.retract(0, second))) == [
        (inputs(128), 100, 300, "confirmed"),
        (inputs(64), 10, 30, "confirmed"),
    ]


def test_a_new_method_changes_a_time_only_once_it_is_published(nights):
    assert told(nights, nights.run(1, product(64, 50.0, operator_version=7))) == []
    edited = (product(m, us, operator_version=7) for m, us in ((64, 50.0), (128, 102.0), (256, 50.0)))
    run_id = nights.run(0, *edited)
    assert told(nights, run_id) == [(inputs(64), 10, 50, "new method")]
    assert changes_in(nights.store, A3, [run_id]).software == ["MatMulV2's source or version 0 -> 7"]


def test_a_changed_variable_is_named_without_its_value(nights):
    run_id = nights.run(0, product(64, 10.0), product(128, 100.0), product(256, 50.0), OMP_NUM_THREADS="3")
    assert changes_in(nights.store, A3, [run_id]).software == ["OMP_NUM_THREADS changed"]


def test_an_upgrade_is_set_against_the_clusters_stack_before(nights):
    nights.step("chat", [(product(64, 1), 1, 0.5), (product(128, 1), 1, 0.5)], stack=NEWER)
    run_id = nights.run(1, product(64, 30.0), product(128, 101.0), stack=NEWER)
    changes = changes_in(nights.store, NEWER, [run_id])
    assert told(nights, run_id, stack=NEWER) == [(inputs(64), 10, 30, "new stack")]
    assert [(each.before_us, each.after_us) for each in changes.steps] == [(110, 131)]
    assert changes.software == [f"stack {A3.version} -> {NEWER.version}"]
    assert told(nights, nights.run(0, product(64, 30.0), stack=NEWER), stack=NEWER) == []


def test_another_clusters_stack_is_no_upgrade(nights):
    assert told(nights, nights.run(0, product(64, 30.0), stack=NEWER, cluster="other"), stack=NEWER) == []


RUNS = st.tuples(st.sets(st.integers(1, 4), min_size=1), st.sampled_from(["cold", "hot"]), st.sampled_from("ab"))


@settings(max_examples=6)
@given(st.lists(RUNS | st.integers(0, 9), min_size=3, max_size=7))
def test_the_timeline_has_what_a_publication_would_have_chosen_each_time(tmp_path_factory, happenings):
    """A happening is a run of some sizes with a cache state on a cluster, or the retraction of an earlier run."""
    store, runs, chosen = store_at(tmp_path_factory.mktemp("timeline")), [], []
    for at, each in enumerate([({1, 2}, "cold", "a"), *happenings], 1):
        if isinstance(each, int):
            retractions.append(store, A3, retractions.Retraction(runs[each % len(runs)], "wrong"))
        else:
            rows = (product(64 * m, 10.0 * at + m, cache=each[1]) for m in each[0])
            runs.append(record(store, A3, *rows, cluster=each[2]))
        chosen.append(publishable(store, A3).select(["case_id", "median_us"]).to_pylist())
    timeline = Timeline(store, A3)
    for at, rows in enumerate(chosen):
        for row in (row for row in rows if row["case_id"] in timeline.case_ids):
            assert timeline.total(1.0 * (timeline.case_ids == row["case_id"]))[at] == row["median_us"]
