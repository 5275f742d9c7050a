"""Measuring for aiconfigurator and Frontier, and `opledger export`. test_real_exports.py has their real readers."""

import json
import shlex
from pathlib import Path

import pandas as pd
import pytest
import yaml
from exported import Measured
from made_up import A3, CPU, case, made_up_us, record, timed
from models import model

from opledger.core.case import Case
from opledger.simulators.exporting.work import Work, case_of, work_of
from opledger.storage.location import store_at

DECODE = {"batch": 4, "context": 128, "phase": "decode"}
AIC = ("--simulator", "aiconfigurator", "--store", "store", "--json")
FRONTIER = ("--simulator", "frontier", "--store", "store", "--json")


@pytest.fixture
def cluster(tmp_path):
    return Measured(tmp_path)


def table(directory, name):
    (path,) = Path(directory).rglob(f"{name}.parquet")
    return pd.read_parquet(path)


def contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("stack", [CPU, A3, A3.parse("ATLAS_800_A2_376T_64G/torch_npu/torch2.9.0_cann8.5")])
@pytest.mark.parametrize(
    "work",
    [
        Work("product", (64, 64), 3),
        Work("normed_projection", (192, 4, 2, 64), 5),
        Work("rope", (4, 2, 64), 5),
        Work("cache_write", (2, 64), 200),
        Work("decode", (4, 2, 64), 130, 3),
        Work("prefill", (4, 4, 64), 130, 3),
        Work("add_norm", (192,), 1),
        Work("swiglu", (320,), 7),
        Work("experts", (192, 128, 8, 2), 3),
        Work("all_gather", (4,), 384),
    ],
    ids=lambda work: work.kind,
)
def test_a_case_is_read_back_as_the_work_that_it_was_made_for(work, stack):
    assert work_of(case_of(work, stack, (2, 2)), stack, (2, 2)) == work


def test_a_case_that_does_other_work_is_no_row_of_an_export():
    paged = "bf16[2,4,64]; bf16[4,128,128]; bf16[4,128,128]"
    others = [
        case("MatMulV2", "fp32[4,64]; fp32[32,64]"),
        case("MatMulV2", "bf16[4,64]; bf16[64,32]"),
        case("MatMulV2", "bf16[4,64]; bf16[32,64]; bf16[32]"),
        case("FusedInferAttentionScore", paged, actual_seq_lengths_kv_values=[100, 160]),
        case("FusedInferAttentionScore", paged, batch_size=1, avg_seq_len=500),
        # Two ranks on different hosts, where a model's two would share one.
        Case.of("hcom_allReduce_", [], [], {"message_bytes": 64, "num_devices": 2, "topology_tier": 0}),
        Case.of("SwiGlu", []),
    ]

    assert [work_of(each, CPU, (2, 2)) for each in others] == [None] * len(others)


def test_aiconfigurators_tables_hold_the_ledgers_times_in_milliseconds_with_their_origin(opledger, cluster):
    run = cluster.model("aiconfigurator", tp="1,2", **DECODE)

    export = opledger("export", "out", *AIC)

    assert (export.status, export.json["findings"]) == (0, [])
    assert [export.json[key] for key in ("system", "backend", "version")] == [CPU.device, "vllm", CPU.version]
    ledger = cluster.ledger().set_index("case_id")
    for name in ("gemm_perf", "generation_attention_perf", "custom_allreduce_perf"):
        rows = table("out", name)
        assert list(rows.latency * 1000) == pytest.approx(list(ledger.median_us[rows.case_id]))
        assert set(zip(rows.run_id, rows.implementation, strict=True)) == {(run.run_id, "catalogue")}
    (row,) = table("out", "gemm_perf").query("m == 4 and n == 256 and k == 192").itertuples()
    assert ledger.input_shapes[row.case_id] == "4,192;256,192"
    assert table("out", "custom_allreduce_perf").message_size.tolist() == [4 * 192]
    assert not list(Path("out").rglob("context_attention_perf.parquet"))
    about = yaml.safe_load(next(Path("out").rglob("collection_meta.yaml")).read_text())
    assert (about["runtime"]["framework"], about["measured_on"]["framework"]) == ("vllm", "pytorch")
    assert json.loads(Path("out/opledger-export.json").read_text())["provenance"]["runs"] == [run.run_id]


