"""Every declaration's NPU call, through the real wheel's schemas and meta kernels. `.ci/torch-npu-env` prepares it."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from operator_samples import CATALOGUE, VALID

from opledger.collectors.launch.bundle import bundle
from opledger.core.tensors import DTYPES

pytestmark = pytest.mark.vendor

# The kernels without a call for Ascend are an engine's.
APIS = {kernel: operator.ascend.api for kernel, operator in CATALOGUE.items() if operator.ascend}
FROM_VLLM_ASCEND = {kernel for kernel, api in APIS.items() if api.startswith(("vllm", "torch.ops."))}
FROM_TORCH_NPU = APIS.keys() - FROM_VLLM_ASCEND
SAMPLES = [pytest.param(at, id=str(case)) for at, case in enumerate(VALID) if case.kernel_type in FROM_TORCH_NPU]


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    python = os.environ.get("OPLEDGER_TEST_TORCH_NPU_PYTHON")
    if not python:
        pytest.skip("OPLEDGER_TEST_TORCH_NPU_PYTHON does not name the DIR/python that `.ci/torch-npu-env DIR` makes")
    (oldest,) = Path(python).parent.glob("oldest/torch_npu-2.9.*.whl")
    worker = tmp_path_factory.mktemp("worker") / "worker.pyz"
    worker.write_bytes(bundle())
    command = [python, Path(__file__).with_name("npu_calls.py"), oldest]
    ended = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(worker)}, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return json.loads(ended.stdout.splitlines()[-1])


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_call_is_accepted_and_gives_the_declared_outputs(report, sample):
    case, outcome = VALID[sample], report["samples"][sample]
    assert outcome.get("error") is None
    declared = CATALOGUE[case.kernel_type].complete(case).outputs
    wanted = [[spec.numel, f"torch.{DTYPES[spec.dtype].torch_name}"] for spec in declared]
    assert outcome["outputs"][: len(wanted)] == wanted


@pytest.mark.parametrize("sample", SAMPLES)
def test_the_call_is_the_one_that_the_mapping_names_and_torch_npu_2_9_accepts_it_too(report, sample):
    apis = CATALOGUE[VALID[sample].kernel_type].ascend.api.split(", ")
    named = [api.rpartition(".")[2] for api in apis if api.startswith("torch_npu.")]
    assert report["samples"][sample]["oldest"] == dict.fromkeys(named)


def test_an_argument_that_came_after_2_9_would_be_noticed(report):
    assert "quant_mode" in report["newer argument"]


def test_torch_npu_alone_never_stands_in_for_a_kernel_of_vllm_ascend(report):
    outcomes = zip(VALID, report["samples"], strict=True)
    refused = {case.kernel_type for case, outcome in outcomes if "comes with vllm-ascend" in outcome.get("error", "")}
    assert refused == FROM_VLLM_ASCEND


def test_the_wheels_own_error_tells_that_atb_is_missing(tmp_path):
    python = os.environ.get("OPLEDGER_TEST_TORCH_NPU_PYTHON") or pytest.skip("there is no environment with torch_npu")
    (tmp_path / "worker.pyz").write_bytes(bundle())
    shutil.copytree(Path(python).with_name("absent-cann"), tmp_path / "cann")
    program = "from opledger.collectors.devices.npu import atb_fault; print(repr(atb_fault()))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "worker.pyz"), "LD_LIBRARY_PATH": str(tmp_path / "cann")}

    def fault():
        command = [Path(python).parent / "bin/python", "-c", program]
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout

    assert fault().splitlines()[-1] == "''"
    (tmp_path / "cann/libatb.so").unlink()
    assert "libatb.so" in fault()
