"""Runs `opledger run --incremental` twice into a new store on this machine's best device, with nothing changed.

python benchmarks/second_night.py

The suite has 600 cases of six operators, with a hot cache. Device time is the ledger's `device_seconds`: building,
checking and timing each case, with every repeated attempt. The workers' time adds starting them, which does not grow
with the suite.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import pandas as pd
import yaml

INPUTS = {
    "MatMulV2": "bf16[T,N]; bf16[256,N]",
    "RmsNorm": "bf16[T,N]; bf16[N]",
    "AddRmsNormBias": "bf16[T,N]; bf16[T,N]; bf16[N]",
    "SwiGlu": "bf16[T,2*N]",
    "Add": "bf16[T,N]; bf16[T,N]",
    "Mul": "bf16[T,N]; bf16[T,N]",
}
SWEEP = {"T": list(range(8, 168, 8)), "N": [256, 512, 1024, 1536, 2048]}


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        suite, store, device = Path(name, "suite.yaml"), Path(name, "store"), []
        operators = [{"kernel": kernel, "inputs": inputs, "sweep": SWEEP} for kernel, inputs in INPUTS.items()]
        suite.write_text(yaml.safe_dump({"operators": operators}))
        config = Path(name, "config.yaml")
        config.write_text(yaml.safe_dump({"suites": str(suite), "measure": {"cache": "hot"}}))
        command = [sys.executable, "-m", "opledger", "run", "--incremental", "--config", config, "--store", store]
        for night in ("first", "second"):
            summary = json.loads(subprocess.run([*command, "--json"], check=True, stdout=subprocess.PIPE).stdout)
            rows = pd.read_parquet(store / "measurements", filters=[("run_id", "==", summary["run_id"])])
            workers = json.loads((store / "runs" / summary["run_id"] / "manifest.json").read_bytes())["worker_seconds"]
            device.append(rows.device_seconds.sum())
            print(f"{night} night: {device[-1]:.1f} s of device time, {workers:.1f} s of workers; {summary['needs']}")
        print(f"the second night took {device[1] / device[0]:.1%} of the first one's device time")


if __name__ == "__main__":
    main()