def test_the_devices_description_is_measured_and_no_row_is_faster_than_its_roofline(opledger, cluster):
    cluster.model("aiconfigurator", batch="1-4", context=128)
    opledger("export", "out", *AIC)

    gpu, rows = yaml.safe_load(Path(f"out/{CPU.device}.yaml").read_text())["gpu"], table("out", "gemm_perf")

    seconds = rows.latency / 1000
    assert gpu["bfloat16_tc_flops"] == pytest.approx((2 * rows.m * rows.n * rows.k / seconds).max(), rel=1e-6)
    assert (2 * (rows.m * rows.n + rows.m * rows.k + rows.n * rows.k) / seconds).max() < gpu["mem_bw"]
    # The made-up norms and activations take 2 us, and move 5 GB a second.
    assert gpu["mem_empirical_constant_latency"] == pytest.approx(2e-6, rel=0.1)
    assert gpu["mem_bw"] * gpu["mem_bw_empirical_scaling_factor"] == pytest.approx(5e9, rel=0.05)
    assert gpu["mem_capacity"] == 2**36


def test_work_that_several_simulators_need_is_measured_once(cluster, tensorcast):
    cluster.model("tensorcast", **DECODE)
    for simulator in ("aiconfigurator", "frontier"):
        assert cluster.model(simulator, **DECODE).already_measured >= 5

    assert cluster.ledger().case_id.is_unique
    # The same command again measures that simulator's own cases anew, as any plain run does.
    assert cluster.model("frontier", **DECODE).cases["ok"] == len(cluster.tried) > 0


def test_another_simulators_rows_come_with_the_sizes_that_tensorcast_would_answer_from_them(opledger, tmp_path):
    plan = opledger("plan", "--model", model(tmp_path), "--batch", 5, "--phase", "decode", "--stack", CPU, *AIC)

    products = (each["input_shapes"].split(";") for each in plan.json["cases"] if each["kernel_type"] == "MatMulV2")
    assert sorted(x for x, weight in products if weight == "512,192") == ["16,192", "32,192", "5,192", "64,192"]
    assert sum(each["share"] for each in plan.json["cases"]) == pytest.approx(1)


def test_frontier_gets_a_qwens_projection_and_its_norms_as_one_measured_block(opledger, cluster):
    cluster.model("frontier", tp=2, **DECODE)

    export = opledger("export", "out", *FRONTIER)

    assert (export.json["device"], export.json["models"]) == (CPU.device, ["dense"])
    rows = pd.read_csv(f"out/data/profiling/compute/{CPU.device}/dense/linear_op.csv").query("num_tokens == 4")
    block = cluster.ledger().query("kernel_type == 'QkvProjectionNorm'").median_us.item()
    times = rows.groupby("num_tensor_parallel_workers")["time_stats.attn_pre_proj.median"].max().dropna()
    assert times.to_dict() == {2: pytest.approx(block / 1000)}


def test_an_export_is_a_function_of_the_ledger_and_each_snapshot_and_pull_has_it(opledger, cluster):
    cluster.model("aiconfigurator,frontier", **DECODE)

    for options in (AIC, FRONTIER):
        name = options[1]
        assert opledger("export", name, *options).status == opledger("export", name, *options).status == 0
        pulled = opledger("pull", "pulled", "--stack", CPU, *options)
        assert (
            contents(name)
            == contents(cluster.store / "database" / str(CPU) / name)
            == contents(pulled.json["database"])
        )
    tensorcast = opledger("export", "database", "--store", "store", "--json")
    own = contents(Path("database", tensorcast.json["database"]))
    assert Path("op_mapping.yaml") in own
    assert own.items() <= contents(cluster.store / "database" / str(CPU)).items()


def test_a_retracted_run_leaves_every_export_and_a_failed_case_never_enters_one(opledger, cluster):
    cluster.model("aiconfigurator", **DECODE)
    opledger("export", "out", *AIC)
    good = table("out", "gemm_perf")
    # The first product is far beyond the device's peak, and the gate holds it back.
    slow = cluster.model("aiconfigurator", time_of=lambda c: 0.011 if "1000" in str(c) else 2 * made_up_us(c), **DECODE)
    opledger("export", "out", *AIC)
    assert set(table("out", "gemm_perf").query("run_id == @slow.run_id").n) == set(good.n) - {1000}

    opledger("retract", slow.run_id, "--reason", "a hot card", "--store", "store")
    opledger("export", "out", *AIC)

    assert table("out", "gemm_perf").equals(good) and table(cluster.store / "database/", "gemm_perf").equals(good)
    opledger("retract", good.run_id[0], "--reason", "that too", "--store", "store")
    assert opledger("export", "out", *AIC).status == 1
    assert not (cluster.store / "database" / str(CPU) / "aiconfigurator").exists()


