"""Runs that aim at a model's step, on a cluster whose times the tests dictate."""

import json
import math
import random
import time
from dataclasses import replace
from unittest.mock import patch

import pytest
import yaml
from made_up import CPU, record, timed
from models import model
from pretend import Cluster, found, size
from simulated import CATALOGUE

from opledger.simulators.tensorcast.matching.padding import padded_sizes
from opledger.storage.location import store_at

ATTENTION = "FusedInferAttentionScore"


def smooth_us(case, *_):
    operator = CATALOGUE[case.kernel_type]
    return 2 + operator.flops(case) / 5e4 + operator.bytes_moved(case) / 5e5


def is_widest_product(case):
    return case.kernel_type == "MatMulV2" and case.inputs[1].shape == (512, 192)


def with_a_cliff(case, *_):
    """The widest product is three times as slow from 7 to 16 tokens."""
    return smooth_us(case) * (3 if is_widest_product(case) and 6 < size(case) <= 16 else 1)


@pytest.fixture(scope="module")
def simulated_once(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def cluster(tmp_path, tensorcast, simulated_once, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(simulated_once))
    return configured(Cluster(tmp_path))


def configured(cluster, repeats=1, **workload):
    workload = {"model": str(model(cluster.directory)), "batch": "1-32", "context": "128-512"} | workload
    config = {"clusters": {"test": {"devices": [0]}}, "workloads": {"chat": workload}}
    config |= {"measure": {"cache": "hot", "repeats": repeats}, "history": {"canary": 0}}
    (cluster.directory / "config.yaml").write_text(yaml.safe_dump(config))
    return cluster


def widest_sizes(cluster):
    return sorted(int(shapes.split(",")[0]) for shapes in cluster.ledger().input_shapes if shapes.endswith(";512,192"))


def test_straight_curves_need_little_more_than_their_ends_and_a_second_run_needs_nothing(cluster):
    summary = cluster.run(smooth_us)

    stated = summary.step_error["chat"]
    assert (stated["reached"], stated["held_out_steps"], found(summary, "step-error")) == (True, 6, [])
    assert stated["mean"] < 0.01
    assert stated["measured_cases"] == summary.cases["ok"] == len(cluster.ledger()) < 0.4 * stated["grid_cases"]
    # The held-out steps were measured, and kept out of the ledger.
    assert len({case for case, _ in cluster.tried}) - summary.cases["ok"] == stated["held_out_seconds"] > 0
    manifest = json.loads((cluster.store / "runs" / summary.run_id / "manifest.json").read_text())
    assert manifest["step_error"] == summary.to_json()["step_error"]

    again = cluster.run(smooth_us, incremental=True)
    assert (cluster.tried, again.step_error["chat"]["stopped"], again.ok) == ([], "unchanged", True)
    assert (again.step_error["chat"]["mean"], found(again, "step-error")) == (stated["mean"], [])


def test_a_cliff_of_a_large_product_is_closed_in_and_no_row_answers_for_a_size_that_it_pads_to(cluster):
    summary = cluster.run(with_a_cliff)

    sizes = widest_sizes(cluster)
    assert {6, 8, 16, 24} <= set(sizes)
    assert {padded for own in sizes for padded in padded_sizes(own)} <= set(sizes)
    assert summary.step_error["chat"]["measured_cases"] < 0.5 * summary.step_error["chat"]["grid_cases"]


def test_attention_is_refined_across_batches_where_its_time_bends(cluster):
    def saturating(case, *_):
        if case.kernel_type != ATTENTION or case.inputs[0].shape[0] > 32:
            return smooth_us(case)
        return case.attrs["avg_seq_len"] * max(case.attrs["batch_size"], 12)

    stated = cluster.run(saturating).step_error["chat"]

    rows = map(json.loads, cluster.ledger().query("kernel_type == @ATTENTION")["attrs"])
    assert (12, 513) in {(attrs["batch_size"], attrs["avg_seq_len"]) for attrs in rows}
    assert stated["reached"]


def test_an_earlier_stack_shows_where_to_measure_and_lends_no_time(cluster):
    def dented(case, *_):
        return smooth_us(case) * (4 if is_widest_product(case) and size(case) == 384 else 1)

    configured(cluster, step_error=0).run(dented)
    grid = [case for case, _ in cluster.tried]
    cluster.store.rename(cluster.directory / "grid")
    record(
        store_at(cluster.store), replace(CPU, version="torch2.9.0"), *(timed(case, 9 * dented(case)) for case in grid)
    )

    summary = configured(cluster).run(dented)

    rows = cluster.ledger(summary)
    assert any(shapes == "384,192;512,192" for shapes in rows.input_shapes)
    true_us = {case.id: dented(case) for case in grid}
    assert list(rows.median_us) == [true_us[case_id] for case_id in rows.case_id]
    assert len(rows) < len(grid) / 2


def test_a_size_that_only_the_held_out_steps_see_is_reported_and_not_chased(cluster):
    def off_the_grid(case, *_):
        tokens = size(case)
        return smooth_us(case) * (1.3 if case.kernel_type == "MatMulV2" and 3 * 2**20 % tokens else 1)

    summary = cluster.run(off_the_grid)

    stated, (warning,) = summary.step_error["chat"], found(summary, "step-error")
    assert (stated["reached"], stated["stopped"], warning.severity) == (False, "noise", "warning")
    assert stated["mean"] > 0.05
    assert f"{stated['mean']:.1%}" in warning.message
    assert f"{stated['mean']:.1%}" in found(cluster.run(off_the_grid, resume=True), "step-error")[0].message
    assert stated["measured_cases"] < 0.6 * stated["grid_cases"]


def test_noise_does_not_make_a_run_measure_the_grid(cluster):
    noise = random.Random(0)
    stated = cluster.run(lambda case, *_: smooth_us(case) * math.exp(noise.gauss(0, 0.08))).step_error["chat"]
    assert stated["measured_cases"] < 0.6 * stated["grid_cases"]


def failing_from(tokens):
    return lambda case, *_: "out_of_memory" if is_widest_product(case) and size(case) >= tokens else smooth_us(case)


def test_one_round_finds_the_largest_size_that_works_and_the_aim_is_not_called_reached(cluster):
    stated = cluster.run(failing_from(512)).step_error["chat"]
    assert "384,192;512,192" in set(cluster.ledger().query("status == 'ok'").input_shapes)
    assert (stated["reached"], stated["stopped"], stated["rounds"] <= 3) == (False, "incomplete", True)


def test_rows_by_another_cluster_or_method_neither_stay_between_new_ones_nor_cover_an_end(cluster):
    def reconfigure(old, new):
        path = cluster.directory / "config.yaml"
        path.write_text(path.read_text().replace(old, new))

    cluster.run(with_a_cliff)
    before = set(cluster.ledger().case_id)
    reconfigure("test:", "other:")
    assert before <= set(cluster.ledger(cluster.run(smooth_us)).case_id)

    reconfigure("hot", "cold")
    cluster.cache = "cold"
    assert cluster.run(failing_from(2048)).step_error["chat"]["stopped"] == "incomplete"


def test_a_check_that_loses_its_steps_states_no_error_and_is_repeated(cluster):
    def wrong_off_the_grid(case, *_):
        return "wrong" if case.kernel_type == "MatMulV2" and 3 * 2**20 % size(case) else smooth_us(case)

    for incremental in (False, True):
        summary = cluster.run(wrong_off_the_grid, incremental=incremental)
        stated = summary.step_error["chat"]
        assert (summary.ok, stated["mean"], stated["reached"], stated["stopped"]) == (False, None, False, "unmeasured")


def test_a_second_workload_builds_on_the_rows_that_the_store_has(cluster):
    configured(cluster, batch="1,32").run(with_a_cliff)
    before = set(cluster.ledger().case_id)

    summary = configured(cluster).run(with_a_cliff, incremental=True)

    assert before.isdisjoint(case.id for case, _ in cluster.tried)
    assert summary.cases["ok"] < len(before) / 2
    assert summary.step_error["chat"]["held_out_steps"] == 6


def test_under_a_profiler_the_rounds_are_few(cluster):
    with patch("opledger.tasks.running.schedule.worker_settings") as settings:
        settings.return_value.profiler = "msprof"
        stated = cluster.run(with_a_cliff).step_error["chat"]
    assert stated["rounds"] <= 3
    assert {6, 8, 16} <= set(widest_sizes(cluster))


def test_only_kernels_with_a_large_share_are_repeated(cluster):
    configured(cluster, repeats=3).run(lambda case, *_: smooth_us(case) * (50 if is_widest_product(case) else 1))

    rows = cluster.ledger()
    assert set(rows[rows.kernel_type == "SwiGlu"].attempts) == {1}
    assert 3 in set(rows[rows.input_shapes.str.endswith(";512,192")].attempts)


def test_a_budget_that_ends_after_the_opening_leaves_the_ranges_covered_and_says_so(cluster):
    clock = [time.monotonic()]

    def ticking(case, *_):
        clock[0] += 1
        return with_a_cliff(case)

    with patch("time.monotonic", lambda: clock[0]):
        summary = cluster.run(ticking, until=clock[0] + 88)

    sizes = widest_sizes(cluster)
    assert (sizes[0], sizes[-1], summary.cases.get("deferred")) == (1, 2048, None)
    assert "the budget ran out" in found(summary, "step-error")[0].message
    assert cluster.run(with_a_cliff, resume=True).step_error["chat"]["held_out_steps"] == 6


def test_resuming_with_another_aim_works_to_that_one(cluster):
    def interrupted(case, *_):
        if len(cluster.tried) == 5:
            raise KeyboardInterrupt
        return smooth_us(case)

    with pytest.raises(KeyboardInterrupt):
        cluster.run(interrupted)
    assert configured(cluster, step_error=0.2).run(smooth_us, resume=True).step_error["chat"]["aim"] == 0.2


def test_an_interrupted_run_resumes_to_the_cases_of_one_that_was_not(cluster):
    def interrupted(case, *_):
        if len(cluster.tried) == stop_at:
            raise KeyboardInterrupt
        return with_a_cliff(case)

    whole = cluster.run(with_a_cliff)
    expected, stop_at = set(cluster.ledger().case_id), whole.cases["ok"] - 2
    cluster.store.rename(cluster.directory / "whole")
    with pytest.raises(KeyboardInterrupt):
        cluster.run(interrupted)

    resumed = cluster.run(with_a_cliff, resume=True)

    assert set(cluster.ledger(resumed).case_id) == expected
    assert resumed.step_error == whole.step_error


def test_a_run_of_the_full_grid_that_was_interrupted_goes_on_with_it(cluster):
    def interrupted(case, *_):
        if len(cluster.tried) == 5:
            raise KeyboardInterrupt
        return smooth_us(case)

    with pytest.raises(KeyboardInterrupt):
        configured(cluster, step_error=0).run(interrupted)
    (directory,) = (cluster.store / "runs").iterdir()
    # An earlier release's plan has no precisions.
    plan = [
        {key: value for key, value in each.items() if key != "precision"}
        for each in json.loads((directory / "plan.json").read_text())
    ]
    (directory / "plan.json").write_text(json.dumps(plan))

    resumed = configured(cluster).run(smooth_us, resume=True)

    assert (resumed.run_id, resumed.cases["ok"], resumed.step_error) == (directory.name, len(plan), {})
