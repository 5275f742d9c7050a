"""Exports, put to the real aiconfigurator and the real Frontier."""

import json
import os
import re
import shlex
import subprocess
from pathlib import Path

import pandas as pd
import pytest
import yaml
from exported import Measured
from made_up import CPU, made_up_us
from models import model
from runs import PATIENT

from opledger.storage.location import store_at
from opledger.tasks.nightly.setup import Setup, audit_collection
from opledger.tasks.nightly.summary import Collection

pytestmark = pytest.mark.simulator

# What a user of aiconfigurator writes to get one decode's milliseconds by operator.
_PRICE = """
import json, sys
from aiconfigurator_core.sdk import config, models, perf_database
from aiconfigurator_core.sdk.backends.factory import get_backend
directory, system, version, model, tp, batch, context = *sys.argv[1:5], *map(int, sys.argv[5:])
perf_database.set_systems_paths([directory])
database = perf_database.get_database_view(system, "vllm", version, database_mode="SILICON", shared_layer=False)
built = models.get_model(model, config.ModelConfig(tp_size=tp, moe_tp_size=tp, moe_ep_size=1), "vllm")
request = config.RuntimeConfig(batch_size=batch, isl=context, osl=2)
print(json.dumps(get_backend("vllm").run_static(built, database, request, "static_gen").get_generation_latency_dict()))
"""
# Frontier with nothing changed but the device, which it needs as a class.
_BARE_FRONTIER = """
from dataclasses import dataclass
from frontier.config.device_sku_config import BaseDeviceSKUConfig
from frontier.main import main
@dataclass
class Device(BaseDeviceSKUConfig):
    fp16_tflops: int = 1
    total_memory_gb: int = 8
    get_type = staticmethod(lambda: "CPU_test")
main()
"""
_FOREST = "--random_forrest_execution_time_predictor_config"
LAYERS = 2


def needs(*variables):
    for name in variables:
        if not os.environ.get(name):
            pytest.skip(f"{name} is not set; docs/development.md says what it names")
    return os.environ[variables[-1]]


@pytest.fixture
def aiconfigurator():
    return needs("OPLEDGER_AICONFIGURATOR_PYTHON")


@pytest.fixture
def frontier():
    return needs("OPLEDGER_FRONTIER", "OPLEDGER_FRONTIER_PYTHON")


@pytest.fixture
def run(opledger, prefect, tmp_path):
    """Really measures a model on this CPU. Returns the run's JSON, and each case's milliseconds by its shapes."""

    def measure(simulator, kind, *options):
        config = {"clusters": {"test": {"device": "cpu"}}, "measure": PATIENT, "history": {"check": False}}
        Path("config.yaml").write_text(yaml.safe_dump(config))
        workload = ("--model", model(tmp_path, kind), "--tp", "1,2", "--batch", 2, "--context", 64, *options)
        result = opledger("run", "--config", "config.yaml", *workload, "--simulator", simulator, "--json")
        assert (result.status, [each for each in result.json["findings"] if each["severity"] != "info"]) == (0, [])
        ledger = pd.read_parquet("opledger-store/measurements")
        return result.json, ledger.assign(ms=ledger.median_us / 1000)

    return measure


def output_of(command, **environment):
    done = subprocess.run(command, env=os.environ | environment, shell=isinstance(command, str), capture_output=True)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()[-3000:]
    return (done.stderr + done.stdout).decode()


def product_ms(ledger, shapes):
    return ledger.query("kernel_type == 'MatMulV2' and input_shapes == @shapes").ms.item()


def faults(result):
    return {(each["check"], each["place"]) for each in result.json["findings"]}