def test_an_export_that_lacks_a_table_is_refused_with_the_command_that_measures_it(opledger, cluster):
    def no_prefill(case):
        return "failed" if case.attrs.get("avg_seq_len") == 128 else made_up_us(case)

    run = cluster.model("aiconfigurator", time_of=no_prefill, batch=2, context=128)

    refusal = opledger("export", "out", *AIC)

    assert refusal.status == 1 and "context_attention_perf" in refusal.json["error"] and not Path("out").exists()
    assert "context_attention_perf" in next(each.message for each in run.findings if each.check == "export")
    _, command, *options = shlex.split(refusal.json["error"].split("`")[1])
    plan = opledger("plan", *options, "--config", "config.yaml", "--stack", CPU, "--store", "store", "--json")
    assert command == "run"
    assert [each["attrs"]["avg_seq_len"] for each in plan.json["cases"] if each["state"] == "missing"] == [128, 128]


def test_a_store_that_was_measured_for_tensorcast_is_exported_as_far_as_its_rows_go(opledger, cluster, tensorcast):
    cluster.model("tensorcast", changes={"vocab_size": 500, "intermediate_size": 320}, tp=1, **DECODE)

    refusal = opledger("export", "out", *FRONTIER)

    assert refusal.status == 1 and "linear_op.csv" in refusal.json["error"]
    assert "--batch 4 --context 128 --phase decode --simulator frontier`" in refusal.json["error"]
    pull = opledger("pull", "pulled", "--stack", CPU, *FRONTIER)
    assert pull.status == 2 and "--simulator frontier" in pull.json["error"]


def test_a_ledger_without_attention_or_a_model_is_refused(opledger, tmp_path):
    record(store_at(tmp_path / "store"), CPU, timed(case("MatMulV2", "bf16[4,64]; bf16[32,64]"), 10))

    for options in (AIC, FRONTIER):
        refusal = opledger("export", "out", *options)
        assert refusal.status == 1 and f"`opledger run --model DIR --simulator {options[1]}`" in refusal.json["error"]


def test_experts_are_refused_where_they_cannot_be_measured_as_aiconfigurator_takes_them(opledger, tmp_path):
    Path("balanced.yaml").write_text("measure: {routing: balanced}")
    plan = ("plan", "--model", model(tmp_path, "moe"), *AIC)

    assert "`routing: uniform`" in opledger(*plan, "--stack", CPU, "--config", "balanced.yaml").json["error"]
    assert "--engine vllm" in opledger(*plan, "--stack", A3).json["error"]


@pytest.mark.parametrize("options", [AIC, FRONTIER], ids=lambda options: options[1])
def test_a_line_of_attention_is_measured_across_the_ranges_of_the_workloads_that_it_crosses(opledger, cluster, options):
    cluster.model(options[1], batch="8-12", context="512-640", phase="decode")
    cluster.model(options[1], batch=9, context=128, phase="decode")

    assert opledger("export", "out", *options).json["findings"] == []
    assert len(pd.read_csv("out/opledger-rows.csv").query("Work == 'decode' and Batch == 9 and Size > 500")) >= 2


def test_a_gap_between_rows_is_named_for_the_simulator_that_does_not_interpolate(opledger, cluster):
    def gap(case):
        return "failed" if case.kernel_type == "MatMulV2" and 8 < case.inputs[0].shape[0] < 16 else made_up_us(case)

    cluster.model("aiconfigurator,frontier", time_of=gap, batch="8-16", context=128, phase="decode")

    assert opledger("export", "systems", *AIC).json["findings"] == []
    findings = opledger("export", "out", *FRONTIER).json["findings"]
    assert {(each["check"], each["place"]) for each in findings} == {
        ("beyond-rows", op) for op in ("attn_post_proj", "mlp_up_proj", "mlp_down_proj")
    }


