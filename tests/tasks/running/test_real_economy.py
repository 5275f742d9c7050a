"""Real workers on this CPU. The operator's time is set from outside, by a margin that no busy machine can blur."""

import psutil
import yaml
from made_up import rows
from runs import PATIENT, read_ledger, run_options

SLEEPER = """
import time
from pathlib import Path
from opledger.collectors.operators import Operator

class Sleeper(Operator):
    kernel_type = "Sleeper"

    def outputs(self, case):
        return case.inputs

    def portable(self, case, tensors):
        seconds = float(Path({delay!r}).read_text())
        return lambda: time.sleep(seconds) or tensors[0] if seconds else tensors[0]

    def reference(self, case, tensors, pick):
        return [tensors[0]]
"""

NOTING = """
import os
from opledger.collectors.operators.builtin.matmul import MatMulV2

class Alone(MatMulV2):
    kernel_type = "Alone"

    def portable(self, case, tensors):
        with open(os.environ["NOTES"], "a") as notes:
            print(self.kernel_type, os.getpid(), hasattr(tensors[1], "seen"), file=notes)
        tensors[1].seen = True
        return super().portable(case, tensors)

class Together(Alone):
    kernel_type = "Together"

    def ranks(self, case):
        return 2
"""


def options(directory, suite):
    config = {"clusters": {"test": {"device": "cpu"}}, "measure": PATIENT | {"cache": "hot"}, "suites": "suite.yaml"}
    for name, content in (("suite", suite), ("config", config)):
        (directory / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return "--config", "config.yaml", "--json"


def test_an_incremental_run_confirms_and_publishes_a_real_change(prefect, opledger, tmp_path):
    delay = tmp_path / "delay"
    (tmp_path / "sleeper.py").write_text(SLEEPER.format(delay=str(delay)))
    suite = {"plugins": "sleeper.py", "operators": [{"kernel": "Sleeper", "inputs": "fp32[8]"}]}
    delay.write_text("0")
    assert opledger("run", "--incremental", *options(tmp_path, suite)).json["needs"] == {"missing": 1}
    delay.write_text("0.02")
    result = opledger("run", "--incremental", "--budget", "10h", *options(tmp_path, suite))
    assert result.status == 0 and result.json["needs"] == {"canary": 1}
    assert [each["place"] for each in result.json["findings"] if each["check"] == "change"] == ["Sleeper fp32[8]"]
    [row] = rows(tmp_path / result.json["database"] / "Sleeper.csv")
    assert float(row["Average Duration(us)"]) >= 20_000


def test_a_run_measures_and_publishes_the_sizes_that_refining_adds(prefect, opledger, tmp_path):
    entry = {"kernel": "Add", "inputs": "fp32[T,64]; fp32[T,64]", "sweep": {"T": [1, 3]}, "refine": "T"}
    result = opledger("run", *options(tmp_path, {"operators": [entry]}))
    assert result.json["needs"] == {"missing": 2, "refined": 1}
    assert len(rows(tmp_path / result.json["database"] / "Add.csv")) == 3


def test_rounds_and_shards_share_their_workers_and_a_sweep_its_weight(prefect, opledger, tmp_path):
    (tmp_path / "noting.py").write_text(NOTING)
    sweep = {"inputs": "fp32[T,64]; fp32[32,64]", "sweep": {"T": [1, 2]}}
    operators = [{"kernel": "Alone", **sweep}, {"kernel": "Together", **sweep}]
    cluster = {"device": "cpu", "env": {"NOTES": str(tmp_path / "notes")}}
    options = run_options(tmp_path, cluster=cluster, repeats=3)
    (tmp_path / "suite.yaml").write_text(yaml.safe_dump({"plugins": "noting.py", "operators": operators}))

    assert opledger("run", *options).json["cases"] == {"ok": 4}

    assert set(read_ledger(tmp_path).attempts) == {3}
    kernels, pids, reused = zip(*map(str.split, (tmp_path / "notes").read_text().splitlines()), strict=True)
    assert sorted(kernel for kernel, _ in set(zip(kernels, pids, strict=True))) == ["Alone", "Together", "Together"]
    assert reused[:2] == ("False", "True")
    assert not any(psutil.pid_exists(int(pid)) for pid in pids)