@pytest.mark.parametrize("kind", ["dense", "moe"])
def test_aiconfigurator_prices_a_measured_model_with_the_ledgers_own_times(opledger, aiconfigurator, run, kind):
    summary, ledger = run("aiconfigurator", kind)
    export = opledger("export", "systems", "--simulator", "aiconfigurator", "--json").json

    assert summary["audit"]["simulator"] == "aiconfigurator" and summary["audit"]["measured_share"] > 0.3
    for tp in (1, 2):
        arguments = (Path("systems").absolute(), export["system"], export["version"], Path(kind).absolute(), tp, 2, 64)
        printed = output_of([aiconfigurator, "-c", _PRICE, *map(str, arguments)], AIC_STRICT_PROVENANCE="1")
        ms = json.loads(printed.splitlines()[-1])
        assert ms["generation_qkv_gemm"] == pytest.approx(LAYERS * product_ms(ledger, f"2,192;{512 // tp},192"))
        assert ms["generation_logits_gemm"] == pytest.approx(product_ms(ledger, f"2,192;{1000 // tp},192"))
        if kind == "dense":
            down = product_ms(ledger, f"2,{640 // tp};192,{640 // tp}")
            assert ms["generation_ffn2_gemm"] == pytest.approx(LAYERS * down)
        else:
            blocks = ledger.query("kernel_type == 'FusedMoE' and output_shapes == '2,192'")
            block = blocks[
                blocks.input_shapes.str.endswith(f"192,{256 // tp}") & blocks["attrs"].str.contains('"pool":8')
            ]
            assert ms["generation_moe"] == pytest.approx(LAYERS * block.ms.item())
    (command,) = summary["exports"]["aiconfigurator"]["commands"]
    assert "TPOT" in output_of(command, PATH=f"{Path(aiconfigurator).parent}:{os.environ['PATH']}", HF_HUB_OFFLINE="1")


def test_frontier_serves_a_request_in_the_sum_of_the_ledgers_own_times(frontier, run):
    summary, ledger = run("frontier", "dense")
    (command,) = summary["exports"]["frontier"]["commands"]

    assert summary["audit"]["measured_share"] == pytest.approx(1)
    for tp in (1, 2):
        options = f"--replica_config_attn_tensor_parallel_size {tp} --metrics_config_output_dir out{tp}"
        printed = output_of(f"{command} {options} --no-metrics_config_store_plots")
        # The command serves one request, and only decodes of two were measured.
        assert re.findall(r"mlp_up_proj is not measured near num_tokens (\d+)", printed) == ["1"]
        heads, inner = 4 // tp, 640 // tp
        first_inputs = [
            *[("AddRmsNormBias", "64,192;")] * 2,
            ("QkvProjectionNorm", f"64,192;{512 // tp},192;"),
            ("_triton_rope", f"1,64,{heads},64;"),
            ("ReshapeAndCacheNdKernel", f"64,1,{128 // tp};"),
            ("FusedInferAttentionScore", f"64,{heads},64;"),
            ("MatMulV2", f"64,{256 // tp};192,{256 // tp};"),
            ("MatMulV2", f"64,192;{2 * inner},192;"),
            ("SwiGlu", f"64,{2 * inner};"),
            ("MatMulV2", f"64,{inner};192,{inner};"),
            *[("hcom_allReduce_", f"{64 * 192};")] * (2 * tp - 2),
        ]
        rows = (
            (ledger.kernel_type == k) & (ledger.input_shapes + ";").str.startswith(shapes) for k, shapes in first_inputs
        )
        (metrics,) = Path(f"out{tp}").rglob("request_metrics.csv")
        assert pd.read_csv(metrics).ttft.item() == pytest.approx(LAYERS * sum(ledger.ms[own].item() for own in rows))


def test_aiconfigurator_answers_ranges_between_its_rows_in_every_layout_of_a_night(aiconfigurator, tmp_path):
    cluster = Measured(tmp_path, grid=(4,))
    sizes = {"batch": "1-6", "context": "100-300", "simulator": "aiconfigurator"}
    workloads = {
        "dense": {"model": model(tmp_path).name, "tp": "1,4", **sizes},
        "moe": {"model": model(tmp_path, "moe").name, "tp": "1,2,4", "ep": "2,4", **sizes},
    }
    config = yaml.safe_load((tmp_path / "config.yaml").read_text()) | {"workloads": workloads, "suites": []}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    summary = cluster.run(lambda case, *_: made_up_us(case), published=True)

    setup = Setup.load(tmp_path / "config.yaml", str(cluster.store))
    collection = audit_collection(setup, store_at(cluster.store), Collection("test", str(CPU), runs=(summary.run_id,)))

    assert (collection.fault, collection.findings) == ("", [])
    audit = json.loads((cluster.store / "runs" / summary.run_id / "manifest.json").read_text())["audit"]
    assert audit["interpolated_share"] > 0.1 and audit["guessed_share"] < 0.2


