"""`opledger plan --trace`, on synthetic traces and on those that the simulator wrote."""

import pytest
import yaml
from made_up import A3, A3_CALIBRATED, CPU, case, record, timed
from simulated import event, mm, t, write

from opledger.storage.store import Store
from opledger.tasks.cluster.survey import assumed_shape
from opledger.tasks.planning.plan import make_plan
from opledger.tasks.running.request import Request


def test_a_plan_gives_the_share_that_is_measured_missing_unmeasurable_and_free(opledger, tmp_path):
    method = {"operator_version": 1, "timing": "kernel", "cache": "cold"}
    record(Store(tmp_path / "store"), A3, timed(case("MatMulV2", "bf16[64,8]; bf16[24,8]"), 5.0, **method))
    others = [event("aten.erfinv", [t(4)], dur=15), event("aten.view", [t(4), [4]], dur=5)]
    write(tmp_path / "trace.json", [mm(64, 8, 24, dur=50), mm(128, 8, 24, dur=30), *others])
    command = ("plan", "--stack", A3, "--store", "store", "--trace", "trace.json")
    plan = opledger(*command, "--json").json
    assert [(each["state"], each["share"]) for each in plan["cases"]] == [("measured", 0.5), ("missing", 0.3)]
    assert [(each["op"], each["share"]) for each in plan["unsupported"]] == [("aten.erfinv.default", 0.15)]
    assert plan["free_share"] == 0.05
    assert "1 unsupported (15.0% of model time), 5.0% mapped as free" in opledger(*command).out


@pytest.mark.parametrize(("measure", "small"), [({}, pytest.approx(0.04)), ({"repeats": 3}, None)])
def test_only_a_case_that_is_a_small_part_of_every_trace_needs_less_precision(tmp_path, measure, small):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"clusters": {"one": {"stack": str(A3)}}, "measure": measure}))
    # Averaged over the traces, the product of 128 rows has 4% of the time.
    steps = [[mm(64, 8, 24, dur=195), mm(256, 8, 24, dur=5)]] * 4 + [[mm(64, 8, 24, dur=80), mm(128, 8, 24, dur=20)]]
    traces = [tmp_path / f"trace{index}.json" for index in range(len(steps))]
    for path, events in zip(traces, steps, strict=True):
        write(path, events)
    request = Request(str(tmp_path / "store"), tmp_path / "config.yaml", traces=list(map(str, traces)))
    plan = make_plan(request.workload, assumed_shape(request.target), request.store)
    assert {each.case.inputs[0].shape[0]: each.precision for each in plan.cases} == {64: None, 128: None, 256: small}


def test_a_collective_wider_than_the_cluster_is_listed_and_not_measured_on_fewer_ranks(opledger, tmp_path):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"clusters": {"one": {"stack": str(A3), "devices": [0, 1]}}}))
    write(tmp_path / "trace.json", [event("all_reduce", [t(64), 0, list(range(size))]) for size in (2, 16)])
    plan = opledger("plan", "--config", "config.yaml", "--trace", "trace.json", "--json").json
    assert [each["ranks"] for each in plan["cases"]] == [[0, 1]]
    (refused,) = plan["unsupported"]
    assert (refused["share"], refused["reason"].startswith("needs 16 ranks")) == (0.5, True)


@pytest.mark.parametrize(
    ("name", "stack", "kernel"),
    [
        ("qwen3-0.6b-tp2-decode", CPU, "hcom_allReduce_"),
        ("qwen3-0.6b-tp2-prefill", CPU, "FusedInferAttentionScore"),
        ("qwen3-32b-tp16-decode", A3_CALIBRATED, "_triton_rope"),
        ("qwen3-32b-tp16-w8a8-prefill", A3_CALIBRATED, "QuantBatchMatmulV3"),
        ("qwen3-30b-a3b-ep8-decode", A3_CALIBRATED, "GroupedMatmul"),
        ("deepseek-v3-ep32-w8a8-decode", A3_CALIBRATED, "DispatchFFNCombine"),
    ],
)
def test_all_of_a_trace_that_the_simulator_wrote_can_be_measured(opledger, shared_data, name, stack, kernel):
    plan = opledger("plan", "--stack", stack, "--trace", shared_data / f"traces/{name}.json.gz", "--json").json
    assert plan["unsupported"] == []
    assert kernel in {each["kernel_type"] for each in plan["cases"]}
    assert sum(each["share"] for each in plan["cases"]) + plan["free_share"] == pytest.approx(1)


def test_the_simulators_miss_report_is_refused_with_the_flag_that_writes_a_trace(opledger, shared_data):
    result = opledger("plan", "--stack", A3, "--trace", shared_data / "traces/qwen3-32b-miss-report.json")
    assert result.status == 2
    assert "lacks dtypes" in result.err
    assert "--chrome-trace-file" in result.err
