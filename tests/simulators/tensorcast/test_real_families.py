"""Small models of Qwen3.5, Qwen3-Next, Qwen3-VL and DeepSeek-V4, planned from TensorCast and put to its reader."""

import json
import shlex

import pytest
from made_up import A3_CALIBRATED, CPU
from models import model
from test_real_workloads import STEPS, database_of

from opledger.core.case import Case
from opledger.simulators.tensorcast.workloads.optimiser import Rates, device_script, optimiser_command
from opledger.tasks.planning.models import ModelChoice
from opledger.tasks.running.request import Request
from opledger.tasks.validating import predicted_models

pytestmark = [pytest.mark.simulator, pytest.mark.usefixtures("in_simulator")]

STATES = ("unsupported", "unreadable")
RANGES = "--batch 1-20 --context 200-700"
COMPRESSED = {"compressor", "quant_lightning_indexer", "sparse_attn_sharedkv"}
DELTA_RULE = {"CausalConv1dPrefill", "CausalConv1dUpdate", "ChunkGatedDeltaRule", "RecurrentGatedDeltaRule"}


def planned_and_audited(opledger, tmp_path, stack, workload):
    """The plan, the database of made-up times for its opening, and what `verify` says of that."""
    plan = opledger("plan", "--stack", stack, *workload, "--json").json
    cases = [Case.from_json(case | {"attrs": json.dumps(case["attrs"])}) for case in plan["cases"]]
    database = database_of(tmp_path, cases, stack)
    return plan, database, opledger("verify", database, *workload, "--json").json


@pytest.mark.parametrize(
    ("kind", "options", "kernels", "unreadable"),
    [
        ("qwen3_5", f"{RANGES} --tp 2", DELTA_RULE | {"FusedGdnGating", "GatedRmsNorm"}, {"cat"}),
        ("qwen3_next", f"{RANGES} --tp 2 --ep 2", {"GatedDeltaNetDecode", "GatedDeltaNetPrefill"}, {"cat"}),
        ("qwen3_vl", f"{RANGES} --image 256x320", {"Conv3D", "LayerNormV3"}, {"attention", "arange", "linspace"}),
        ("deepseek_v4", f"{RANGES} --tp 2 --ep 2", {"HcPost", "InplacePartialRotaryMul"}, COMPRESSED | {"cat"}),
        (
            "deepseek_v4",
            "--batch 5 --context 701 --max-batched-tokens 701",
            {"Compressor", "SparseAttnSharedkv"},
            set(),
        ),
    ],
    ids=["Qwen3.5", "Qwen3-Next", "Qwen3-VL", "DeepSeek-V4", "one step of DeepSeek-V4"],
)
def test_under_a_hundredth_is_unsupported_and_the_reader_answers_all_that_is_planned(
    opledger, tmp_path, kind, options, kernels, unreadable
):
    workload = ("--model", model(tmp_path, kind), *options.split())
    plan, _, verified = planned_and_audited(opledger, tmp_path, A3_CALIBRATED, workload)

    left = {state: [each for each in plan["unsupported"] if each["state"] == state] for state in STATES}
    assert plan["ok"] and kernels <= plan["kernels"].keys()
    assert sum(each["share"] for each in left["unsupported"]) < 0.01
    assert {each["op"].split(".")[1] for each in left["unreadable"]} == unreadable
    # What an A3 has no kernel for is refused under the kernel's name.
    named = {each["op"] for each in left["unsupported"]} | {"tensor_cast.dynamic_quantize_symmetric.default"}
    warned = [each for each in verified["findings"] if each["severity"] != "info"]
    assert [each for each in warned if each["check"] != "guessed" or each["place"] not in named] == []


def test_listed_batches_of_deepseek_v4_are_answered_above_tp_1(opledger, tmp_path):
    # An A3's indexer takes no other number of heads.
    directory = model(tmp_path, "deepseek_v4", index_n_heads=64)
    options = "--batch 5,9 --context 701 --max-batched-tokens 701 --tp 2 --ep 2"
    plan, _, verified = planned_and_audited(opledger, tmp_path, A3_CALIBRATED, ("--model", directory, *options.split()))

    assert plan["ok"] and {"Compressor", "SparseAttnSharedkv", "VllmQuantLightningIndexer"} <= plan["kernels"].keys()
    ops = {f"tensor_cast.{name}.default" for name in COMPRESSED}
    assert [each for each in plan["unsupported"] if each["op"] in ops] == []
    # A step between the listed ones may be `unreadable`. One that was measured and is missed would be `guessed`.
    assert [each for each in verified["findings"] if each["place"] in ops and each["check"] != "unreadable"] == []


def test_the_optimiser_which_decodes_without_a_state_gets_every_answer_for_qwen3_5(opledger, in_simulator, tmp_path):
    directory, sizes = model(tmp_path, "qwen3_5"), {"batch": "1-6", "context": "200-300", "phase": "decode"}
    options = [word for name, value in sizes.items() for word in (f"--{name}", value)]
    _, database, _ = planned_and_audited(opledger, tmp_path, CPU, ("--model", directory, *options))
    request = Request(str(tmp_path), stack=str(CPU), models=ModelChoice([str(directory)], sizes))
    (loaded,) = predicted_models(request.workload)
    paths, layouts = (loaded.simulated.config.copy_to(directory), database), loaded.layouts_on("", 1).searched
    script = tmp_path / "device.py"
    script.write_text(device_script(CPU.device, (2,), 2**36, Rates(1e12, 1e11, 1e10, 1e-6)))
    command = optimiser_command(loaded.workload, loaded.simulated, layouts, CPU.device, paths, script)

    optimised = in_simulator(tmp_path, STEPS, "optimiser", "lookups.jsonl", *shlex.split(command)[2:], "--jobs", "1")

    assert optimised.returncode == 0, optimised.stderr
    lookups = [json.loads(line) for line in (tmp_path / "lookups.jsonl").read_text().splitlines()]
    assert "tensor_cast.linear_attn_chunk_gated_delta_rule.default" in {each["op"] for each in lookups}
    assert {each["source"] for each in lookups} == {"measured", "interpolated"}