def test_the_audit_catches_aiconfigurator_raising_rows_and_leaving_them(opledger, aiconfigurator, tmp_path):
    Measured(tmp_path).model("aiconfigurator", batch="1-4", context=128, phase="decode")
    opledger("export", "out", "--simulator", "aiconfigurator", "--store", "store")

    def verify(*options):
        workload = ("--model", "dense", "--batch", "1-4", "--context", 128, "--phase", "decode", *options)
        return opledger("verify", "out", "--simulator", "aiconfigurator", *workload, "--json")

    assert (verify().status, faults(longer := verify("--context", 1000))) == (
        0,
        {("beyond-rows", "generation_attention")},
    )
    assert longer.status == 1 and "`silicon`" in longer.json["findings"][0]["message"]
    assert ("beyond-rows", "generation_qkv_gemm") in faults(verify("--batch", 200))
    assert "cannot price" in verify("--tp", 2).json["error"]
    system = yaml.safe_load((path := Path(f"out/{CPU.device}.yaml")).read_text())
    system["gpu"]["mem_bw"] //= 3
    path.write_text(yaml.safe_dump(system))
    raised = verify()
    assert raised.status == 1 and {
        ("wrong-row", "generation_qkv_gemm"),
        ("wrong-row", "generation_attention"),
    } <= faults(raised)
    assert "roofline" in raised.json["findings"][0]["message"]


def test_the_audit_catches_frontier_staying_flat_and_nothing_within_the_ranges(opledger, frontier, tmp_path):
    # The all-reduces of these prompts are beyond the sizes that Frontier tabulates by itself.
    Measured(tmp_path).model("frontier", tp=2, batch="1-6", context="200-400")
    opledger("export", "out", "--simulator", "frontier", "--store", "store")
    verify = ("verify", "out", "--simulator", "frontier", "--model", "dense", "--tp", 2, "--batch", "1-6", "--json")

    within, beyond = opledger(*verify, "--context", "200-400"), opledger(*verify, "--context", 2000)

    assert (within.status, within.json["findings"]) == (0, [])
    assert within.json["audit"]["guessed_share"] == pytest.approx(0, abs=1e-6)
    assert beyond.status == 1 and {("beyond-rows", op) for op in ("attn_decode", "mlp_up_proj")} <= faults(beyond)
    assert "stays flat" in beyond.json["findings"][0]["message"]


def test_frontier_serves_overlapping_requests_and_reads_a_decode_only_export_unchanged(opledger, frontier, tmp_path):
    Measured(tmp_path).model("frontier", changes={"model_type": "llama"}, batch="1-8", context=100, phase="decode")
    opledger("export", "out", "--simulator", "frontier", "--store", "store")
    requests = (
        "--replica_config_model_name dense --length_generator_config_type fixed --no-metrics_config_store_plots "
        "--fixed_request_length_generator_config_prefill_tokens 100 "
        "--fixed_request_length_generator_config_decode_tokens 20 --synthetic_request_generator_config_num_requests"
    )
    environment = {"PYTHONPATH": os.environ["OPLEDGER_FRONTIER"]}
    bare = (
        f"--replica_config_device {CPU.device} --replica_config_network_device h100_dgx {_FOREST}_num_estimators 5 "
        f"--replica_scheduler_config_type vllm_v1 --cc_backend_config_type vidur {_FOREST}_k_fold_cv_splits 2 "
        f"{_FOREST}_prediction_max_tokens_per_request 256 {_FOREST}_prediction_max_prefill_chunk_size 256 "
        f"{_FOREST}_num_training_job_threads 1 {_FOREST}_max_depth 16"
    )

    busy = "--poisson_request_interval_generator_config_qps 300 --metrics_config_output_dir busy"
    output_of(f"{frontier} out/launcher.py {requests} 8 {busy}", **environment)
    printed = output_of(f"{frontier} out/launcher.py {requests} 1 --metrics_config_output_dir ours", **environment)
    assert "warning: mlp_up_proj is not measured near num_tokens 100" in printed
    output_of(
        f"cd out && {frontier} -c {shlex.quote(_BARE_FRONTIER)} {bare} {requests} 1 --metrics_config_output_dir ../b",
        **environment,
    )

    ours, unchanged, overlapping = (pd.read_csv(*Path(d).rglob("request_metrics.csv")) for d in ("ours", "b", "busy"))
    assert ours.tpot.item() == pytest.approx(unchanged.tpot.item())
    assert len(overlapping) == 8 and overlapping.tpot.max() > 1.1 * ours.tpot.item()
