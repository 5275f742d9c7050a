"""`pytest -m npu`: what only a real NPU can confirm. docs/ascend.md says how to run it and what a failure means."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import yaml
from runs import COMMAND

pytestmark = [pytest.mark.npu, pytest.mark.skipif(not shutil.which("npu-smi"), reason="npu-smi is not on PATH")]


def command(directory, *arguments, **measure):
    cluster = {"device": "npu", "devices": [0, 1], "python": os.environ.get("OPLEDGER_TEST_NPU_PYTHON", sys.executable)}
    (directory / "config.yaml").write_text(yaml.safe_dump({"clusters": {"npu": cluster}, "measure": measure}))
    argv = [*COMMAND, *arguments, "--config", "config.yaml", "--json"]
    done = subprocess.run(argv, cwd=directory, stdout=subprocess.PIPE, text=True)
    assert done.returncode == 0, done.stdout
    return json.loads(done.stdout)


def measure(directory, *selectors, **settings):
    summary = command(directory, "run", *selectors, **settings)
    return summary, pd.read_parquet(directory / "opledger-store/measurements")


@pytest.fixture(scope="module")
def quick(prefect, tmp_path_factory):
    return measure(tmp_path_factory.mktemp("quick"))


def test_the_host_is_fit_and_its_versions_are_read(tmp_path):
    (facts,) = command(tmp_path, "doctor")["clusters"]
    assert facts["stack"].startswith("ATLAS_")
    assert facts["driver"] != "unknown"


def test_every_case_is_right_and_attributed(quick):
    _, ledger = quick
    assert not ledger[ledger.status != "ok"][["kernel_type", "reason"]].to_dict("records")
    assert set(ledger.timing) == {"kernel"}


def test_kernels_are_named_and_have_counters(quick):
    _, ledger = quick
    norms, reductions = (ledger[ledger.kernel_type == kernel] for kernel in ("RmsNorm", "hcom_allReduce_"))
    assert set(norms.launched_kernels) == {"RmsNorm"}
    assert all(json.loads(counters)["aiv_time(us)"] > 0 for counters in norms.counters)
    assert set(reductions.launched_kernels) == {"hcom_allReduce_"}


def test_the_database_verifies(quick, opledger):
    assert opledger("verify", Path(quick[0]["database"]), "--json").json["ok"]


@pytest.mark.parametrize("settings", [{"profiler": "torch_npu"}, {"mode": "event"}], ids=str)
def test_the_other_ways_of_timing_work(prefect, tmp_path, settings):
    _, ledger = measure(tmp_path, "--operator", "MatMulV2", "--operator", "all_reduce", **settings)
    assert set(ledger.status) == {"ok"}
