"""The whole flow on stand-ins for torch_npu, msprof and npu-smi. A kernel takes 1 us and 1 more per 1,000 elements."""

import json
from dataclasses import dataclass, replace
from pathlib import Path

import pandas as pd
import pytest
import yaml
from ascend_host import ascend_cluster
from hangs import clock_moved_by_hang
from made_up import rows
from runs import add, faulty, read_ledger, run_options

from opledger.collectors.ascend.profiling import ProfiledJob, attributed
from opledger.core.finding import Finding
from opledger.flows import collect
from opledger.tasks.running.request import Request

NARROW_CACHE = "bf16[1,1,1,96]; bf16[64]; bf16[1,1,1,32]; bf16[1,1,1,32]; int64[1]; bf16[1,16,1,32]; bf16[1,16,1,64]"


@dataclass
class Outcome:
    directory: Path
    summary: dict
    ledger: pd.DataFrame

    def row(self, kernel, shapes=None):
        rows = self.ledger[self.ledger.kernel_type == kernel]
        (row,) = (rows[rows.input_shapes == shapes] if shapes else rows).itertuples()
        return row

    def msprof_calls(self):
        return [line.split() for line in (self.directory / "calls").read_text().splitlines()]


def run(directory, operators=(), collectives=(), env=None, **measure):
    cluster = ascend_cluster(directory, **env or {}) | ({} if collectives else {"devices": [0]})
    run_options(directory, operators, collectives, cluster, profiled_calls=4, **measure)
    summary = collect.run(Request(str(directory / "store"), directory / "config.yaml"))
    return Outcome(directory, summary.to_json(), read_ledger(directory))


@pytest.fixture(scope="module")
def operators(prefect, tmp_path_factory):
    directory = tmp_path_factory.mktemp("operators")
    (directory / "drop").write_text("2000;2000")
    (directory / "fail-export").touch()
    cases = [add(1000), add(2000), add(3000), faulty("Segfault"), faulty("TwoKernels"), faulty("NoKernel")]
    cases += [{"kernel": "MatMulV2", "inputs": "bf16[16,100]; bf16[24,100]"}]
    cases += [{"kernel": "RmsNorm", "inputs": "bf16[9,1000]; bf16[1000]"}]
    cases += [{"kernel": "AddRmsNormBias", "inputs": "bf16[2,64]; bf16[2,64]; bf16[64]"}]
    cases += [{"kernel": "KvRmsNormRopeCache", "inputs": NARROW_CACHE}]
    return run(directory, cases, cache="cold")


def test_the_stack_is_detected_and_kernel_mode_is_its_default(operators):
    device, framework, version = operators.summary["stack"].split("/")
    assert (device, framework) == ("ATLAS_800_A3_752T_128G_DIE", "vllm_ascend")
    assert version.startswith("vllm0.15.0_torch") and version.endswith("_cann8.5")
    row = operators.row("RmsNorm")
    assert (row.timing, row.cache) == ("kernel", "cold")
    assert json.loads(row.libraries).items() >= {"cann": "8.5.0", "torch_npu": "2.9.0"}.items()


def test_the_time_is_the_kernels_own_without_warm_up_flushes_or_markers(operators):
    assert list(operators.row("RmsNorm").samples_us) == [11] * 4
    (published,) = rows(Path(operators.summary["database"], "RmsNorm.csv"))
    assert float(published["Average Duration(us)"]) == 11
    assert float(published["MicroBench aiv_time(us)"]) == 5.5
    assert published["Accelerator Core"] == "AI_VECTOR_CORE"


def test_vllm_ascends_own_kernels_are_on_the_path_before_cann_loads(operators):
    assert operators.row("AddRmsNormBias").status == "ok"


def test_a_case_beyond_a_documented_limit_is_warned_of_and_its_failure_names_the_limit(operators):
    warned = [each["place"] for each in operators.summary["findings"] if each["check"] == "ascend-limit"]
    assert warned == ["KvRmsNormRopeCache"]
    assert operators.row("KvRmsNormRopeCache").reason.endswith("only a latent width of 512 and a RoPE width of 64")


