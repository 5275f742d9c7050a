"""A tiny model through the real vLLM and through our rows. TensorCast is the stand-in, since it is no package."""

import json
import os
from pathlib import Path

import pandas as pd
import pytest
import yaml
from made_up import rows
from models import model
from runs import PATIENT

from opledger.storage.location import store_at
from opledger.tasks.nightly.setup import Setup, audit_collection
from opledger.tasks.nightly.summary import Collection
from opledger.tasks.running.request import Request

pytestmark = pytest.mark.engine

ATTENTION = "FusedInferAttentionScore"
WORKLOAD = ("--model", "dense", "--tp", "1,2", "--batch", "2", "--context", "40")


@pytest.fixture
def configured(tmp_path):
    """A function that writes a configuration whose cluster has vLLM, and returns the options that use it."""
    if not (python := os.environ.get("OPLEDGER_TEST_ENGINE_PYTHON")):
        pytest.skip("OPLEDGER_TEST_ENGINE_PYTHON does not name an interpreter with vLLM; .ci/engine-env makes one")

    def write(measure=None, **keys):
        config = {"clusters": {"test": {"device": "cpu", "python": python, **keys.pop("cluster", {})}}}
        config |= {"measure": PATIENT | (measure or {}), "history": {"check": False}, **keys}
        (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
        return "--config", "config.yaml", "--engine", "vllm", "--json"

    return write


def ledger(tmp_path):
    return pd.read_parquet(tmp_path / "opledger-store/measurements")


def test_a_model_is_measured_through_the_engines_layers_and_validated_against_its_steps(
    opledger, prefect, configured, tensorcast, tmp_path
):
    model(tmp_path)
    run = opledger("run", *configured(), *WORKLOAD)

    assert (run.status, set(run.json["cases"])) == (0, {"ok"}), run.json["findings"]
    assert run.json["stack"].split("/", 1)[1].startswith("vllm/vllm0.32.0_torch")
    measured = ledger(tmp_path)
    assert set(measured.query("implementation == 'vllm'").kernel_type) >= {
        *("MatMulV2", ATTENTION, "RmsNorm", "AddRmsNormBias", "SwiGlu", "_triton_rope", "GatherV2"),
        *("hcom_allReduce_", "EngineStep", "EngineLayer"),
    }
    assert set(measured.query("implementation != 'vllm'").kernel_type) <= {"Add"}
    database = Path(run.json["database"])
    mapping = yaml.safe_load((database / "op_mapping.yaml").read_text())
    assert {name: about["added_to"] for name, about in mapping["engine_overhead"].items()} == {
        "EngineStep": "GatherV2",
        "EngineLayer": ATTENTION,
    }
    assert all(float(row["Engine Overhead(us)"]) > 0 for row in rows(database / "GatherV2.csv"))
    assert "+vllm0.32.0" in mapping["communication_data_ref"]

    # No step takes a minute, so the simulator's attention is what explains the miss.
    tensorcast.answers(attention=("measured", 6e7))
    validated = opledger("validate", *configured(), *WORKLOAD, "--duration", "0.01s")

    points = validated.json["points"]
    assert validated.status == 1
    assert [(each["tp"], each["phase"], each["batch"], each["context"]) for each in points] == [
        (tp, phase, 2, 40) for tp in (1, 2) for phase in ("decode", "prefill")
    ]
    for point in points:
        assert point["ratio"] == pytest.approx(point["predicted_us"] / point["real_us"], rel=1e-3)
        profiled = {each["kernel"] for each in point["kernels"] if each["real_us"] > 0}
        assert point["kernels"][0]["kernel"] == ATTENTION
        assert profiled >= {"MatMulV2", ATTENTION, "SwiGlu", "_triton_rope", "EngineStep and GatherV2"}
        assert ("hcom_allReduce_" in profiled) == (point["tp"] == 2)
    stated = yaml.safe_load((database / "op_mapping.yaml").read_text())["engine_validation"]["dense"]
    assert (stated["engine"][:9], stated["worst_error"]) == ("vllm 0.32", validated.json["worst_error"])
    assert not list(Path("/dev/shm").glob("opledger-*"))


def test_experts_and_uneven_lengths_are_checked_and_what_the_engine_lacks_is_not_filed_as_its(
    opledger, prefect, configured, tmp_path
):
    experts = {"inputs": "bf16[6,128]; bf16[6,128]; bf16[128,256]; bf16[128,256]"}
    cache = "bf16[8,128,128]; bf16[8,128,128]"
    operators = [
        {"kernel": "FusedMoE", **experts, "attrs": {"experts": 2, "pool": 8, "top_k": 2}},
        {"kernel": ATTENTION, "inputs": f"bf16[3,4,64]; {cache}", "attrs": {"avg_seq_len": 200}},
        {"kernel": "MatMulV2", "inputs": "bf16[96]; bf16[4,64]; bf16[96,64]"},
        {"kernel": "DynamicQuant", "inputs": "bf16[4,64]"},
        {"kernel": "Add", "inputs": "bf16[4,64]; bf16[4,64]"},
    ]
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump({"operators": operators}))
    options = configured({"routing": "skewed", "kv_lengths": "uneven", "cache": "cold"})

    assert opledger("run", *options, "--suite", "suite.yaml").status == 0

    measured = ledger(tmp_path).set_index("kernel_type")
    assert measured[["status", "implementation", "distribution"]].T.to_dict("list") == {
        "FusedMoE": ["ok", "vllm", "skewed"],
        ATTENTION: ["ok", "vllm", "uneven"],
        "MatMulV2": ["ok", "vllm", ""],
        "DynamicQuant": ["skipped", "catalogue", ""],
        "Add": ["ok", "catalogue", ""],
    }
    assert "nothing stands in" in measured.reason["DynamicQuant"]


def test_a_night_that_asks_for_it_renews_the_error(prefect, configured, tensorcast, tmp_path, monkeypatch):
    from prefect import flow

    from opledger.flows.collect import collect_stack
    from opledger.tasks.publishing.publish import publish

    monkeypatch.chdir(tmp_path)
    workload = {"model": str(model(tmp_path, "moe")), "batch": 2, "context": 40, "phase": "decode"}
    configured(
        cluster={"engine": "vllm"}, workloads={"chat": workload}, validation={"nightly": True, "duration": "0.01s"}
    )
    tensorcast.answers(attention=("measured", 6e7))
    request, store = Request("opledger-store", "config.yaml"), store_at(tmp_path / "opledger-store")

    summary = flow(lambda: collect_stack(request, False, publish=False), persist_result=False)()
    publish(store)
    night = Collection("test", summary.stack, runs=(summary.run_id,))
    judged = audit_collection(Setup.load(tmp_path / "config.yaml"), store, night)

    assert summary.ok
    assert "engine-error" in {finding.check for finding in judged.findings if finding.severity == "error"}
    stated = yaml.safe_load((store.database / summary.stack / "op_mapping.yaml").read_text())["engine_validation"]
    assert [(point["phase"], point["batch"]) for point in stated["chat"]["points"]] == [("decode", 2)]
    steps = json.loads((store.runs / summary.run_id / "manifest.json").read_text())["engine_steps"]["steps"]
    assert steps[0]["kernels_us"]["FusedMoE"] > 0