def test_a_failed_workload_costs_the_others_nothing_and_is_taken_back_with_its_run(opledger, cluster):
    cluster.model("aiconfigurator", **DECODE)
    cluster.memory_bytes = 2**33
    run = cluster.model("aiconfigurator", "moe", lambda c: "failed" if "pool" in c.attrs else made_up_us(c), **DECODE)

    record = json.loads((cluster.store / "database" / str(CPU) / "aiconfigurator/opledger-export.json").read_text())
    assert [each["model"] for each in record["provenance"]["workloads"]] == ["dense"]
    assert "moe_perf" in opledger("export", "out", *AIC).json["error"]
    opledger("retract", run.run_id, "--reason", "another machine", "--store", "store")
    assert opledger("export", "out", *AIC).status == 0
    assert yaml.safe_load(Path(f"out/{CPU.device}.yaml").read_text())["gpu"]["mem_capacity"] == 2**36


def test_exporting_loses_no_file_of_the_users(opledger, cluster):
    cluster.model("aiconfigurator,frontier", **DECODE)
    Path("out").mkdir()
    Path("out/other_system.yaml").write_text("mine")
    assert opledger("export", "out", *AIC).status == 0
    Path(f"out/{CPU.device}.yaml").write_text("edited")
    before = contents("out")

    refusals = [
        (("out", *AIC), "would be lost"),
        (("out", *FRONTIER), "its own directory"),
        (("out/other_system.yaml", *AIC), "is a file"),
        (("store/database/out", *AIC), "published snapshot"),
        (("new", *AIC, "--stack", A3), "has no stack"),
        (("new", "--simulator", "fronteir", "--store", "store", "--json"), "frontier"),
    ]
    for arguments, cause in refusals:
        refusal = opledger("export", *arguments)
        assert refusal.status == 2 and cause in refusal.json["error"]
    assert contents("out") == before and before[Path("other_system.yaml")] == b"mine"


@pytest.mark.parametrize(
    ("simulator", "kind", "changes", "options", "cause"),
    [
        ("aiconfigurator", "mla", {}, (), "'deepseek_v3' model"),
        ("aiconfigurator", "dense", {"architectures": ["Other"]}, (), "LlamaForCausalLM"),
        ("aiconfigurator", "dense", {"hidden_size": "wide"}, (), "must give hidden_size"),
        ("aiconfigurator", "dense", {}, ("--quantization", "w8a8"), "only bf16"),
        ("aiconfigurator", "moe", {"num_experts": 7}, ("--tp", "2"), "does not divide the 7 experts"),
        ("aiconfigurator", "moe", {"model_type": "qwen2_moe"}, (), "'qwen2_moe' model"),
        ("aiconfigurator", "moe", {"mlp_only_layers": [0]}, (), "layers without experts"),
        ("frontier", "dense", {"model_type": "mistral", "sliding_window": 1024}, (), "window of 1024"),
        ("Frontier ", "moe", {}, (), "only dense models"),
        ("frontier", "dense", {}, ("--mtp", "1"), "--mtp"),
        ("frontier", "dense", {}, ("--tp", "3"), "does not divide"),
        ("vidur", "dense", {}, (), "there is no simulator 'vidur'"),
    ],
)
def test_a_model_that_no_export_has_rows_for_is_refused_before_any_device_is_asked(
    opledger, tmp_path, simulator, kind, changes, options, cause
):
    plan = opledger("plan", "--model", model(tmp_path, kind, **changes), "--simulator", simulator, *options, "--json")

    assert plan.status == 2 and cause in plan.json["error"]


def test_a_configured_workload_names_its_simulators_and_the_option_overrides_them(opledger, tmp_path):
    workloads = {"chat": {"model": model(tmp_path).name, "simulator": ["aiconfigurator", "frontier"], **DECODE}}
    Path("config.yaml").write_text(yaml.safe_dump({"workloads": workloads}))

    def kernels(*options):
        return opledger("plan", "--config", "config.yaml", "--stack", CPU, *options, "--json").json["kernels"].keys()

    assert "QkvProjectionNorm" in kernels() - kernels("--simulator", "aiconfigurator")
    assert "give --model" in opledger("plan", "--stack", CPU, *FRONTIER).json["error"]