@pytest.mark.parametrize("with_a_lost_case", [True, False])
def test_an_error_in_the_profilers_log_voids_its_capture_whatever_else_failed(operators, with_a_lost_case):
    job = ProfiledJob.load(min((operators.directory / "store/runs").glob("*/captures/*")))
    job = replace(job, finished=True, attempts=job.attempts[: 3 if with_a_lost_case else 1])
    lost_rows = [Finding("op-statistic", "error", "rows were lost")]
    assert {each.status for each in attributed(job, [Finding("logs", "error", "[ERROR] mismatch")])} == {"missing"}
    assert attributed(job, lost_rows)[0].status == ("ok" if with_a_lost_case else "missing")


def test_a_call_of_several_kernels_is_their_sum(operators):
    assert operators.row("TwoKernels").median_us == pytest.approx(2 * 1.064)


def test_a_call_without_a_kernel_has_no_time(operators):
    row = operators.row("NoKernel")
    assert (row.status, row.reason) == ("missing", "the call launched no kernel on the device")


def test_a_dropped_row_fails_its_case_and_leaves_its_neighbours_right(operators):
    row = operators.row("Add", "2000;2000")
    assert (row.status, row.attempts) == ("missing", 2)
    assert "dropped rows" in row.reason
    assert [operators.row("Add", f"{size};{size}").median_us for size in (1000, 3000)] == [3, 7]


def test_a_crash_is_noticed_though_msprof_exits_with_0(operators):
    row = operators.row("Segfault")
    assert row.status == "crashed"
    assert "Segmentation fault" in row.reason
    assert not operators.summary["ok"]


def test_a_failed_export_is_repeated_without_measuring_again(operators):
    calls = operators.msprof_calls()
    assert ["export", calls[0][1]] in calls
    assert operators.row("Add", "1000;1000").attempts == 1


def test_cases_share_a_capture_and_each_start_has_a_fresh_directory(operators):
    collected = [output for call, output in operators.msprof_calls() if call == "collect"]
    # The first start, the one after the crash, and the second try of two cases.
    assert len(collected) == len(set(collected)) == 3


def test_the_kernel_that_really_ran_enters_the_mapping(operators):
    database = Path(operators.summary["database"])
    entry = yaml.safe_load((database / "op_mapping.yaml").read_text())["operator_mappings"]["aten.mm.default"]
    assert (entry["kernel_type"], entry["origin"]) == ("MatMulV3", "observed")
    assert "MatMulV2" in entry["alternate_kernel_types"]
    assert [float(row["Average Duration(us)"]) for row in rows(database / "MatMulV3.csv")] == [5]


def test_times_can_be_derived_again_from_the_kept_captures(operators, opledger):
    result = opledger("derive", operators.summary["run_id"], "--store", operators.directory / "store", "--json")
    derived = [case for case in result.json["cases"] if case["derived_us"]]
    assert len(derived) == operators.summary["cases"]["ok"] == 6
    assert all(case["derived_us"] == case["ledger_us"] for case in derived)


@pytest.fixture(scope="module")
def collectives(prefect, tmp_path_factory):
    directory = tmp_path_factory.mktemp("collectives")
    sweeps = [{"ops": ["all_reduce", "all_to_all"], "bytes": [2000, 8000]}]
    sweeps = [{"ops": "all_reduce", "bytes": 666}, *sweeps, {"ops": "all_reduce", "bytes": 404}]
    with clock_moved_by_hang(directory, lambda case: case.attrs["message_bytes"] == 404):
        return run(directory, collectives=sweeps, env={"STAND_IN_TAKEN_PORTS": str(directory / "ports")})


def test_a_wrong_or_stalled_collective_fails_alone(collectives):
    assert collectives.summary["cases"] == {"ok": 4, "wrong": 1, "timeout": 1}
    assert collectives.row("hcom_allReduce_", "333").reason == "rank 1: 1 of 333 elements are wrong"
    assert collectives.row("hcom_allReduce_", "202").status == "timeout"


def test_a_collective_counts_once_and_reports_each_calls_least_time(collectives):
    assert list(collectives.row("hcom_allReduce_", "4000").rank_median_us) == [5, 10]
    table = rows(Path(collectives.summary["database"], "../../hccl/v8.5/hcom_allReduce_.csv"))
    assert [list(row.values()) for row in table] == [
        ["2000", "2", "DT_BF16", "2", "2.00", "1.00"],
        ["8000", "2", "DT_BF16", "2", "5.00", "1.60"],
    ]


def test_collectives_run_in_the_mode_that_serving_uses_and_the_ledger_says_so(collectives):
    assert json.loads((collectives.directory / "rank1.json").read_text())["HCCL_OP_EXPANSION_MODE"] == "AIV"
    assert {json.loads(each)["HCCL_OP_EXPANSION_MODE"] for each in collectives.ledger.settings} == {"AIV"}


def test_the_all_to_all_is_the_one_that_its_table_is_named_for(collectives):
    assert collectives.row("hcom_alltoallv_", "1000").launched_kernels == "hcom_alltoallv_"


@pytest.mark.services
def test_a_group_that_cannot_connect_is_given_up_and_a_users_mode_is_kept(prefect, tmp_path):
    env = {"STAND_IN_NO_ROUTE": "1", "HCCL_OP_EXPANSION_MODE": "AI_CPU"}
    outcome = run(tmp_path, collectives=[{"ops": "all_reduce", "bytes": [2000, 4000, 8000, 16000]}], env=env)
    assert all("could not start" in reason and "EI0006" in reason for reason in outcome.ledger.reason)
    assert [call for call, _ in outcome.msprof_calls()].count("collect") == 2 * 2
    assert json.loads((tmp_path / "rank0.json").read_text())["HCCL_OP_EXPANSION_MODE"] == "AI_CPU"
    assert {json.loads(each)["HCCL_OP_EXPANSION_MODE"] for each in outcome.ledger.settings} == {"AI_CPU"}


def test_a_taken_hccl_port_is_given_up_for_another(collectives):
    taken, *_, last = (collectives.directory / "ports").read_text().split()
    assert taken != last
    assert set(collectives.ledger.attempts) == {1}


def test_an_export_that_hangs_is_ended_and_repeated(prefect, tmp_path):
    (tmp_path / "hang-export").touch()
    with clock_moved_by_hang(tmp_path):
        outcome = run(tmp_path, [add(1000)])
    assert outcome.row("Add").median_us == 3
    assert [call for call, _ in outcome.msprof_calls()] == ["collect", "export"]


def test_torch_npus_profiler_is_an_alternative_that_never_runs_under_msprof(prefect, tmp_path):
    assert run(tmp_path, [add(1000)], profiler="torch_npu").row("Add").median_us == 3
    assert not (tmp_path / "calls").exists()


def test_event_mode_times_fractal_weights_without_a_profiler_or_launch_gaps(prefect, tmp_path):
    row = run(tmp_path, [{"kernel": "MatMulV2", "inputs": "bf16[16,64]; bf16[32,64]:nz"}], mode="event").row("MatMulV2")
    assert (row.timing, row.median_us, row.input_formats) == ("event", pytest.approx(4.072), "ND;FRACTAL_NZ")
    assert not (tmp_path / "calls").exists()


def test_a_task_queue_that_allows_no_graph_is_named_and_no_eager_time_is_filed_instead(prefect, tmp_path):
    row = run(tmp_path, [add(8)], env={"TASK_QUEUE_ENABLE": "2"}, mode="event", launch="graph").row("Add")
    assert (row.status != "ok", "TASK_QUEUE_ENABLE=2; set it to 1" in row.reason) == (True, True)
